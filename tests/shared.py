"""Real datasets and checkpoints are stored outside the repository. Tests skip if a required path is missing."""

from pathlib import Path

import pytest

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"


def get_shared_path(relative_path):
    path = SHARED_DIRECTORY / relative_path
    if not path.exists():
        pytest.skip(f"../shared/{relative_path} is absent")
    return path
