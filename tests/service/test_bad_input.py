"""Invalid input returns a 4xx problem document that names the cause, and stores nothing."""

import io
import json
import pickle

import pytest
import safetensors
import safetensors.torch
import torch

from tests.service.support import HISTORY, get_problem_detail, snapshot_storage
from tests.shared import get_shared_path


@pytest.fixture
def post_rejected(service, inputs, data_dir):
    """A function that posts a request, asserts that it is rejected with no side effect, and returns the detail."""

    def post(route, status=422, **options):
        before = snapshot_storage(service, data_dir)
        detail = get_problem_detail(service.client.post(route, **options), status)
        assert snapshot_storage(service, data_dir) == before
        assert str(data_dir) not in detail
        assert len(detail) < 1000
        return detail

    return post


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"sequence": []}, "sequence"),
        ({"sequence": ["3", "no-such-item"]}, "no-such-item"),
        ({"sequence": [True] * 5000}, "sequence.0"),
        ({"sequence": ["\ud800"]}, "JSON"),
        ({"sequence": None}, "sequence"),
        ({"target": "no-such-item"}, "no-such-item"),
        ({"budget": 0}, "budget"),
        ({"budget": "1"}, "budget"),
        ({"budgett": 1}, "budgett"),
        ({"min_similarity": float("nan")}, "JSON"),
        ({"wait": -1}, "wait"),
        ({"model": 7}, "model"),
    ],
)
def test_invalid_attack_field_is_rejected(post_rejected, model, fields, cause):
    assert cause in post_rejected("/attack", content=json.dumps({"model": model, "sequence": HISTORY} | fields))


@pytest.mark.parametrize("route", ["/recommend", "/attack", "/audit"])
@pytest.mark.parametrize("body", [b"", b"[]", b"{", b"\xff", b"[" * 5000], ids=range(5))
def test_non_object_json_body_is_rejected(post_rejected, route, body):
    assert "JSON" in post_rejected(route, content=body)


@pytest.mark.parametrize("field", ["model", "dataset", "similarity_from"])
def test_unknown_id_returns_404(post_rejected, inputs, field):
    assert "'missing'" in post_rejected("/audit", 404, json=inputs | {field: "missing"})


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("route", "megabytes"), [("/attack", 1), ("/datasets", 8)])
def test_oversized_body_returns_413(post_rejected, route, megabytes, chunked):
    part_header = b'--x\r\nContent-Disposition: form-data; name="data"; filename="log.csv"\r\n\r\n'
    chunks = [part_header, *[b"1" * 2**20] * megabytes]
    headers = {"content-type": "multipart/form-data; boundary=x"}
    detail = post_rejected(route, 413, content=iter(chunks) if chunked else b"".join(chunks), headers=headers)
    assert f"larger than {megabytes} MB" in detail


def test_truncated_and_non_checkpoint_files_are_rejected(post_rejected, checkpoint):
    buffer = io.BytesIO()
    torch.save({"weight": torch.zeros(100)}, buffer)
    for content, cause in [
        (checkpoint.read_bytes()[:-100], "truncated"),
        (buffer.getvalue()[:-100], "truncated"),
        (b"user,item\n1,2\n", "not a checkpoint"),
        (b"", "not a checkpoint"),
    ]:
        detail = post_rejected("/models", files={"checkpoint": ("mine.pth", content)})
        assert cause in detail
        assert "mine.pth" in detail


def test_pickle_payload_is_not_executed(post_rejected, tmp_path):
    marker = tmp_path / "ran"

    class MarkerPayload:
        def __reduce__(self):
            return exec, (f"open({str(marker)!r}, 'w')",)

    buffer = io.BytesIO()
    torch.save({"model_state_dict": MarkerPayload()}, buffer)
    for content in (pickle.dumps(MarkerPayload()), buffer.getvalue()):
        assert "exec" in post_rejected("/models", files={"checkpoint": ("model.pth", content)})
    assert not marker.exists()


def test_nan_weights_are_rejected(post_rejected, checkpoint):
    with safetensors.safe_open(checkpoint, "pt") as file:
        metadata = file.metadata()
    weights = safetensors.torch.load(checkpoint.read_bytes())
    next(iter(weights.values())).view(-1)[-1] = torch.nan
    content = safetensors.torch.save(weights, metadata)
    assert "NaN" in post_rejected("/models", files={"checkpoint": ("model.safetensors", content)})


def test_ids_file_of_the_wrong_length_is_rejected(post_rejected):
    content = get_shared_path("checkpoints/paper-sasrec-beauty/model.pth").read_bytes()
    files = {"checkpoint": ("model.pth", content), "items": ("items.txt", b"a\nb\n")}
    assert "lists 2" in post_rejected("/models", files=files)


def test_invalid_multipart_forms_are_rejected(post_rejected, checkpoint):
    valid_checkpoint = ("checkpoint", ("model.safetensors", checkpoint.read_bytes()))
    assert "multipart" in post_rejected("/models", 415, json={})
    assert "boundary" in post_rejected("/models", 400, content=b"x", headers={"content-type": "multipart/form-data"})
    assert "checkpoint" in post_rejected("/models", files={"items": b"a"})
    assert "'item'" in post_rejected("/models", files=[valid_checkpoint, ("item", b"a")])
    assert "only once" in post_rejected("/models", files=[valid_checkpoint, valid_checkpoint])
    assert "two files" in post_rejected("/models", files=[valid_checkpoint, ("extra", ("model.safetensors", b"x"))])
    conflicting_paths = [("extra", ("a.replay", b"x")), ("extra", ("a.replay/init_args.json", b"{}"))]
    assert "two files" in post_rejected("/models", files=[valid_checkpoint, *conflicting_paths])
    assert "must be a file" in post_rejected("/models", files=[valid_checkpoint], data={"items": "items.txt"})
    assert "settings" in post_rejected("/models", files=[valid_checkpoint], data={"settings": "heads=2"})
    assert "colour" in post_rejected("/datasets", files={"data": b"1 2 3"}, data={"options": '{"colour": 1}'})


def test_multipart_audit_stores_its_uploads_atomically(post_rejected, checkpoint, log):
    files = {"checkpoint": checkpoint.read_bytes(), "data": ("log.csv", log.read_bytes())}
    assert "budget" in post_rejected("/audit", files=files, data={"spec": '{"budget": 0}'})
    assert "log.csv" in post_rejected("/audit", files=files | {"data": ("log.csv", b"")})
    assert "'no-such-item'" in post_rejected("/audit", files=files, data={"spec": '{"target": "no-such-item"}'})
    assert "titles.csv" in post_rejected("/audit", files=files | {"titles": ("titles.csv", b"")})


def test_unknown_target_is_rejected(post_rejected, inputs):
    assert "'no-such-item'" in post_rejected("/audit", json=inputs | {"target": ["3", "no-such-item"]})


def test_routing_errors_return_problem_documents(service):
    assert get_problem_detail(service.client.get("/nowhere"), 404)
    assert get_problem_detail(service.client.get("/attack"), 405)
    assert "limit" in get_problem_detail(service.client.get("/jobs?limit=0"), 422)
