"""The store deletes only its own files, and retries failed deletions."""

import asyncio
import hashlib
import sqlite3
import subprocess
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import create_engine

from app.factory import create_app
from models_store import migrations
from models_store.errors import UnavailableError
from models_store.jobs import Lease, issue_lease_tokens
from models_store.records import Dataset, Job
from models_store.settings import StoreSettings
from models_store.store import Store
from seqaudit import InputError
from seqaudit.cli.main import main
from tests.service.servers import configure_s3, make_s3_environment
from tests.service.support import wait_until
from tests.service.test_store import add_dataset, make_repository
from workers.broker import run_embedded_broker
from workers.settings import Settings


def write_file(path, content=b"a user's file"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_directory_with_foreign_blobs_is_rejected_unchanged(tmp_path):
    write_file(tmp_path / "blobs/photo.png")
    before = read_tree(tmp_path)
    with pytest.raises(InputError, match="blobs already contains files"):
        Store.open(StoreSettings(data_dir=tmp_path))
    assert read_tree(tmp_path) == before


def test_cleanup_skips_foreign_files(tmp_path):
    paths = [write_file(tmp_path / "scratch" / name / "results.csv") for name in ("trial", "tmpab12cd34")]
    store = Store.open(StoreSettings(data_dir=tmp_path))
    paths += [write_file(tmp_path / "blobs" / name) for name in ("photo.png", f"{0:064}/photo.png")]
    store.scratch.remove_abandoned()
    store.remove_orphaned_blobs()
    assert all(path.exists() for path in paths)


@pytest.mark.parametrize(
    "corrupt_database", [Path.unlink, lambda path: path.write_bytes(b"")], ids=["missing", "empty"]
)
def test_blobs_without_their_database_are_rejected(tmp_path, corrupt_database):
    settings = StoreSettings(data_dir=tmp_path)
    store = Store.open(settings)
    add_dataset(store, b"rows")
    store.database.engine.dispose()
    corrupt_database(tmp_path / "records.sqlite")
    before = read_tree(tmp_path)
    with pytest.raises(InputError, match=r"records\.sqlite has no records.*restore"):
        Store.open(settings)
    assert read_tree(tmp_path) == before


def test_foreign_database_is_rejected_unchanged(tmp_path):
    with closing(sqlite3.connect(tmp_path / "records.sqlite")) as database:
        database.execute("CREATE TABLE albums (title)")
    before = read_tree(tmp_path)
    with pytest.raises(InputError, match="another program"):
        Store.open(StoreSettings(data_dir=tmp_path))
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("storage", ["s3", "directory"])
def test_new_postgresql_database_with_existing_blobs_is_rejected(cluster, tmp_path, storage):
    urls = cluster.create_settings() | ({} if storage == "s3" else {"storage_url": None})
    settings = StoreSettings(data_dir=tmp_path, **urls)
    store = Store.open(settings)
    add_dataset(store, b"rows")
    with pytest.raises(InputError, match="already contains files"):
        Store.open(settings.model_copy(update={"database_url": cluster.postgres.create_database()}))
    reopened = Store.open(settings)
    assert len(list(reopened.blobs.list_hashes())) == 1
    store.database.engine.dispose()
    reopened.database.engine.dispose()


@pytest.mark.parametrize("arguments", [["create", "ci"], ["list"], ["revoke", "ci"]])
@pytest.mark.parametrize("directory", ["typo", "."])
def test_keys_never_creates_a_store(tmp_path, capsys, arguments, directory):
    assert main(["keys", *arguments, "--data-dir", str(tmp_path / directory)]) == 2
    assert "no store" in capsys.readouterr().err
    assert not read_tree(tmp_path)


def test_revision_0002_opens_with_its_verdicts_and_queued_jobs(tmp_path):
    engine, config = create_engine(f"sqlite:///{tmp_path}/records.sqlite"), Config()
    config.set_main_option("script_location", str(Path(migrations.__file__).parent))
    report = b'{"schema": 1, "verdict": "fail"}'
    sha256 = hashlib.sha256(report).hexdigest()
    write_file(tmp_path / "blobs" / sha256, report)
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "0002")
        for status in ("succeeded", "queued"):
            connection.exec_driver_sql(
                "INSERT INTO jobs (id, created_at, kind, inputs, spec, status, bad_input, interruptions) "
                """VALUES (?, '2027-01-01 10:00:00.000000', 'audit', '{}', '{"users": 9}', ?, 0, 0)""",
                (status, status),
            )
        connection.exec_driver_sql("INSERT INTO tasks VALUES (1, 'queued', NULL, 'waiting', NULL, NULL, 0, 0)")
        connection.exec_driver_sql(
            "INSERT INTO files VALUES ('succeeded', 'report.json', 'report.json', ?, 1, 'default', NULL)", (sha256,)
        )
    engine.dispose()

    store = Store.open(StoreSettings(data_dir=tmp_path))
    store.remove_orphaned_blobs()
    assert store.read(store.get_file("succeeded", Job.REPORT)) == report
    assert make_repository(store, "default").get(Job, "succeeded").verdict == "fail"
    job = Lease.acquire(store, *issue_lease_tokens(store, worker_count=1), "worker").job
    assert (job.id, job.spec, job.verdict) == ("queued", {"users": 9}, None)


class LegacyS3Handler(BaseHTTPRequestHandler):
    """An S3 server that, like older MinIO, rejects DeleteObjects without Content-MD5."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.respond(200, "<ListBucketResult></ListBucketResult>")

    def do_POST(self):
        self.respond_with_error(400, "MissingContentMD5")

    def do_PUT(self):
        self.update_keys(self.server.keys.add)

    def do_DELETE(self):
        self.update_keys(self.server.keys.discard)

    def update_keys(self, update):
        key = self.path.rpartition("/")[2]
        if key in self.server.errors:
            self.respond_with_error(*self.server.errors[key])
        else:
            update(key)
            self.respond(200, "")

    def respond_with_error(self, status, code):
        self.respond(status, f"<Error><Code>{code}</Code></Error>")

    def respond(self, status, body):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        """Silence the access log."""


@pytest.fixture
def legacy_s3(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), LegacyS3Handler) as server:
        server.keys, server.errors = set(), {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        configure_s3(monkeypatch, make_s3_environment(server.server_port))
        yield server
        server.shutdown()


@pytest.fixture
def s3_store(legacy_s3, tmp_path):
    return Store.open(StoreSettings(data_dir=tmp_path, storage_url="s3://bucket"))


def test_deletion_works_without_delete_objects(legacy_s3, s3_store):
    dataset = add_dataset(s3_store, b"rows")
    assert legacy_s3.keys
    make_repository(s3_store).delete(Dataset, dataset.id)
    assert not legacy_s3.keys


def test_failed_deletion_is_retried_after_restart_and_does_not_block_others(legacy_s3, s3_store, tmp_path):
    contents = [b"permanent failure", b"temporary failure", b"uploaded again"]
    permanent, temporary, reuploaded = hashes = [hashlib.sha256(content).hexdigest() for content in contents]
    datasets = [add_dataset(s3_store, content) for content in contents]
    legacy_s3.errors = dict.fromkeys(hashes, (403, "AccessDenied"))
    for dataset in datasets:
        make_repository(s3_store).delete(Dataset, dataset.id)
    del legacy_s3.errors[reuploaded]
    add_dataset(s3_store, contents[2])
    assert legacy_s3.keys == set(hashes)

    del legacy_s3.errors[temporary]
    settings = Settings(data_dir=tmp_path, storage_url="s3://bucket")

    async def run_until_deleted(app):
        async with app.router.lifespan_context(app):
            wait_until(lambda: temporary not in legacy_s3.keys)

    with run_embedded_broker() as redis_url:
        asyncio.run(run_until_deleted(create_app(settings, Store.open(settings), redis_url)))
    assert legacy_s3.keys == {permanent, reuploaded}


def test_request_timeout_is_retryable(legacy_s3, s3_store):
    legacy_s3.errors[hashlib.sha256(b"rows").hexdigest()] = 400, "RequestTimeout"
    with pytest.raises(UnavailableError, match="RequestTimeout"):
        add_dataset(s3_store, b"rows")


def test_blobs_that_are_newer_than_a_restored_database_are_retained(tmp_path, caplog):
    store = Store.open(StoreSettings(data_dir=tmp_path))
    newer_blob = write_file(tmp_path / "blobs" / hashlib.sha256(b"newer").hexdigest(), b"newer")
    store.remove_orphaned_blobs()
    store.retry_deletions()
    assert newer_blob.exists()
    assert [record.blobs for record in caplog.records] == [[newer_blob.name]]


def test_git_stages_only_the_users_own_files_in_a_data_directory(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    write_file(tmp_path / "data/notes.txt")
    store = Store.open(StoreSettings(data_dir=tmp_path / "data"))
    write_file(store.directory / "blobs" / hashlib.sha256(b"log").hexdigest(), b"log")
    write_file(store.scratch.root / "seqaudit_upload/log.csv")
    untracked = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=tmp_path, text=True)
    assert untracked.split() == ["data/.gitignore", "data/notes.txt"]
