"""`datasets get`, against a local server with synthetic files in the publishers' formats."""

import argparse
import gzip
import hashlib
import io
import subprocess
import sys
import tarfile
import threading
import zipfile
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from seqaudit.api import load_data
from seqaudit.cli.datasets import add_datasets
from seqaudit.core.errors import SeqauditError
from seqaudit.data.dataset_sources import DATASET_SOURCES
from seqaudit.data.datasets import get_dataset
from seqaudit.data.titles import read_titles
from tests.data.conftest import get_histories

SECONDS_PER_DAY = 86_400
# Newest first, with a duplicate and a tie. EVENTS adds one item and one user outside the 5-core.
ITEM_DAYS = [(14, 5), (14, 5), (13, 4), (12, 3), (11, 2), (10, 2)]
EVENTS = [(user, item, 1_199_145_600 + day * SECONDS_PER_DAY) for user in range(1, 6) for item, day in ITEM_DAYS]
EVENTS += [(5, 99, 1_199_145_600), (6, 10, 1_199_145_600)]
EXPECTED = {str(user): ["10", "11", "12", "13", "14"] for user in range(1, 6)}


def format_events(template):
    rows = (template.format(*event, time=datetime.fromtimestamp(event[2], UTC)) for event in EVENTS)
    return "".join(row + "\n" for row in rows).encode()


def create_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def create_tar(name, content):
    buffer, entry = io.BytesIO(), tarfile.TarInfo(name)
    entry.size = len(content)
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


LASTFM_LOG = (
    format_events('{0}\t{time:%Y-%m-%dT%H:%M:%SZ}\t{1}\tBand\t\t"Song') + b"1\t2008-01-01T00:00:00Z\t\tNo id\t\tSong\n"
)
PUBLISHED_FILES = {
    "beauty": format_events("{},{},5.0,{}"),
    "ml-1m": create_zip(
        {"ml-1m/ratings.dat": format_events("{}::{}::5::{}"), "ml-1m/movies.dat": b"10::Heat::Crime\n"}
    ),
    "ml-20m": create_zip(
        {
            "ml-20m/ratings.csv": b"userId,movieId,rating,timestamp\r\n" + format_events("{},{},3.5,{}\r"),
            "ml-20m/movies.csv": b"movieId,title,genres\n10,Heat,Crime\n",
        }
    ),
    "lastfm": create_tar(DATASET_SOURCES["lastfm"].log_member, LASTFM_LOG),
    "steam": gzip.compress(
        format_events(
            "{{u'username': u'\\u2603 {0}', u'product_id': u'{1}', u'date': u'{time:%Y-%m-%d}', u'x': False}}"
        )
    ),
}


@pytest.fixture
def run_datasets_get(tmp_path):
    """Return a function that runs the command with `content` served as the publisher's file."""
    server_directory = tmp_path / "served"
    server_directory.mkdir()
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=server_directory))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()

    def run_command(name, content):
        if content is not None:
            (server_directory / DATASET_SOURCES[name].file_name).write_bytes(content)
        parser = argparse.ArgumentParser()
        add_datasets(parser)
        mirror = f"http://127.0.0.1:{server.server_port}/"
        args = parser.parse_args(["get", name, "--out", str(tmp_path / "out"), "--mirror", mirror])
        return args.run(args)

    yield run_command
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", DATASET_SOURCES)
def test_dataset_is_downloaded_and_preprocessed(run_datasets_get, tmp_path, capsys, monkeypatch, name):
    lastfm = replace(DATASET_SOURCES["lastfm"], log_md5=hashlib.md5(LASTFM_LOG).hexdigest())
    monkeypatch.setitem(DATASET_SOURCES, "lastfm", lastfm)
    assert run_datasets_get(name, PUBLISHED_FILES[name]) == 0
    log, *titles = sorted((tmp_path / "out").iterdir(), reverse=True)
    assert capsys.readouterr().out.splitlines() == [str(path) for path in (log, *titles)]
    data = load_data(log)
    assert (log.name, get_histories(data)) == (f"{name}.csv", EXPECTED)
    assert set(data.last_times) == {EVENTS[0][2]}
    assert [read_titles(path) for path in titles] == ([{"10": "Heat"}] if name.startswith("ml") else [])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("beauty", None, "returned HTTP 404"),
        ("beauty", b"<html>Moved</html>", "expected at least 4 columns, got 1"),
        ("ml-1m", PUBLISHED_FILES["ml-1m"][:-30], "corrupt"),
        ("ml-1m", create_zip({"../ratings.dat": b""}), "does not contain ml-1m/ratings.dat"),
        ("ml-1m", create_zip({"ml-1m/ratings.dat": bytes(200_000)}), "larger than the limit"),
        ("lastfm", PUBLISHED_FILES["lastfm"][:-100], "corrupt"),
        ("lastfm", PUBLISHED_FILES["lastfm"], "MD5 checksum"),
        ("steam", gzip.compress(b"print('code')\n"), "not the published file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failure_leaves_output_directory_empty(run_datasets_get, tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr("seqaudit.data.datasets.MAX_FILE_BYTES", 100_000)
    with pytest.raises(SeqauditError, match=message):
        run_datasets_get(name, content)
    assert not any((tmp_path / "out").iterdir())


@pytest.mark.parametrize("file_name", ["ml-1m.csv", "ml-1m-movies.dat"])
def test_only_an_identical_file_is_replaced(run_datasets_get, tmp_path, file_name):
    assert [run_datasets_get("ml-1m", PUBLISHED_FILES["ml-1m"]) for _ in range(2)] == [0, 0]
    (tmp_path / "out" / file_name).write_text("user data")
    with pytest.raises(SeqauditError, match="refusing to overwrite"):
        run_datasets_get("ml-1m", PUBLISHED_FILES["ml-1m"])
    assert (tmp_path / "out" / file_name).read_text() == "user data"


def test_every_source_url_uses_https():
    assert {httpx.URL(source.url).scheme for source in DATASET_SOURCES.values()} == {"https"}


def test_a_certificate_error_mentions_the_mirror_flag(tmp_path, monkeypatch):
    def fail_verification(transport, request):
        raise httpx.ConnectError("[SSL: CERTIFICATE_VERIFY_FAILED] certificate verify failed")

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", fail_verification)
    with pytest.raises(SeqauditError, match=r"CERTIFICATE_VERIFY_FAILED.*--mirror"):
        get_dataset("beauty", tmp_path, "https://127.0.0.1")


def test_redirect_to_http_is_rejected(tmp_path, monkeypatch):
    def redirect_to_http(transport, request):
        assert request.url.scheme == "https"
        return httpx.Response(302, headers={"Location": "http://127.0.0.1/ratings.csv"})

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", redirect_to_http)
    with pytest.raises(SeqauditError, match="not HTTPS"):
        get_dataset("beauty", tmp_path, "https://127.0.0.1")


def test_help_imports_no_heavy_library():
    code = "import sys, seqaudit.cli.datasets, seqaudit.data.spec; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"polars", "numpy", "httpx", "torch"} & set(modules.split())
