"""A bash process that dispatches commands to Python functions in this process, which has already imported torch."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from urllib.parse import urlsplit

_FUNCTIONS = r"""
set -euo pipefail
_dispatch() { printf '%s\0' "$@" >&$_REQUESTS; echo >&$_REQUESTS; read -r _ <&$_RESPONSES; }
# Whatever address a page names, only the test's own service is called.
curl() { "$_CURL" --disable --fail-with-body --noproxy '*' --connect-to "::${_SERVICE:?}" "$@"; }
"""
_REAL_PROGRAMS = ("cat", "cp", "jq", "mkdir", "openssl")


class Shell:
    """Variables and functions persist between blocks. Only `programs` and _REAL_PROGRAMS are on its PATH."""

    def __init__(self, programs, bin_directory, service_url):
        self._programs, self._stack = programs, ExitStack()
        bin_directory.mkdir()
        for name in filter(shutil.which, _REAL_PROGRAMS):
            (bin_directory / name).symlink_to(shutil.which(name))
        requests, request_writer = os.pipe()
        responses, response_writer = os.pipe()
        environment = {
            "PATH": str(bin_directory),
            "SEQAUDIT_API_KEY": os.environ.get("SEQAUDIT_API_KEY", ""),
            "_REQUESTS": str(request_writer),
            "_RESPONSES": str(responses),
            "_CURL": shutil.which("curl") or "",
            "_SERVICE": urlsplit(service_url).netloc,
        }
        bash = subprocess.Popen(
            [shutil.which("bash")],
            stdin=subprocess.PIPE,
            env=environment,
            pass_fds=(request_writer, responses),
            text=True,
        )
        self._script = self._stack.enter_context(bash).stdin
        self._stack.callback(bash.kill)
        os.close(request_writer)
        os.close(responses)
        self._requests = self._stack.enter_context(os.fdopen(requests))
        self._responses = self._stack.enter_context(os.fdopen(response_writer, "w", buffering=1))
        self.run(_FUNCTIONS + "\n".join(f'{name}() {{ _dispatch {name} "$@"; }}' for name in programs))

    def run(self, code):
        print(f"{{\n{code}\n}} </dev/null; _dispatch", file=self._script, flush=True)
        for request in self._requests:
            name, *arguments = request.split("\0")[:-1]
            if name:
                self._programs[name](arguments)
            self._responses.write("\n")
            if not name:
                return
        raise AssertionError(f"a command failed in:\n{code}")

    def close(self):
        self._stack.close()
