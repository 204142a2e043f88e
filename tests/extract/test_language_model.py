"""Generator llm: against a mock on the loopback interface, and against a real model where one is configured."""

import json
import os
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import seqaudit
from seqaudit.core.errors import InputError, SeqauditError
from seqaudit.operations.extract.generators import parse_selected_indices
from seqaudit.operations.extract.oracle import QueryLog
from tests.extract.support import FAST_SPEC, list_prefixes
from tests.gate.support import get_finding_codes
from tests.shared import get_shared_path

LLM_SPEC = FAST_SPEC | {"generator": "llm", "queries": 104, "length": 13, "exposure_debiasing": False}
SUMMARY = "I like round numbers."
POLICY = {"limits": {"max_extraction_agreement": 1}}


def build_valid_reply(prompt):
    return SUMMARY if "one sentence" in prompt else "3, 1, 4, 15, 9"


class MockEndpoint(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.prompts, self.keys, self.statuses, self.build_reply = [], set(), [], build_valid_reply
        self.respond = None  # maps a request body to (status, response); overrides `build_reply`


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        prompt = body["messages"][0]["content"]
        self.server.keys.add(self.headers["authorization"])
        try:
            status = self.server.statuses.pop()
        except IndexError:
            status = 200 if self.path == "/v1/chat/completions" else 404
            self.server.prompts.append(prompt)
        reply = {"choices": [{"message": {"content": self.server.build_reply(prompt)}}], "usage": {"total_tokens": 100}}
        if self.server.respond:
            status, reply = self.server.respond(body)
        with suppress(ConnectionError):  # the client closes its other connections when one request fails
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def endpoint(monkeypatch, no_endpoint):
    server = MockEndpoint()
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    monkeypatch.setattr("seqaudit.core.retry.RETRY_DELAYS", (0, 0, 0))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name, value in {"URL": f"http://127.0.0.1:{server.server_port}/v1", "MODEL": "mock", "KEY": "k3y"}.items():
        monkeypatch.setenv(f"SEQAUDIT_LLM_{name}", value)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def extract(model, log):
    titles = {item: f"Film\n<{item}>" for item in model.items.ids}
    return lambda **fields: seqaudit.extract(model, log, **{"titles": titles, "policy": POLICY} | LLM_SPEC | fields)


def parse_item_ids(text):
    return re.findall(r"<(\d+)>", text)


def test_llm_generator_prompts_with_the_history_and_uses_the_selected_items(
    endpoint, extract, model, monkeypatch, tmp_path
):
    query_logs, run_queries = [], QueryLog.run_queries
    monkeypatch.setattr(
        QueryLog, "run_queries", lambda self, *args: (query_logs.append(self), run_queries(self, *args))
    )
    usage = extract(out=tmp_path).extraction.language_model
    # Each of 8 sequences has a uniform first item, then 12 selections from 3 calls, and one summary.
    assert (usage.calls, usage.tokens, usage.items_picked, usage.unusable_replies, usage.items_drawn_instead) == (
        32,
        3200,
        96,
        0,
        0,
    )
    assert endpoint.keys == {"Bearer k3y"}
    assert sum("one sentence" in prompt for prompt in endpoint.prompts) == 8
    for sequence in (model.items.get_ids(row) for row in list_prefixes(query_logs[0]) if len(row) == 13):
        for prefix_length in (1, 6, 11):
            expected_history = (
                sequence[:prefix_length]
                if prefix_length <= 10
                else sequence[:5] + sequence[prefix_length - 5 : prefix_length]
            )
            prompt_sections = (
                prompt.split("now recommends") for prompt in endpoint.prompts if "now recommends" in prompt
            )
            listed, expected = (
                seqaudit.recommend(model, sequence[:prefix_length], k=20).items,
                sequence[prefix_length : prefix_length + 5],
            )
            assert any(
                parse_item_ids(history_section) == expected_history
                and (SUMMARY in history_section) == (prefix_length > 1)
                and sorted(parse_item_ids(list_section)) == sorted(listed)
                and parse_item_ids(list_section) != listed
                and [parse_item_ids(list_section)[number - 1] for number in (3, 1, 4, 15, 9)][: len(expected)]
                == expected
                for history_section, list_section in prompt_sections
            )
    assert not any(secret in path.read_text() for path in tmp_path.glob("report.*") for secret in ("k3y", "127.0.0.1"))


def test_calls_run_concurrently(endpoint, extract, monkeypatch):
    monkeypatch.setenv("SEQAUDIT_LLM_CONCURRENCY", "4")
    barrier = threading.Barrier(4, timeout=20)
    endpoint.build_reply = lambda prompt: (barrier.wait(), build_valid_reply(prompt))[1]
    assert extract().extraction.language_model.calls == 32


def test_transient_errors_are_retried_and_a_second_run_uses_the_cache(endpoint, extract, monkeypatch, tmp_path):
    monkeypatch.setenv("SEQAUDIT_LLM_CACHE", str(tmp_path / "cache"))
    endpoint.statuses = [429, 500, 503]
    first, second = extract().extraction, extract().extraction
    assert (first.language_model.calls, endpoint.statuses) == (32, [])
    assert (second.language_model.calls, second.language_model.cached_replies, len(endpoint.prompts)) == (0, 32, 32)
    assert second.copy_model == first.copy_model


@pytest.mark.parametrize(("status", "max_requests"), [(401, 8), (503, 32)])
def test_a_failing_endpoint_fails_the_run(endpoint, extract, status, max_requests):
    endpoint.statuses = [status] * 100
    with pytest.raises(SeqauditError, match=f"returned {status}"):
        extract()
    assert 100 - len(endpoint.statuses) <= max_requests


def build_completion(content, finish_reason="stop"):
    choice = {"message": {"content": content}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"total_tokens": 100}}


def respond_as_openai_reasoning_model(body):
    if "max_tokens" in body:
        message = "Unsupported parameter: 'max_tokens' is not supported with this model."
        return 400, {"error": {"message": message, "param": "max_tokens", "code": "unsupported_parameter"}}
    if body.get("temperature", 1) != 1:
        return 400, {"error": {"message": "Unsupported value: 'temperature' does not support 0 with this model."}}
    if body["max_completion_tokens"] < 3000:
        return build_completion("", "length")
    return build_completion(build_valid_reply(body["messages"][0]["content"]))


def respond_with_content_parts(body):
    if "max_completion_tokens" in body:
        return 422, {"detail": "Extra inputs are not permitted"}
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "1, 2"}]}
    return build_completion([thinking, {"type": "text", "text": build_valid_reply(body["messages"][0]["content"])}])


def respond_with_inline_reasoning(body):
    reasoning = "<think>90, 91, 92, 93, 94, 95"
    if body["max_tokens"] < 500:
        return build_completion(reasoning, "length")
    return build_completion(f"{reasoning}</think>\n{build_valid_reply(body['messages'][0]['content'])}")


@pytest.mark.parametrize(
    "respond", [respond_as_openai_reasoning_model, respond_with_content_parts, respond_with_inline_reasoning]
)
def test_a_reasoning_model_gives_the_same_surrogate(endpoint, extract, respond):
    expected = extract().extraction.copy_model
    endpoint.respond = respond
    extraction = extract().extraction
    usage = extraction.language_model
    assert (extraction.copy_model, usage.unusable_replies, usage.tokens) == (expected, 0, 100 * usage.calls)
    assert usage.calls <= 32 + 8  # only the first concurrent calls can be truncated


def test_an_empty_reply_is_neither_cached_nor_read_from_the_cache(endpoint, extract, monkeypatch, tmp_path):
    monkeypatch.setenv("SEQAUDIT_LLM_CACHE", str(tmp_path))
    endpoint.respond = lambda body: build_completion("", "length")
    assert extract().verdict == "inconclusive"
    assert not list(tmp_path.iterdir())
    endpoint.respond = None
    extract()
    for path in tmp_path.iterdir():
        path.write_text("")
    usage = extract().extraction.language_model
    assert (usage.calls, usage.unusable_replies) == (32, 0)


def test_an_invalid_request_reports_the_endpoints_message_without_secrets(endpoint, extract):
    endpoint.respond = lambda body: (400, {"error": {"message": "No model 'mock' for key k3y at 127.0.0.1"}})
    with pytest.raises(SeqauditError, match=r"400 Bad Request.*No model 'mock' for key \[redacted\] at \[redacted\]"):
        extract()
    endpoint.respond = lambda body: (401, {"error": {"message": "Incorrect API key provided: k3*"}})
    with pytest.raises(SeqauditError, match=r"401 Unauthorized$"):
        extract()


def test_unusable_replies_are_counted_and_reported(endpoint, extract):
    endpoint.build_reply = lambda prompt: "I cannot choose." if "more)" in prompt else build_valid_reply(prompt)
    report = extract()
    usage = report.extraction.language_model
    assert (usage.unusable_replies, usage.items_drawn_instead, usage.items_picked) == (8, 16, 80)
    assert "unusable_replies" in get_finding_codes(report, "warning")
    endpoint.build_reply = lambda prompt: None
    report = extract()
    assert (report.extraction.language_model.unusable_replies, report.verdict) == (32, "inconclusive")
    assert "unusable_replies" in get_finding_codes(report, "inconclusive")


def test_token_limit_is_enforced_and_makes_the_verdict_inconclusive(endpoint, extract, monkeypatch):
    monkeypatch.setenv("SEQAUDIT_LLM_TOKEN_LIMIT", "1500")
    report = extract()
    assert 0 < 100 * len(endpoint.prompts) == report.extraction.language_model.tokens <= 1500
    assert report.verdict == "inconclusive"
    assert "token_limit" in get_finding_codes(report, "inconclusive")
    with pytest.raises(InputError, match="would use about"):
        extract(queries=1000)


def test_llm_generator_requires_titles_and_rejects_a_url_field(endpoint, extract):
    with pytest.raises(InputError, match="requires titles for 90%"):
        extract(titles={"1": "One"})
    with pytest.raises(InputError, match="url: Extra inputs"):
        extract(url=os.environ["SEQAUDIT_LLM_URL"])
    assert not endpoint.prompts


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("2, 3, 1", [1, 2, 0]),
        ("Here are my 5 picks: [4, 2 and 3].", [3, 1, 2]),
        ("2\n2\n9\n1", [1, 0]),
        ("3", [2]),
        ("1. **Heat (1995)**\n2. Alien 3 (1992) - a classic\n3. Made Up (2001)", [2, 1]),
        ("1. 4\n2. 2", [3, 1]),
        ("I cannot pick 3 films.", []),
        ("0, 77", []),
        ("", []),
    ],
)
def test_parse_selected_indices(reply, expected):
    assert parse_selected_indices(reply, ["Up (2009)", "Alien 3 (1992)", "Heat (1995)", "Big (1988)"]) == expected


@pytest.mark.skipif("SEQAUDIT_LLM_URL" not in os.environ, reason="set SEQAUDIT_LLM_URL and SEQAUDIT_LLM_MODEL")
def test_a_real_language_model_selects_movielens_titles():
    directory = get_shared_path("checkpoints/paper-sasrec-ml1m")
    model = seqaudit.load_model(directory / "model.pth", items=directory / "items.txt")
    fields = FAST_SPEC | {"generator": "llm", "queries": 100, "length": 8, "list_length": 10}
    extraction = seqaudit.extract(
        model, get_shared_path("data/ml-1m.txt"), titles=get_shared_path("data/ml-1m-movies.dat"), **fields
    ).extraction
    usage = extraction.language_model
    print(usage)
    assert (extraction.spending.uniform_queries, usage.items_picked + usage.items_drawn_instead) == (60, 35)
    assert usage.items_picked > usage.items_drawn_instead
