"""report.json is safe to commit, and reports with inline private data remain readable."""

import json
import shutil
from pathlib import Path

import pytest

import seqaudit
from seqaudit import InputError
from seqaudit.data.synthetic import write_synthetic_log
from seqaudit.operations.audit.output import dump_baseline, load_report
from tests.engine.tiny_models import make_tiny_model, wrap_network
from tests.gate.support import get_finding_codes, read_report, spread_embeddings

# Written by seqaudit 0.1.0 from `released_log`, with similarity_from another seed of the model.
RELEASED_DIRECTORY = Path(__file__).with_name("released")
RELEASED_MODEL = RELEASED_DIRECTORY / "model.safetensors"
RELEASED_SETTINGS = {"method": "exact", "targets": 2}


@pytest.fixture(scope="module")
def released_log(tmp_path_factory):
    path = tmp_path_factory.mktemp("released") / "log.csv"
    write_synthetic_log(path, user_count=200, item_count=60)
    return path


def test_report_size_does_not_grow_with_users_or_items(tmp_path):
    sizes = []
    for count in (200, 2000):
        write_synthetic_log(tmp_path / "log.csv", user_count=count, item_count=count)
        ids = [str(item) for item in range(1, count + 1)]
        model, titles = wrap_network(make_tiny_model(items=count).network, ids), dict.fromkeys(ids, "title " * 10)
        fields = {"method": "random", "label": "top", "targets": 0, "examples": "all"}
        seqaudit.audit(model, tmp_path / "log.csv", out=tmp_path / "out", titles=titles, **fields)
        sizes.append((tmp_path / "out/report.json").stat().st_size)
    assert sizes[1] < 1.1 * sizes[0]


def test_private_fields_are_only_in_pairing_json(audit_directory):
    public, private = (
        read_report(audit_directory)["pairing"],
        json.loads((audit_directory / "pairing.json").read_text())["pairing"],
    )
    for pairing, is_set in [(public, False), (private, True)]:
        fields = pairing["users"], pairing["ndcg"], pairing["similarity"]["items"], pairing["similarity"]["vectors"]
        assert [bool(field) for field in fields] == [is_set] * 4
    assert json.loads(load_report(audit_directory).model_dump_json()) == read_report(audit_directory)


def test_dump_baseline_round_trips_the_private_pairing(audit_directory, tmp_path):
    (tmp_path / "baseline.json").write_text(dump_baseline(load_report(audit_directory)))
    assert load_report(tmp_path / "baseline.json").pairing == load_report(audit_directory).pairing


def test_a_released_report_verifies():
    assert seqaudit.verify(RELEASED_DIRECTORY, RELEASED_MODEL).verdict == "pass"


def test_a_released_report_is_a_paired_and_pinned_baseline(released_log, tmp_path):
    baseline = shutil.copy(RELEASED_DIRECTORY / "report.json", tmp_path / "baseline.json")
    model = spread_embeddings(seqaudit.load_model(RELEASED_MODEL))
    report = seqaudit.audit(model, released_log, baseline=baseline, **RELEASED_SETTINGS)
    assert (report.verdict, report.baseline.paired, get_finding_codes(report, "warning")) == ("pass", True, set())
    assert [row.regression for row in report.baseline.regressions] == pytest.approx([0] * 4, abs=0.01)
    assert seqaudit.compare(baseline, baseline, policy={"limits": {"max_ndcg_drop": 0.5}}).verdict == "fail"


def test_items_missing_from_a_released_baseline_get_the_pinned_items_substitute_counts(released_log):
    model = seqaudit.load_model(RELEASED_MODEL)
    model = spread_embeddings(wrap_network(model.network, [*model.items.ids[:-6], *"abcdef"]))
    report = seqaudit.audit(model, released_log, baseline=RELEASED_DIRECTORY, **RELEASED_SETTINGS)
    assert (report.verdict, len(report.pairing.required_substitute_counts)) == ("pass", 100)


def test_a_released_report_is_redacted_when_written_again():
    assert json.loads(load_report(RELEASED_DIRECTORY).model_dump_json())["pairing"]["users"] == ""


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda report: report.update(users=100),
        lambda report: report["pairing"].update(ndcg=report["pairing"]["ndcg"][:-8]),
        lambda report: report["pairing"]["similarity"].update(vectors="AAAA"),
    ],
)
def test_a_corrupt_released_baseline_is_rejected(released_log, tmp_path, corrupt):
    corrupt(report := read_report(RELEASED_DIRECTORY))
    (tmp_path / "corrupt.json").write_text(json.dumps(report))
    with pytest.raises(InputError, match="`pairing` is damaged"):
        seqaudit.audit(RELEASED_MODEL, released_log, baseline=tmp_path / "corrupt.json", **RELEASED_SETTINGS)


def test_a_released_serving_filter_baseline_is_inconclusive(released_log, tmp_path):
    report = read_report(RELEASED_DIRECTORY)
    report["settings"]["serving_filter"] = True
    (tmp_path / "report.json").write_text(json.dumps(report))
    candidate = seqaudit.audit(
        RELEASED_MODEL, released_log, baseline=tmp_path, serving_filter=True, **RELEASED_SETTINGS
    )
    assert get_finding_codes(candidate, "inconclusive") == {"baseline_outdated"}
