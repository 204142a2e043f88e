"""The operation registry, and the default command that it gives an operation without a CLI module."""

import inspect
import json
from importlib.util import find_spec

import pytest

import seqaudit
from seqaudit.cli import main as cli
from seqaudit.core.validation import Spec
from seqaudit.gate.policy import BasePolicy
from seqaudit.operations.registry import OPERATIONS
from seqaudit.reports.view import View
from tests.extract.support import FAST_SPEC


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_entry_matches_its_package_and_api_function(operation):
    for module in ("spec", "result", "run", "view"):
        assert find_spec(f"seqaudit.operations.{operation.python_name}.{module}")
    assert issubclass(operation.load_class("spec"), Spec)
    expected_parameters = {name.removesuffix("_path") for name in operation.inputs} | {"progress"}
    if "model" not in operation.inputs:
        expected_parameters.add("device")
    if operation.output != "result":
        expected_parameters.add("out")
    if operation.output == "report":
        assert issubclass(operation.load_class("view"), View)
    if operation.policy:
        assert issubclass(operation.load_class("policy"), BasePolicy)
        expected_parameters.add("policy")
    assert expected_parameters <= inspect.signature(getattr(seqaudit, operation.python_name)).parameters.keys()


def test_default_command_prints_a_result_as_json(monkeypatch, capsys, model, model_path):
    monkeypatch.delitem(cli._COMMANDS, "attack")
    history = model.items.ids[:4]
    assert cli.main(["attack", str(model_path), "--sequence", ",".join(history)]) == 0
    assert json.loads(capsys.readouterr().out) == seqaudit.attack(model, history).model_dump()


def test_default_command_writes_a_report_and_clears_a_stale_pass(monkeypatch, capsys, model_path, log_path, tmp_path):
    monkeypatch.delitem(cli._COMMANDS, "extract")
    policy_path, report_path = tmp_path / "policy.toml", tmp_path / "output" / "report.json"
    policy_path.write_text("[limits]\nmax_extraction_agreement = 1.0\n")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in FAST_SPEC.items()]
    arguments = [str(log_path), f"--out={report_path.parent}", f"--policy={policy_path}", *flags]

    exit_code = cli.main(["extract", str(model_path), *arguments])
    report = json.loads(report_path.read_text("utf-8"))
    assert report["verdict"] != "not_gated"
    assert exit_code == cli.EXIT_CODES[report["verdict"]]
    assert f"Verdict: {report['verdict']}" in capsys.readouterr().out

    report_path.write_text(json.dumps(report | {"verdict": "pass"}, indent=2), "utf-8")
    assert cli.main(["extract", str(tmp_path / "missing.safetensors"), *arguments]) == cli.EXIT_BAD_INPUT
    assert not report_path.exists()
