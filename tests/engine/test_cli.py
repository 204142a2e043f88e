import json
import subprocess
import sys

import pytest

import seqaudit
from seqaudit.cli.main import main


@pytest.fixture
def run_cli(capsys):
    def run_main(*args):
        exit_code = main([str(arg) for arg in args])
        return exit_code, *capsys.readouterr()

    return run_main


def test_recommend_prints_a_line_for_each_history(run_cli, model, model_path, tmp_path):
    histories = [list(model.items.ids[:3]), list(model.items.ids[5:6])]
    path = tmp_path / "histories.jsonl"
    path.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, histories)), "utf-8")
    exit_code, stdout, _ = run_cli("recommend", model_path, "--sequences", path, "--k", 5, "--keep-seen", "--json")
    assert exit_code == 0
    expected = [seqaudit.recommend(model, history, k=5, keep_seen=True).items for history in histories]
    assert [json.loads(line)["items"] for line in stdout.splitlines()] == expected


def test_attack_output_matches_the_python_api(run_cli, model, model_path):
    history, target = model.items.ids[:4], model.items.ids[9]
    args = "attack", model_path, "--sequence", ",".join(history), "--target", target, "--edits", "insert,delete"
    expected = seqaudit.attack(model, history, target=target, edits=["insert", "delete"], min_similarity=-1)
    exit_code, stdout, _ = run_cli(*args, "--min-similarity", "-1", "--json")
    assert (exit_code, json.loads(stdout)) == (0, expected.model_dump())
    assert f"insert {expected.edits[0].new} at position" in run_cli(*args, "--min-similarity", "-1")[1]


def test_audit_report_matches_the_python_api(run_cli, model, log, model_path, log_path, tmp_path):
    target = model.items.ids[3]
    flags = "--users", 90, "--budget", "1,2", "--method", "search", "--target", target, "--examples", "all"
    exit_code, stdout, _ = run_cli("audit", model_path, log_path, "--out", tmp_path / "new" / "directory", *flags)
    saved_report = json.loads((tmp_path / "new" / "directory" / "report.json").read_text())
    expected = seqaudit.audit(model, log, users=90, budget=[1, 2], method="search", target=target, examples="all")
    assert saved_report | {"timing": None} == expected.model_dump(mode="json") | {"timing": None}
    assert exit_code == 0
    assert "not_gated" in stdout


def test_an_inconclusive_audit_exits_3(run_cli, model_path, log_path, tmp_path):
    exit_code, stdout, _ = run_cli("audit", model_path, log_path, "--out", tmp_path, "--users", 5, "--targets", 0)
    assert exit_code == 3
    assert "have a clean hit" in stdout


def test_train_writes_a_model(run_cli, log, log_path, tmp_path):
    assert run_cli("train", log_path, "--arch", "narm", "--epochs", 1, "--width", 8, "--out", tmp_path / "m")[0] == 0
    assert seqaudit.load_model(tmp_path / "m").items.ids == tuple(log.items)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sequence", "missing"], "unknown item 'missing'"),
        (["--sequence", ""], "sequence: List should have at least 1 item"),
        (["--sequence", "{item},,{item}"], "sequence.1"),
        (["--sequence", "{item}", "--budget", "0"], "budget: Input should be greater than or equal to 1"),
        (["--sequence", "{item}", "--min-similarity", "nan"], "min_similarity"),
        (["--sequence", "{item}", "--method", "best"], "method: Input should be"),
        (["--sequence", "{item}", "--target", "missing"], "unknown item"),
        (["--sequence", "{item}", "--target", "{item}", "--next-item", "{item}"], "not both"),
        (["--sequence", "{item}", "--device", "tpu"], "not available"),
        (["--sequences", "{log}"], "history 1 of log.csv is not a JSON array"),
        (["--sequences", "absent.jsonl"], "absent.jsonl does not exist"),
    ],
)
def test_invalid_input_exits_2_with_an_error_message(run_cli, model, model_path, log_path, flags, message):
    exit_code, stdout, stderr = run_cli(
        "attack", model_path, *(flag.format(item=model.items.ids[0], log=log_path) for flag in flags)
    )
    assert (exit_code, stdout) == (2, "")
    assert message in stderr


def test_attack_imports_no_unneeded_heavy_library(model, model_path):
    script = "import sys; from seqaudit.cli.main import main; assert main() == 0; print(*sys.modules)"
    arguments = ["attack", model_path, "--sequence", ",".join(model.items.ids[:3]), "--method", "paper"]
    loaded = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).split()
    assert not {"sympy", "triton", "polars", "chardet"} & set(loaded)
