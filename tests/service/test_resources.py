"""Listing, reading and deleting stored models and datasets."""

import hashlib
import io
import json
import re

import polars
import psutil
import pytest

import seqaudit
from app.uploads import sanitize_filename, sanitize_side_file_path
from models_store.records import Dataset, StoredFile
from tests.service.support import FAST_AUDIT, HISTORY, get_problem_detail, get_report, snapshot_storage, strip_timing
from tests.shared import get_shared_path
from workers.parsed_logs import PARSED_NAME


def test_docs_page_loads_only_same_origin_assets(service):
    links = re.findall(r'(?:src|href)="([^"]+)"', service.client.get("/docs").text)
    assert links
    assert all(link.startswith("/") and service.client.get(link).is_success for link in links)


def test_the_web_process_loads_neither_torch_nor_polars(service, inputs):
    get_report(service, service.post("/audit", json=inputs | FAST_AUDIT)["id"])
    if not psutil.LINUX:
        pytest.skip("requires the list of a process's mapped files")
    libraries = [mapping.path for mapping in psutil.Process(service.process.pid).memory_maps()]
    assert any("pydantic_core" in path for path in libraries)
    assert not [path for path in libraries if "libtorch" in path or "_polars" in path]


def test_blob_is_deleted_with_its_last_reference(service, log, data_dir):
    before = snapshot_storage(service, data_dir)
    content = log.read_bytes() + b"9999,1,1700000000\n"
    first, second = (service.post("/datasets", files={"data": ("log.csv", content)}) for _ in range(2))
    assert (first["name"], first["sha256"]) == ("log.csv", hashlib.sha256(content).hexdigest())
    assert service.client.get("/datasets?limit=2").json()["items"] == [second, first]
    assert service.client.get("/datasets?limit=1&offset=1").json()["items"] == [first]

    assert service.client.delete(f"/datasets/{first['id']}").status_code == 204
    assert first["id"] in get_problem_detail(service.client.get(f"/datasets/{first['id']}"), 404)
    assert (data_dir / "blobs" / first["sha256"]).read_bytes() == content
    service.client.delete(f"/datasets/{second['id']}")
    assert snapshot_storage(service, data_dir) == before


def test_deleted_model_is_not_served_from_the_worker_cache(service, checkpoint):
    body = {"model": service.upload("/models", "checkpoint", checkpoint), "sequence": HISTORY}
    service.post("/recommend", json=body)
    service.client.delete(f"/models/{body['model']}")
    assert "no model" in get_problem_detail(service.client.post("/recommend", json=body), 404)


def test_third_party_checkpoint_with_ids_matches_its_library_scores(service):
    directory = get_shared_path("checkpoints/paper-sasrec-ml1m")
    content = (directory / "model.pth").read_bytes()
    files = {
        "checkpoint": ("model.pth", content),
        "items": ("items.txt", (directory / "items.txt").read_bytes()),
    }
    model = service.post("/models", files=files | {"extra": ("notes.txt", b"a side file")})
    assert (model["name"], model["sha256"]) == ("model.pth", hashlib.sha256(content).hexdigest())
    case = json.loads((directory / "expected.json").read_text())["cases"][0]
    response = service.post("/recommend", json={"model": model["id"], "sequence": case["history"], "keep_seen": True})
    assert response["scores"] == pytest.approx(case["scores"], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("SASRec.lr=0.001.head=1 é.pth", "SASRec.lr=0.001.head=1 é.pth"),
        ("../../up.csv", "up.csv"),
        ("C:\\Users\\me\\log.csv", "log.csv"),
        ("..", "upload"),
        (None, "upload"),
        ("a\0b\ud800.csv", "a_b_.csv"),
        ("é" * 300 + ".csv.gz", "é" * 116 + ".csv.gz"),
    ],
)
def test_sanitize_filename_preserves_safe_names(name, expected):
    assert sanitize_filename(name) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("run/encoder.replay/rules/item.replay/init_args.json", "encoder.replay/rules/item.replay/init_args.json"),
        ("C:\\run\\tokenizer.replay\\init_args.json", "tokenizer.replay/init_args.json"),
        ("encoder.replay/../init_args.json", "init_args.json"),
        ("/run/args.txt", "args.txt"),
    ],
)
def test_side_file_path_retains_only_the_directories_that_importers_read(name, expected):
    assert sanitize_side_file_path(name) == expected


def test_a_job_reads_the_parsed_log_unless_another_release_parsed_it(service, store, inputs, checkpoint, log):
    fields = FAST_AUDIT | {"since": "2024-03-01"}
    expected = strip_timing(seqaudit.audit(checkpoint, log, **fields).model_dump(mode="json"))
    for renamed_role in (Dataset.FILE, Dataset.PARSED):
        dataset = service.upload("/datasets", "data", log)
        with store.transaction() as session:
            session.get_one(
                StoredFile, (dataset, renamed_role)
            ).name = "0.0.1.npz"  # the report cites the log that was read
        job = service.post("/audit", json=inputs | {"dataset": dataset} | fields)
        assert strip_timing(get_report(service, job["id"])) == expected
        assert store.get_file(dataset, Dataset.PARSED).name == PARSED_NAME


def test_a_parquet_directory_is_stored_as_one_merged_file(service, store):
    def post_parts(*names, **fields):
        return service.client.post("/datasets", files=[*(("parts", (name, part)) for name in names), *fields.items()])

    buffer = io.BytesIO()
    polars.DataFrame({"item": ["x", "y"], "time": [1, 2]}).write_parquet(buffer)
    part = buffer.getvalue()
    dataset = post_parts("events/user=a/0.parquet", "events/../user=b/0.parquet").json()
    assert (dataset["name"], dataset["users"], dataset["interactions"]) == ("events.parquet", 2, 4)
    assert store.get_file(dataset["id"], "log").name == "events.parquet"
    assert "Delta Lake" in get_problem_detail(post_parts("t/0.parquet", "t/_delta_log/0.json"), 422)
    assert "two files" in get_problem_detail(post_parts("0.parquet", "0.parquet"), 422)
    assert "path components" in get_problem_detail(post_parts("a/" * 10 + "0.parquet"), 422)
    assert "not both" in get_problem_detail(post_parts("0.parquet", data=part), 422)
