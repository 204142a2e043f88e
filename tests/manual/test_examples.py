"""Runs each page's sh and python blocks in order, on small files. The constants list every exemption."""

import os
import re
import shutil
import tomllib
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import yaml

from seqaudit import api
from seqaudit.cli.inputs import get_spec_fields
from seqaudit.cli.main import EXIT_BAD_INPUT, EXIT_CODES, main, parse_arguments
from seqaudit.client import Client
from seqaudit.operations.audit.spec import AuditSpec
from seqaudit.operations.debug_data.spec import DebugSpec
from seqaudit.operations.extract.plan import ExtractionPlan
from seqaudit.operations.extract.spec import ExtractSpec
from seqaudit.operations.harden.spec import HardenSpec, TablesSpec
from seqaudit.operations.train.spec import TrainSpec
from tests.manual.conftest import HAS_ONNX, ITEM_COUNT
from tests.manual.pages import PAGES, ROOT, list_code_blocks
from tests.manual.shell import Shell
from workers.settings import Settings

# These listen, download or need a data directory. tests/service and tests/data run them.
ONLY_PARSED_COMMANDS = {"serve", "worker", "demo", "datasets", "keys"}
# Their commands repeat a measurement, on data that is not distributed.
ONLY_PARSED_PAGES = {"docs/benchmarks.md"}
# Substrings that mark a Python block as needing another library.
ONLY_COMPILED = {"from recbole.data", 'checkpoint["state_dict"]', "rectools.models", "torch.onnx.export"}
SPECS = {
    "audit": AuditSpec,
    "train": TrainSpec,
    "harden": HardenSpec,
    "tables": TablesSpec,
    "extract": ExtractSpec,
    "debug-data": DebugSpec,
}
# These override a page's own sizes, in the CLI and in Python alike.
TEST_SIZES = {
    "train": {"epochs": 1},
    "harden": {"epochs": 1, "targets": 1, "comparison_users": 0},
    "tables": {"arch": ["sasrec"], "defense": [], "time_limit": 0.3, "max_len": 4, "users": 50},
    "debug_data": {"steps": 1, "folds": 2, "sweeps": 2, "shares": [0.05]},
}
EXTRACT_SIZES = {"queries": 400, "epochs": 1, "list_length": 20, "width": 16, "transfer_users": 10, "targets": 1}


def run_seqaudit_command(page, arguments):
    args = parse_arguments(arguments)
    if spec := SPECS.get(arguments[0]):
        spec.parse(get_spec_fields(args, spec))
    is_measurement = page in ONLY_PARSED_PAGES or any(word.startswith("../shared/") for word in arguments)
    if not is_measurement and arguments[0] not in ONLY_PARSED_COMMANDS:
        assert main(arguments) == get_expected_exit_code(arguments), arguments


def get_expected_exit_code(arguments):
    """The ONNX graph has random weights, so its audit is inconclusive. The README shows one gate that fails."""
    if "unguarded" in arguments:
        return EXIT_CODES["fail"]
    if "model.onnx" in arguments:
        return EXIT_CODES["inconclusive"] if HAS_ONNX else EXIT_BAD_INPUT
    return 0


def check_docker_command(arguments):
    """No engine runs in the tests, so check that the command uses only what the container files define."""
    dockerfile = (ROOT / "Dockerfile").read_text()
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    profiles = {profile for service in services.values() for profile in service.get("profiles", ())}
    is_defined = {
        "--profile": lambda value: value in profiles,
        "--scale": lambda value: value.partition("=")[0] in services,
        "--build-arg": lambda value: f"ARG {value.partition('=')[0]}=" in dockerfile,
        "-p": lambda value: f"EXPOSE {value.rpartition(':')[2]}\n" in dockerfile,
        "-v": lambda value: f"VOLUME {value.rpartition(':')[2]}\n" in dockerfile,
        "-e": lambda value: value.removeprefix("SEQAUDIT_").lower() in Settings.model_fields,
    }
    assert arguments[0] in ("compose", "build", "run"), arguments
    for flag, value in pairwise([*arguments, ""]):
        assert not flag.startswith("-") or flag in ("--build", "-t") or is_defined[flag](value), arguments


def check_make_targets(targets):
    assert set(targets) <= set(re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def check_pip_arguments(arguments):
    """seqaudit is not on PyPI, so it is installed by its path."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert arguments[0] == "install"
    assert arguments[-1] in (".", *(f".[{extra}]" for extra in extras))


def check_script_paths(arguments):
    paths = [argument for argument in arguments if argument.startswith(("benchmarks/", "tests/"))]
    assert paths and all((ROOT / path).exists() for path in paths), arguments


def override_fields(function, sizes):
    return lambda *args, **fields: function(*args, **fields | sizes)


def list_runnable_blocks(page):
    return [block for block in list_code_blocks(page) if block.language in ("sh", "python")]


@pytest.mark.parametrize("page", [page for page in PAGES if list_runnable_blocks(page)])
def test_the_examples_run(page, user_files, module, tmp_path, monkeypatch, request):
    monkeypatch.chdir(shutil.copytree(user_files, tmp_path / "user"))
    for name, sizes in TEST_SIZES.items():
        monkeypatch.setattr(api, name, override_fields(getattr(api, name), sizes))
    build_plan = ExtractionPlan.from_fields
    monkeypatch.setattr(
        ExtractionPlan, "from_fields", lambda fields, policy: build_plan(fields | EXTRACT_SIZES, policy)
    )
    url = start_service_if_needed(page, monkeypatch, request)
    programs = {
        "seqaudit": partial(run_seqaudit_command, page),
        "make": check_make_targets,
        "pip": check_pip_arguments,
        "python": check_script_paths,
        "pytest": check_script_paths,
        "docker": check_docker_command,
    }
    namespace = {"module": module, "ids_in_index_order": range(1, ITEM_COUNT + 1)}
    with closing(Shell(programs, tmp_path / "bin", url)) as shell:
        for block in list_runnable_blocks(page):
            print(f"--- {block.location}")
            if block.language == "sh":
                if "require_pass=true" not in block.code:  # tests/gate/test_curl.py runs it for every verdict
                    shell.run(block.code)
                continue
            code = compile(block.code, block.location, "exec")
            if not any(words in block.code for words in ONLY_COMPILED):
                exec(code, namespace)


def start_service_if_needed(page, monkeypatch, request):
    """Return the test service's URL. All requests go there, regardless of the page and the environment."""
    for name in [name for name in os.environ if name.upper().startswith("SEQAUDIT_")]:
        monkeypatch.delenv(name)
    code = "".join(block.code for block in list_runnable_blocks(page))
    if not re.search(r"curl |Client\(|--server", code):
        return ""
    if "curl " in code and not (shutil.which("curl") and shutil.which("jq")):
        pytest.skip("curl or jq is not installed: .ci/run shows how to get them")
    client, connect = request.getfixturevalue("service").client, Client.__init__
    monkeypatch.setenv("SEQAUDIT_API_KEY", client.headers["Authorization"].removeprefix("Bearer "))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(Client, "__init__", lambda self, *_, **__: connect(self, str(client.base_url)))
    return str(client.base_url)


@pytest.mark.parametrize("words", sorted(ONLY_COMPILED))
def test_each_exemption_covers_one_block(words):
    assert sum(words in block.code for page in PAGES for block in list_runnable_blocks(page)) == 1


@pytest.mark.parametrize(
    "code", ["seqaudit inspect absent.pth", "seqaudit serve --prot 1", "seqaudit audit m d --out r --k 0", "wget x"]
)
def test_an_invalid_example_fails(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    programs = {"seqaudit": partial(run_seqaudit_command, "README.md")}
    with closing(Shell(programs, Path("bin"), "")) as shell, pytest.raises((AssertionError, SystemExit, ValueError)):
        shell.run(f"{code}\nseqaudit schema")
