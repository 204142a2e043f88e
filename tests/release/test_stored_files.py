"""Files that release 0.1.0 wrote from synthetic data load without data loss.

The archive holds a log, a model trained on it, that model's audit report, the policy from `seqaudit init`, and a data
directory with both uploads, a succeeded audit, and a queued audit that has the first as its baseline.
"""

import json
import tarfile
from pathlib import Path

import pytest

import seqaudit
from app.local_service import run_local_service
from seqaudit.cli.main import main
from tests.service.support import get_report

API_KEY = "key-of-release-0.1.0"


@pytest.fixture(autouse=True)
def _extract_archive(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def read_report(directory):
    return json.loads(Path(directory, "report.json").read_text())


def test_the_model_replays_the_examples_of_the_report():
    verification = seqaudit.verify("report", "model.safetensors")
    assert (verification.verdict, verification.examples) == ("pass", 9)


def test_the_policy_and_the_baseline_pass_the_same_model_with_the_same_metrics():
    Path("baseline.json").write_bytes(Path("report/report.json").read_bytes())
    expected = read_report("report")
    flags = ["--policy", "seqaudit.toml", "--baseline", "baseline.json", "--out", "report"]
    assert main(["audit", "model.safetensors", "log.csv", *flags]) == 0
    actual = read_report("report")
    assert actual["verdict"] == "pass"
    assert {check["limit"] for check in actual["checks"]} >= {"min_attacked_ndcg", "max_regression"}
    assert actual["model"]["sha256"] == expected["model"]["sha256"]
    for side in "clean", "attacked":
        assert actual["results"][0]["ndcg"][side] == pytest.approx(expected["results"][0]["ndcg"][side])


def test_the_data_directory_serves_every_record_and_runs_its_queued_job():
    with run_local_service(Path("data"), api_key=API_KEY) as service:
        [model], [dataset], jobs = (
            service.client.get(f"/{kind}").json()["items"] for kind in ("models", "datasets", "jobs")
        )
        succeeded, queued = sorted(jobs, key=lambda job: job["created_at"])
        assert queued["inputs"].items() >= {"model": model["id"], "dataset": dataset["id"]}.items()
        assert get_report(service, succeeded["id"])["results"] == read_report("report")["results"]
        assert len(service.client.get(f"/jobs/{succeeded['id']}/examples").text.splitlines()) == 9
        assert get_report(service, queued["id"])["verdict"] == "pass"
        recommendation = service.post("/recommend", json={"model": model["id"], "sequence": ["1", "2"]})
        assert recommendation["items"] == seqaudit.recommend("model.safetensors", ["1", "2"]).items
