"""A data directory at revision 0001 migrates without data loss."""

import hashlib
import json
import sqlite3
from contextlib import closing
from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import create_engine

from models_store import migrations
from models_store.jobs import Lease, issue_lease_tokens
from models_store.keys import find_key
from models_store.records import Dataset, Job, Model
from models_store.repository import Quotas, TenantRepository
from models_store.settings import StoreSettings
from models_store.store import Store

CREATED_AT = "2027-01-01 10:00:00.000000"


def write_revision_0001(directory):
    engine, config = create_engine(f"sqlite:///{directory}/records.sqlite"), Config()
    config.set_main_option("script_location", str(Path(migrations.__file__).parent))
    with engine.begin() as config.attributes["connection"]:
        command.upgrade(config, "0001")
    engine.dispose()
    (directory / "blobs").mkdir()
    rows = [
        ("api_keys", "first", hashlib.sha256(b"old key").hexdigest(), CREATED_AT),
        ("models", "model-1", CREATED_AT, "fingerprint", '{"name": "m"}'),
        ("datasets", "dataset-1", CREATED_AT, "fingerprint", '{"name": "d"}', '{"k_core": 5}'),
    ]
    inputs = json.dumps({"model": "model-1", "dataset": "dataset-1"})
    for status in ("succeeded", "running", "queued", "failed"):
        rows.append(
            ("jobs", status, CREATED_AT, "audit", inputs, '{"users": 9}', status, None, None, False, 0, None, None)
        )
    for owner, role in (("model-1", "weights"), ("dataset-1", "log"), ("succeeded", "report.json")):
        sha256 = hashlib.sha256(owner.encode()).hexdigest()
        (directory / "blobs" / sha256).write_text(owner)
        rows.append(("files", owner, role, role, sha256, len(owner)))
    with closing(sqlite3.connect(directory / "records.sqlite")) as database, database:
        for table, *values in rows:
            database.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values))})", values)


def test_migration_preserves_keys_records_files_and_unfinished_jobs(tmp_path):
    write_revision_0001(tmp_path)
    store = Store.open(StoreSettings(data_dir=tmp_path))
    store.remove_orphaned_blobs()
    key = find_key(store, "old key")
    repository = TenantRepository(store, key.tenant, Quotas())
    assert key.access == "write"
    assert [repository.list_page(record_type, 10, 0)[1] for record_type in (Model, Dataset, Job)] == [1, 1, 4]
    assert repository.find_by_fingerprint(Dataset, "fingerprint").options == {"k_core": 5}
    for owner in ("model-1", "dataset-1", "succeeded"):
        assert [store.read(blob) for blob in store.get_files(owner).values()] == [owner.encode()]
    jobs = [
        Lease.acquire(store, lease_token, "a worker").job for lease_token in issue_lease_tokens(store, worker_count=9)
    ]
    assert {job.id: job.spec for job in jobs} == {"running": {"users": 9}, "queued": {"users": 9}}


def test_migration_fills_in_the_settings_and_summaries_of_earlier_jobs(tmp_path):
    write_revision_0001(tmp_path)
    report_json = (Path(__file__).parents[1] / "reports/released_audit/report.json").read_bytes()
    (tmp_path / "blobs" / hashlib.sha256(b"succeeded").hexdigest()).write_bytes(report_json)
    repository = TenantRepository(Store.open(StoreSettings(data_dir=tmp_path)), "default", Quotas())
    job, report = repository.get(Job, "succeeded"), json.loads(report_json)
    assert (job.settings, job.verdict) == ({"users": 9}, report["verdict"])
    assert job.summary["metrics"]["attacked_ndcg"] == report["results"][0]["ndcg"]["attacked"]
    assert repository.get(Job, "failed").summary is None
    assert repository.get(Model, "model-1").label is None
