from dataclasses import replace

from seqaudit.operations.audit.output import write_report
from seqaudit.reports.folder import RENDERINGS
from tests.gate.support import OUTPUT_FILES


def test_an_inconclusive_audit_writes_every_file(reports, tmp_path):
    write_report(reports["inconclusive"], tmp_path / "new")
    assert {path.name for path in (tmp_path / "new").iterdir()} == OUTPUT_FILES


def test_a_rendering_error_omits_one_file_and_leaves_no_stale_pass(reports, tmp_path, monkeypatch, caplog):
    write_report(reports["pass"], tmp_path)
    monkeypatch.setitem(RENDERINGS, "html", replace(RENDERINGS["html"], render=lambda report: 1 / 0))
    write_report(reports["fail"], tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == OUTPUT_FILES - {"report.html"}
    assert '"verdict": "fail"' in (tmp_path / "report.json").read_text("utf-8")
    assert "report.html is missing" in caplog.text and "ZeroDivisionError" in caplog.text
