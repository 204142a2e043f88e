"""An output directory: foreign files, stale verdicts, finished results, the lock and .gitignore."""

import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import seqaudit
from seqaudit.cli.main import main
from seqaudit.data.synthetic import write_synthetic_log
from seqaudit.operations.audit.view import AuditView
from seqaudit.reports.folder import clear_folder, write_folder
from tests.debug_data import support as debugging
from tests.extract import support as extraction

REPORT_FILES = ["report.json", "report.html", "report.md", "report.sarif", "junit.xml"]
EVIDENCE_FILES = {
    "audit": ["examples.jsonl", "pairing.json"],
    "extract": ["copy.safetensors"],
    "debug_data": ["suspect_rows.csv", "suspect_accounts.csv", "cleaned.parquet"],
}
RELEASED_AUDIT = Path(__file__).with_name("released_audit")  # written by version 0.1.0 from a generated log


@pytest.fixture(scope="module")
def operations(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    write_synthetic_log(directory / "log.csv", user_count=300, item_count=60)
    debugging.make_rated_log().write_csv(ratings := directory / "ratings.csv")
    log = seqaudit.load_data(directory / "log.csv")
    model = seqaudit.train(log, epochs=8, width=16, layers=1, max_len=8, learning_rate=0.02, batch_size=64)
    return {
        "audit": lambda out, **fields: seqaudit.audit(model, log, out=out, users=30, targets=0, **fields),
        "extract": lambda out, **fields: seqaudit.extract(model, log, out=out, **extraction.FAST_SPEC | fields),
        "debug_data": lambda out, **fields: seqaudit.debug_data(ratings, out=out, **debugging.FAST_SPEC | fields),
    }


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".gitignore"}


def raise_interrupt(stage, done, total):
    raise KeyboardInterrupt


def list_staged_files(repository):
    git = ["git", "-C", str(repository), "-c", "core.excludesFile="]
    for arguments in (["init"], ["add", "-A"], ["ls-files"]):
        output = subprocess.run([*git, *arguments], check=True, capture_output=True, text=True).stdout
    return set(output.splitlines())


def test_an_audit_of_a_missing_checkpoint_preserves_foreign_reports(tmp_path, capsys):
    foreign_files = {
        "junit.xml": b'<?xml version="1.0"?>\n<testsuites name="pytest"><testcase name="seqaudit"/></testsuites>',
        "report.json": b'{"verdict": "pass", "version": "1"}',
        "report.html": b"<!doctype html><p>seqaudit</p>",
        "report.md": b"## Notes on seqaudit: week 1",
    }
    for name, content in foreign_files.items():
        (tmp_path / name).write_bytes(content)
    assert main(["audit", "typo.pkl", "log.csv", "--out", str(tmp_path)]) == 2
    assert read_files(tmp_path) == foreign_files
    assert "junit.xml" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("operation", "name"),
    [(operation, name) for operation in EVIDENCE_FILES for name in REPORT_FILES + EVIDENCE_FILES[operation]],
)
def test_a_foreign_file_is_rejected_before_the_run_starts(operations, tmp_path, operation, name):
    (tmp_path / name).write_text('{"user": "foreign"}')
    with pytest.raises(seqaudit.InputError, match=f"refusing to overwrite .*{name}"):
        operations[operation](tmp_path, progress=lambda *step: pytest.fail("the run started"))
    assert read_files(tmp_path) == {name: b'{"user": "foreign"}'}


def test_a_foreign_file_created_during_the_run_is_preserved(operations, tmp_path):
    with pytest.raises(seqaudit.InputError, match="refusing to overwrite"):
        operations["audit"](tmp_path, progress=lambda *step: (tmp_path / "junit.xml").write_text("foreign"))
    assert read_files(tmp_path) == {"junit.xml": b"foreign"}


def test_a_rejected_run_deletes_a_released_report_and_preserves_the_foreign_file(tmp_path):
    shutil.copytree(RELEASED_AUDIT, tmp_path, dirs_exist_ok=True)
    (tmp_path / "junit.xml").write_text("foreign")
    assert main(["audit", "typo.pkl", "log.csv", "--out", str(tmp_path)]) == 2
    assert read_files(tmp_path) == {"junit.xml": b"foreign"}


@pytest.mark.parametrize("operation", EVIDENCE_FILES)
def test_each_operation_replaces_a_released_audit_and_then_its_own_result(operations, tmp_path, operation):
    shutil.copytree(RELEASED_AUDIT, tmp_path, dirs_exist_ok=True)
    operations[operation](tmp_path)
    first_files = read_files(tmp_path)
    assert first_files.keys() == {*REPORT_FILES, *EVIDENCE_FILES[operation]}
    (tmp_path / "report.json").unlink()  # as when it is moved for use as a baseline
    operations[operation](tmp_path, seed=1)
    assert read_files(tmp_path).keys() == first_files.keys()
    assert read_files(tmp_path)["report.json"] != first_files["report.json"]


@pytest.mark.parametrize("operation", ["extract", "debug_data"])
def test_an_interrupted_rerun_preserves_the_finished_result(operations, tmp_path, operation):
    operations[operation](tmp_path)
    finished_files = read_files(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        operations[operation](tmp_path, progress=raise_interrupt)
    assert read_files(tmp_path) == finished_files


def test_an_interrupted_rerun_renames_a_pass(operations, tmp_path):
    assert operations["debug_data"](tmp_path, max_ranking_gain=1).verdict == "pass"
    finished_files = read_files(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        operations["debug_data"](tmp_path, progress=raise_interrupt)
    assert read_files(tmp_path) == {
        f"{name}.seqaudit-previous" if name in REPORT_FILES else name: content
        for name, content in finished_files.items()
    }
    operations["debug_data"](tmp_path)
    assert read_files(tmp_path).keys() == finished_files.keys()


@pytest.mark.parametrize("operation", EVIDENCE_FILES)
def test_a_concurrent_run_in_the_same_directory_is_rejected(operations, tmp_path, operation, capsys):
    exit_codes = []

    def start_second_run(*step):
        if not exit_codes:
            exit_codes.append(main(["audit", "model.pth", "log.csv", "--out", str(tmp_path)]))

    operations[operation](tmp_path, progress=start_second_run)
    assert exit_codes == [2]
    assert "locked by another seqaudit run" in capsys.readouterr().err


def test_a_lock_file_left_by_a_killed_run_does_not_block(operations, tmp_path):
    (tmp_path / ".seqaudit.lock").touch()
    operations["audit"](tmp_path)
    assert read_files(tmp_path).keys() == {*REPORT_FILES, *EVIDENCE_FILES["audit"]}


def test_a_custom_view_can_be_written_again(operations, tmp_path):
    view = AuditView(operations["audit"](None))
    minimal_json = f'{{"verdict": "{view.report.verdict}", "version": "{view.report.version}"}}'
    view.report = SimpleNamespace(**dict(view.report), model_dump_json=lambda indent: minimal_json)
    write_folder(view, tmp_path, {"extra.txt": lambda path: path.write_text("evidence")})
    assert read_files(tmp_path)["report.json"].strip() == minimal_json.encode()
    clear_folder(tmp_path, ["extra.txt"])
    assert read_files(tmp_path) == {}


@pytest.mark.parametrize("operation", EVIDENCE_FILES)
def test_git_stages_no_private_file(operations, tmp_path, operation):
    operations[operation](tmp_path / "out")
    public_names = {".gitignore", *REPORT_FILES} - {"report.html"}
    assert list_staged_files(tmp_path) == {f"out/{name}" for name in public_names}


def test_existing_gitignore_patterns_stay_in_effect(operations, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("docs").mkdir()
    for name in ("docs/examples.jsonl", "secret.env", "notes.txt"):
        Path(name).write_text("foreign")
    Path(".gitignore").write_bytes(original := b"# caf\xe9\r\n!report.html\r\n*.env")
    operations["audit"](".")
    extended = Path(".gitignore").read_bytes()
    operations["audit"](".")
    assert Path(".gitignore").read_bytes() == extended and extended.startswith(original + b"\n")
    assert list_staged_files(tmp_path) == {".gitignore", "docs/examples.jsonl", "notes.txt", *REPORT_FILES}
