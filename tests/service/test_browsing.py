"""The routes that the console uses: labels, job filters and summaries, lookups, and the fields of errors."""

import csv
import json

import pytest

from app.field_references import rewrite_flags
from models_store.job_summaries import summarize_report, summarize_spec
from tests.service.support import FAST_AUDIT, get_problem_detail, get_report, upload_model_and_dataset

SMALL_LOG = "user_id,item_id,timestamp\nann,3,10\nann,new,20\nann,9,30\nann,14,40\nbob,new,10\nbob,9,20\n"
TITLES = "item_id,title\n3,Die Straße <b>\n9,Star Wars\n14,Star\nnew,Lone Star\n"


@pytest.fixture(scope="module")
def small_dataset(service):
    files = {"data": ("small.csv", SMALL_LOG), "titles": ("titles.csv", TITLES)}
    return service.post("/datasets", files=files, data={"label": "Журнал"})["id"]


def test_a_label_is_set_at_upload_changed_and_removed(service, small_dataset):
    route = f"/datasets/{small_dataset}"
    assert service.client.get(route).json().items() >= {"label": "Журнал", "name": "small.csv"}.items()
    for label in ("<i>week 2</i>", None):
        assert service.client.patch(route, json={"label": label}).json()["label"] == label
        assert service.client.get(route).json()["label"] == label
    for label in ("", "a\0b", "a" * 201):
        assert get_problem_detail(service.client.patch(route, json={"label": label}), 422).startswith("label: ")


def test_items_are_found_by_title_or_id(service, small_dataset, model):
    def search_items(**parameters):
        items = service.client.get(f"/datasets/{small_dataset}/items", params=parameters).json()["items"]
        return {item["id"]: item["title"] for item in items}

    assert list(search_items(query="STAR")) == ["14", "9", "new"]  # the exact match, then by popularity and id
    assert list(search_items(query="star", model=model)) == ["14", "9"]
    assert list(search_items(query="star", limit=1)) == ["14"]
    assert list(search_items(query="wars sta")) == ["9"]
    assert search_items(query="strasse") == {"3": "Die Straße <b>"}
    assert search_items(query=".*") == {}
    assert search_items(item=["9", "absent"]) == {"9": "Star Wars", "absent": None}


def test_a_history_omits_the_items_that_the_model_does_not_know(service, small_dataset, model):
    def get_history(**parameters):
        return service.client.get(f"/datasets/{small_dataset}/history", params=parameters)

    assert [item["id"] for item in get_history(user="ann").json()["sequence"]] == ["3", "new", "9"]
    assert get_history(model=model).json() == {
        "user": "ann",
        "sequence": [{"id": "3", "title": "Die Straße <b>"}, {"id": "9", "title": "Star Wars"}],
        "next_item": {"id": "14", "title": "Star"},
        "timestamps": [10, 30],
        "query_timestamp": 40,
    }
    assert "fewer than two" in get_problem_detail(get_history(user="bob", model=model), 422)
    assert "no user 'eve'" in get_problem_detail(get_history(user="eve"), 422)


def test_jobs_are_filtered_and_summarized_within_the_tenant(connect_client, checkpoint, log, small_dataset, model):
    tenant = connect_client()
    ids = upload_model_and_dataset(tenant, checkpoint, log)
    request = FAST_AUDIT | {"policy": {"k": 20, "limits": {"min_clean_ndcg": 1.0}}}
    job_id = tenant.post("/audit", json=ids | request)["id"]
    report = get_report(tenant, job_id)

    def list_jobs(**parameters):
        page = tenant.client.get("/jobs", params=parameters).json()
        assert page["total"] == len(page["items"])
        return page["items"]

    [job] = list_jobs(kind="audit", status="succeeded", verdict="fail", **ids)
    assert job["settings"] == FAST_AUDIT | request["policy"]
    assert job["summary"]["metrics"]["attacked_ndcg"] == report["results"][0]["ndcg"]["attacked"]
    assert job["summary"]["checks"][0].items() <= report["checks"][0].items()
    assert tenant.client.get(f"/jobs/{job_id}/spec").json() == request
    for parameters in ({"kind": "harden"}, {"status": "queued"}, {"verdict": "pass"}, {"model": model}):
        assert list_jobs(**parameters) == []

    other = connect_client()
    assert other.client.get("/jobs", params=ids).json()["total"] == 0
    get_problem_detail(other.client.get(f"/jobs/{job_id}/spec"), 404)
    get_problem_detail(other.client.patch(f"/models/{ids['model']}", json={"label": "x"}), 404)
    for lookup in ("items", "history"):
        get_problem_detail(tenant.client.get(f"/datasets/{small_dataset}/{lookup}"), 404)
        get_problem_detail(tenant.client.get(f"/datasets/{ids['dataset']}/{lookup}", params={"model": model}), 404)


def test_a_read_only_key_cannot_label_or_read_histories(connect_client, dataset, log):
    reader = connect_client("default", "read").client
    assert reader.get("/key").json().items() >= {"tenant": "default", "access": "read"}.items()
    get_problem_detail(reader.patch(f"/datasets/{dataset}", json={"label": "x"}), 403)
    get_problem_detail(reader.get(f"/datasets/{dataset}/history"), 403)
    history = connect_client("default").client.get(f"/datasets/{dataset}/history").json()
    with log.open() as file:
        expected = [item for user, item, _ in csv.reader(file) if user == history["user"]]
    assert [item["id"] for item in (*history["sequence"], history["next_item"])] == expected


def test_a_jobs_settings_omit_histories_and_long_lists():
    spec = {"sequences": [["a"]], "eligible_items": ["a"] * 21, "policy": {"limits": {"allowed_items": ["b"]}}}
    assert summarize_spec(spec) == {"eligible_items": {"count": 21}, "limits": {"allowed_items": ["b"]}}


@pytest.mark.parametrize(
    ("message", "expected_message", "expected_flags"),
    [
        (
            "Specify it with --set max_len=N",
            "Specify it with `settings.max_len`=N",
            {"settings.max_len": "--set max_len"},
        ),
        (
            "the model's ids: pass --items, or the log's",
            "the model's ids: pass `items`, or the log's",
            {"items": "--items"},
        ),
        ("Pass --date-order dmy", "Pass `options.date_order` dmy", {"options.date_order": "--date-order"}),
        ("no item is later than `since`", None, {"since": None}),
        ("pass a log with --data", "pass a log with `dataset`", {"dataset": "--data"}),
        ("budget.0: too low; k_core: too high", None, {"budget.0": None, "options.k_core": None}),
        ("no item 'a --items': run `seqaudit convert --items` with --other", None, {}),
    ],
)
def test_flags_in_errors_become_fields(message, expected_message, expected_flags):
    rewritten_message, references = rewrite_flags(message)
    assert rewritten_message == (expected_message or message)
    assert {reference.field: reference.flag for reference in references} == expected_flags


def test_a_summary_includes_the_results_one_action_later():
    def make_result(goal, attacked):
        change = {"clean": 0.5, "attacked": attacked}
        return {
            "goal": goal,
            "control": False,
            "budget": 1,
            "k": 10,
            "exact_share": 1,
            "ndcg": change,
            "recall": change,
        }

    report = {
        "users": 9,
        "findings": [],
        "results": [make_result("untargeted", 0.4), make_result("targeted", 0.6)],
        "later_results": [make_result("untargeted", 0.3), make_result("targeted", 0.7)],
    }
    metrics = summarize_report("audit", json.dumps(report).encode())[1]["metrics"]
    assert (metrics["attacked_ndcg"], metrics["target_exposure"]) == (0.3, 0.7)
