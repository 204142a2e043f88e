"""The Action's script and the generated jobs' scripts, run as CI would run them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.gate.support import FAST_FLAGS, FAST_SPEC, read_report, write_file

ACTION_PATH = Path(__file__).parents[2] / "action.yml"
BIN_DIRECTORY = Path(sys.executable).parent
METACHARACTER_FILENAME = "-my \"model\" $(touch hacked) 'é': #1.safetensors"


def run_bash(script, variables):
    environment = os.environ | variables | {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"}
    exit_code = subprocess.run(["bash", "-eo", "pipefail", "-c", script], env=environment).returncode
    assert not Path("hacked").exists()
    return exit_code


def read_github_job():
    job = yaml.safe_load(Path(".github/workflows/seqaudit.yml").read_text("utf-8"))["jobs"]["audit"]
    return [step.get("run", "") for step in job["steps"]], job["env"]


def read_gitlab_job():
    job = yaml.safe_load(Path("seqaudit.gitlab-ci.yml").read_text("utf-8"))["seqaudit"]
    return job["script"], {name: variable["value"] for name, variable in job["variables"].items()}


@pytest.mark.parametrize(("system", "read_job"), [("github", read_github_job), ("gitlab", read_gitlab_job)])
def test_a_generated_job_fails_on_the_fragile_model(run_cli, system, read_job, fragile_model, log, baseline):
    shutil.copy(fragile_model, METACHARACTER_FILENAME)
    paths = (
        f"--model={METACHARACTER_FILENAME}",
        f"--data={log}",
        f"--baseline={baseline}",
        "--install=./vendor/seqaudit",
    )
    assert run_cli("init", baseline, "--ci", system, *paths)[0] == 0
    scripts, variables = read_job()
    [audit_script] = [script for script in scripts if script.startswith("seqaudit audit")]
    assert (run_bash(audit_script, variables), read_report("seqaudit-report")["verdict"]) == (1, "fail")
    assert variables["SEQAUDIT_SOURCE"] == "./vendor/seqaudit"


@pytest.mark.parametrize("flag", ["--model=${{ secrets.KEY }}", "--data=two\nlines", "--install=seqaudit"])
def test_init_rejects_values_that_are_unsafe_in_a_ci_job(run_cli, flag):
    assert run_cli("init", flag)[0] == 2
    assert not list(Path().iterdir())


def test_the_action_outputs_the_verdict_and_rejects_an_ungated_audit(run_cli, fragile_model, log, baseline, tmp_path):
    step = yaml.safe_load(ACTION_PATH.read_text())["runs"]["steps"][-1]
    (tmp_path / "seqaudit").symlink_to(BIN_DIRECTORY.parent)
    variables = dict.fromkeys(step["env"], "") | {
        "MODEL": shutil.copy(fragile_model, METACHARACTER_FILENAME),
        "DATA": str(log),
        "OUT": "my report",
        "POLICY": write_file("a policy.toml", f"users = {FAST_SPEC['users']}"),
        "ARGUMENTS": "\n".join([*FAST_FLAGS, ""]),
        "RUNNER_TEMP": str(tmp_path),
        "GITHUB_OUTPUT": "output",
        "GITHUB_STEP_SUMMARY": "summary",
    }
    assert (run_bash(step["run"], variables), Path("output").exists()) == (2, False)
    assert run_bash(step["run"], variables | {"BASELINE": str(baseline)}) == 1
    assert Path("output").read_text() == "verdict=fail\n"
    assert Path("summary").read_text() == Path("my report/report.md").read_text()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="requires actionlint")
def test_actionlint_accepts_the_job_and_a_use_of_the_action(run_cli):
    run_cli("init", "--ci", "github", f"--model={METACHARACTER_FILENAME}")
    subprocess.run(["git", "init", "--quiet"], check=True)
    shutil.copy(ACTION_PATH, "action.yml")
    steps = [
        {"id": "gate", "uses": "./", "with": {"model": "m", "data": "d", "baseline": "b"}},
        {"run": 'echo "$VERDICT"', "env": {"VERDICT": "${{ steps.gate.outputs.verdict }}"}},
    ]
    workflow = {"on": "push", "jobs": {"audit": {"runs-on": "ubuntu-latest", "steps": steps}}}
    write_file(".github/workflows/action.yml", yaml.safe_dump(workflow))
    result = subprocess.run(["actionlint"], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({}, ["torch --index-url https://download.pytorch.org/whl/cpu", "/action[onnx]"]),
        ({"GPU": "true"}, ["/action[onnx]"]),
        ({"SERVER": "http://127.0.0.1"}, ["--group /action/pyproject.toml:client", "--no-deps /action"]),
    ],
)
def test_the_action_installs_only_the_dependencies_for_its_inputs(tmp_path, inputs, expected):
    """The interpreter and pip are stubbed with `echo`."""
    step = yaml.safe_load(ACTION_PATH.read_text())["runs"]["steps"][1]
    (tmp_path / "seqaudit/bin").mkdir(parents=True)
    (tmp_path / "seqaudit/bin/pip").symlink_to(shutil.which("echo"))
    variables = {"PYTHON": shutil.which("echo"), "RUNNER_TEMP": str(tmp_path), "GITHUB_ACTION_PATH": "/action"}
    environment = dict.fromkeys(step["env"], "") | variables | inputs
    output = subprocess.check_output([shutil.which("bash"), "-ec", step["run"]], env=environment, text=True)
    assert output.splitlines()[1:] == [f"install --quiet {arguments}" for arguments in expected]


def test_the_gitlab_job_is_in_the_stage_that_precedes_all_others(run_cli):
    run_cli("init", "--ci", "gitlab")
    assert yaml.safe_load(Path("seqaudit.gitlab-ci.yml").read_text())["seqaudit"]["stage"] == ".pre"
