"""Unit tests of the store: schema, API keys, leases, scheduling, quotas and retention."""

import hashlib
import json
from datetime import timedelta

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from models_store.database import Database
from models_store.errors import NotFoundError, QuotaExceededError, RateLimitError
from models_store.jobs import (
    Lease,
    LeaseLostError,
    issue_lease_tokens,
    list_active_tasks,
    recover_task,
    request_cancellation,
)
from models_store.keys import create_key, ensure_first_key, find_key, revoke_key
from models_store.records import ApiKey, Dataset, Job, Model, Table, get_utc_now
from models_store.repository import Quotas, Retention, TenantRepository, delete_expired
from models_store.settings import StoreSettings
from models_store.store import MB, Store, TemporaryReference
from seqaudit import InputError


@pytest.fixture
def settings(tmp_path):
    return StoreSettings(data_dir=tmp_path / "100% my data?")


@pytest.fixture
def store(settings):
    return Store.open(settings)


def make_repository(store, tenant="a", **quotas):
    return TenantRepository(store, tenant, Quotas(**quotas))


def add_job(store, tenant="a", inputs=None, **quotas):
    return make_repository(store, tenant, **quotas).add(
        Job(id=Job.generate_id(), kind="audit", inputs=inputs or {}, spec={}), {}
    )


def add_dataset(store, content, tenant="a", **quotas):
    with store.scratch.create_directory() as directory, store.open_temporary_reference() as reference:
        (directory / "log.csv").write_bytes(content)
        dataset = Dataset(id=Dataset.generate_id(), fingerprint="f", summary={}, options={})
        return make_repository(store, tenant, **quotas).add(
            dataset, reference.put({Dataset.FILE: directory / "log.csv"})
        )


def acquire_next_lease(store, worker_count=1):
    [lease_token] = issue_lease_tokens(store, worker_count)
    return Lease.acquire(store, lease_token, "a worker")


def complete_job(store, lease, verdict):
    with store.scratch.create_directory() as directory:
        (directory / Job.REPORT).write_text(json.dumps({"verdict": verdict}))
        lease.mark_succeeded({Job.REPORT: directory / Job.REPORT})


def test_migrations_match_the_orm_schema(store):
    with store.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Table.metadata) == []


def test_data_directory_from_a_newer_release_is_rejected(store, settings):
    with store.database.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(InputError, match="newer seqaudit"):
        Store.open(settings)


def test_configured_key_replaces_the_first_key_and_persists(store):
    generated_key = ensure_first_key(store, None)
    assert find_key(store, generated_key)
    assert ensure_first_key(store, "configured") is None
    assert ensure_first_key(store, None) is None
    assert find_key(store, "configured")
    assert not find_key(store, generated_key)


def test_revoked_key_stays_revoked_after_restart(store):
    ensure_first_key(store, "configured")
    revoke_key(store, "first")
    assert (
        ensure_first_key(store, "configured") is ensure_first_key(store, None) is find_key(store, "configured") is None
    )
    ensure_first_key(store, "another")
    assert find_key(store, "another")
    with pytest.raises(InputError, match="taken"):
        create_key(store, "first", "a", "write")


def test_cancelled_job_cannot_succeed_or_store_files(store):
    job, lease = add_job(store), acquire_next_lease(store)
    request_cancellation(store, job.id, save_best_model=False)
    with pytest.raises(LeaseLostError):
        complete_job(store, lease, "pass")
    assert make_repository(store).get(Job, job.id).status == "cancelled"
    assert not list(store.blobs.list_hashes())


def test_lost_lease_cannot_write(store):
    job, stale_lease = add_job(store), acquire_next_lease(store)
    recover_task(store, *list_active_tasks(store), max_attempts=5)
    current_lease = acquire_next_lease(store)
    for write in (
        lambda: complete_job(store, stale_lease, "fail"),
        lambda: stale_lease.mark_failed("stale"),
        lambda: stale_lease.send_heartbeat(1, None),
    ):
        with pytest.raises(LeaseLostError):
            write()
    complete_job(store, current_lease, "pass")
    assert store.read(store.get_file(job.id, Job.REPORT)) == b'{"verdict": "pass"}'
    assert len(list(store.blobs.list_hashes())) == 1


def test_task_with_a_new_heartbeat_is_not_recovered(store):
    add_job(store)
    lease, [stale_task] = acquire_next_lease(store), list_active_tasks(store)
    lease.send_heartbeat(1, None)
    recover_task(store, stale_task, max_attempts=1)
    assert lease.send_heartbeat(1, None).worker_seconds == 2


@pytest.mark.parametrize(("epochs", "status"), [("11", "failed"), ("123", "running")])
def test_only_a_changed_checkpoint_resets_the_interruption_count(store, epochs, status):
    job = add_job(store)
    for epoch in epochs:
        with store.scratch.create_directory() as directory:
            (directory / "resume").write_text(epoch)
            acquire_next_lease(store).save_checkpoint(
                {Job.RESUME: directory / "resume", Model.FILE: directory / "resume"}, {}
            )
        recover_task(store, *list_active_tasks(store), max_attempts=2)
    job = make_repository(store).get(Job, job.id)
    assert (job.status, bool(job.model)) == (status, status == "failed")


def test_uploaded_file_names_cannot_overwrite_a_stored_blob(store):
    other_dataset = add_dataset(store, b"other tenant", "b")
    with store.scratch.create_directory() as directory, store.open_temporary_reference() as reference:
        contents = {f".{hashlib.sha256(b'upload').hexdigest()}": b"other tenant", "next": b"upload"}
        for name, content in contents.items():
            (directory / name).write_bytes(content)
        blobs = reference.put({name: directory / name for name in contents})
        with pytest.raises(FileExistsError):
            store.blobs.copy_to(blobs["next"].sha256, directory / next(iter(contents)))
    assert store.read(store.get_file(other_dataset.id, Dataset.FILE)) == b"other tenant"


def test_tenants_get_equal_worker_time_regardless_of_job_count_and_duration(store):
    seconds = {"long_jobs": 10, "short_jobs": 1}
    for tenant, count in (("long_jobs", 30), ("short_jobs", 20)):
        for _ in range(count):
            add_job(store, tenant)
    scheduled_tenants = []
    while scheduled_tenants.count("short_jobs") < 20:
        lease = acquire_next_lease(store)
        scheduled_tenants.append(lease.job.tenant)
        lease.send_heartbeat(seconds[lease.job.tenant], None)
        lease.mark_succeeded({})
    assert scheduled_tenants.count("long_jobs") == 2


def test_new_tenant_starts_at_the_minimum_active_usage(store):
    add_job(store, "early")
    early_lease = acquire_next_lease(store)
    assert not early_lease.send_heartbeat(1000, None).should_preempt
    add_job(store, "late")
    assert early_lease.send_heartbeat(1, None).should_preempt
    early_lease.requeue_task()
    late_lease = acquire_next_lease(store)
    assert (late_lease.job.tenant, late_lease.send_heartbeat(2, None).should_preempt) == ("late", True)


def test_quotas_are_per_tenant(store):
    add_job(store, max_queued_jobs=1)
    with pytest.raises(RateLimitError, match="SEQAUDIT_MAX_QUEUED_JOBS"):
        add_job(store, max_queued_jobs=1)
    add_job(store, "b", max_queued_jobs=1)

    first = add_dataset(store, bytes(MB), max_storage_mb=1)
    with pytest.raises(QuotaExceededError, match="SEQAUDIT_MAX_STORAGE_MB"):
        add_dataset(store, b"more", max_storage_mb=1)
    add_dataset(store, bytes(MB), "b", max_storage_mb=1)
    make_repository(store).delete(Dataset, first.id)
    add_dataset(store, b"more", max_storage_mb=1)
    assert len(list(store.blobs.list_hashes())) == 2


def test_job_with_a_deleted_input_is_rejected(store):
    dataset = add_dataset(store, b"rows")
    make_repository(store).delete(Dataset, dataset.id)
    with pytest.raises(NotFoundError):
        add_job(store, inputs={"dataset": dataset.id})
    assert make_repository(store).list_page(Job, 1, 0) == ([], 0)


def test_retention_is_disabled_by_default_and_skips_inputs_of_unfinished_jobs(store):
    input_dataset, _ = add_dataset(store, b"needed"), add_dataset(store, b"idle")
    job = add_job(store, inputs={"dataset": input_dataset.id})
    one_day_retention, later = Retention(keep_jobs_days=1, keep_datasets_days=1), get_utc_now() + timedelta(days=2)

    def count_records_and_blobs():
        record_counts = [make_repository(store).list_page(record_type, 1, 0)[1] for record_type in (Dataset, Job)]
        return record_counts, len(list(store.blobs.list_hashes()))

    delete_expired(store, Retention(), later + timedelta(days=36_500))
    delete_expired(store, one_day_retention, get_utc_now())
    assert count_records_and_blobs() == ([2, 1], 2)
    delete_expired(store, one_day_retention, later)
    assert count_records_and_blobs() == ([1, 1], 1)
    request_cancellation(store, job.id, save_best_model=False)
    delete_expired(store, one_day_retention, later)
    assert count_records_and_blobs() == ([0, 0], 0)


def test_cleanup_removes_only_abandoned_directories_and_orphaned_blobs(store, monkeypatch):
    (store.scratch.root / f"seqaudit_{0:016}").mkdir()
    with store.scratch.create_directory() as directory:
        (directory / "file").write_text("referenced")
        [blob] = TemporaryReference(store, "upload/never-released").put({"file": directory / "file"}).values()
        store.scratch.remove_abandoned()
        assert list(store.scratch.root.iterdir()) == [directory]
    store.remove_orphaned_blobs()
    assert list(store.blobs.list_hashes()) == [blob.sha256]
    monkeypatch.setattr("models_store.store.get_utc_now", lambda: get_utc_now() + timedelta(days=1))
    store.remove_orphaned_blobs()
    assert not list(store.blobs.list_hashes())


def test_cached_lookups_see_commits_from_other_connections(store):
    key, other_database = create_key(store, "cached", "tenant", "write"), Database(None, store.directory)
    assert find_key(store, key) is find_key(store, key) is not None
    assert find_key(store, "unknown") is None
    with other_database.transaction() as session:
        session.get(ApiKey, "cached").revoked_at = get_utc_now()
    other_database.engine.dispose()
    assert find_key(store, key) is None
