"""Makes the service's packages importable: `app`, `workers` and `models_store`.

Those names are common in users' projects, so the wheel installs them in a private directory. Only the service's own
processes, which import no user code, prepend that directory to sys.path. To run one of their modules:

    python -P -m seqaudit.service_packages MODULE ARGUMENTS...
"""

import runpy
import sys
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent


def expose_service_packages() -> None:
    wheel_directory, repository_root = _PACKAGE_DIRECTORY / "_service", _PACKAGE_DIRECTORY.parent
    directory = str(wheel_directory if wheel_directory.is_dir() else repository_root)
    if sys.path[0] != directory:
        sys.path.insert(0, directory)


if __name__ == "__main__":
    expose_service_packages()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
