"""Checkpoints uploaded through POST /models, which stores side files in the checkpoint's directory."""

import json

import pytest

import seqaudit
from app.local_service import run_local_service
from seqaudit.client import Client
from tests.checkpoints.custom import ONNX_SETTINGS, PoolingModel, build_onnx_graph, compute_module_scores, save_graph
from tests.checkpoints.samples import ALL_SETTINGS, assert_case_matches, get_request_fields, parametrize_names
from tests.checkpoints.synthetic import HISTORIES, make_huggingface_model, save_huggingface_directory, write_ids


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with run_local_service(tmp_path_factory.mktemp("service")) as service:
        service.wait_until_ready()
        yield service


def upload_model(service, settings, **paths):
    files = {field: (path.name, path.read_bytes()) for field, path in paths.items() if path}
    return service.post("/models", files=files, data={"settings": json.dumps(settings)})["id"]


def post_recommend(service, model, **fields):
    return service.post("/recommend", json={"model": model, "k": 40, "keep_seen": True, **fields})


@parametrize_names(ALL_SETTINGS)
def test_uploaded_samples_match_source_library_scores(service, sample):
    mapping = max(sample.directory.rglob("init_args.json"), key=lambda path: len(path.parts), default=None)
    extra, items = (mapping, None) if mapping else (next(sample.directory.glob("args.txt"), None), sample.items)
    checkpoint = sample.checkpoint
    if checkpoint.is_dir():
        checkpoint, extra = checkpoint / "model.safetensors", checkpoint / "config.json"
    model = upload_model(service, sample.settings, checkpoint=checkpoint, items=items, extra=extra)
    for case in sample.cases:
        response = post_recommend(service, model, **get_request_fields(case))
        assert_case_matches(case, response["items"], response["scores"])


def test_an_onnx_upload_is_stored_and_served(service, tmp_path):
    checkpoint, items = save_graph(build_onnx_graph(PoolingModel()), tmp_path), write_ids(tmp_path)
    model = upload_model(service, ONNX_SETTINGS, checkpoint=checkpoint, items=items)
    expected = compute_module_scores(PoolingModel(), HISTORIES)[1].sort(descending=True).values.tolist()
    assert post_recommend(service, model, sequence=HISTORIES[1])["scores"] == pytest.approx(expected, abs=1e-5)


def test_client_uploads_a_sharded_directory_and_reports_flags(service, tmp_path):
    directory = save_huggingface_directory(tmp_path, *make_huggingface_model("llama"), shard_count=3)
    options = {"items": write_ids(tmp_path), "settings": {"first_item": 2}}
    key = service.client.headers["Authorization"].removeprefix("Bearer ")
    with Client(str(service.client.base_url), key) as client:
        with pytest.raises(seqaudit.InputError, match="--set first_item=N"):
            client.upload_model(directory)
        model = client.upload_model(directory, **options)
    expected = seqaudit.recommend(seqaudit.load_model(directory, **options), HISTORIES[1], k=40, keep_seen=True)
    assert post_recommend(service, model, sequence=HISTORIES[1])["scores"] == pytest.approx(expected.scores, abs=1e-5)
