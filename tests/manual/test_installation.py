"""The wheel's layout beside a user's own packages, and the imports of `--help`."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

import seqaudit
from models_store.settings import StoreSettings
from models_store.store import Store
from seqaudit.cli.main import main
from workers.processes import build_module_command

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(directory), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory / "site-packages")
    return directory / "site-packages"


def test_the_wheel_installs_only_the_seqaudit_package(site_packages):
    assert {path.name.partition("-")[0] for path in site_packages.iterdir()} == {"seqaudit"}


@pytest.mark.parametrize("from_wheel", [True, False])
def test_user_packages_with_the_same_names_are_neither_imported_nor_shadowed(site_packages, tmp_path, from_wheel):
    for name in ("app", "workers", "models_store"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(f"print('user package {name}')")
    import_root = site_packages if from_wheel else ROOT
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": f"{tmp_path}{os.pathsep}{import_root}"}

    def get_output(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert "serve" in get_output(sys.executable, "-m", "seqaudit", "--help")
    Store.open(StoreSettings(data_dir=tmp_path / "data")).database.engine.dispose()
    assert "user package" not in get_output(
        sys.executable, "-m", "seqaudit", "keys", "create", "ci", "--data-dir", "data"
    )
    assert get_output(*build_module_command("workers.commands")) == ""
    import_output = get_output(
        sys.executable, "-c", "from seqaudit import *; import seqaudit, app; print(seqaudit.__file__)"
    )
    assert import_output.splitlines() == ["user package app", str(import_root / "seqaudit/__init__.py")]


def test_no_help_imports_a_heavy_library(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    commands = re.findall(r"^    ([a-z-]+)", capsys.readouterr().out, re.MULTILINE)
    assert {"audit", "debug-data", "serve"} <= set(commands)
    script = """
import contextlib, io, sys
from seqaudit.cli.main import main
for command in [[], *([name] for name in sys.argv[1:])]:
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
        main([*command, "--help"])
        raise AssertionError(f"{command} gave no help")
    assert command or "pydantic" not in sys.modules
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script, *commands], text=True).split()
    assert not {"torch", "numpy", "polars", "fastapi", "sqlalchemy", "jinja2", "rich", "httpx"} & set(loaded)


def test_every_public_name_resolves():
    assert all(callable(getattr(seqaudit, name)) for name in dir(seqaudit))
    assert not hasattr(seqaudit, "audits")
