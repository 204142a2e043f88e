"""The service on Redis, PostgreSQL and S3, with workers that share no directory."""

import json
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import seqaudit
from app.local_service import run_local_service
from models_store.records import Table, Task
from models_store.settings import StoreSettings
from models_store.store import Store
from tests.service.servers import start_remote_worker
from tests.service.support import (
    HISTORY,
    SLOW_AUDIT,
    get_job,
    get_metric,
    get_problem_detail,
    get_report,
    strip_timing,
    upload_model_and_dataset,
    wait_until,
)
from workers.processes import ProcessGroup

SHARDED_AUDIT = {"method": "paper", "users": "all", "targets": 2, "min_similarity": 0.0}


@pytest.fixture(scope="module")
def deployment(cluster, tmp_path_factory):
    settings, directory = cluster.create_settings(), tmp_path_factory.mktemp("hosts")
    with ExitStack() as stack:
        group, log = stack.enter_context(ProcessGroup()), stack.enter_context((directory / "log").open("a"))
        api = stack.enter_context(run_local_service(directory / "api", "--no-workers", **settings))
        remote_workers = [
            start_remote_worker(group, directory / name, queues, log, part_gflop="0.7", log_level="info", **settings)
            for name, queues in {"one": ["long", "uploads"], "two": ["long", "short"]}.items()
        ]
        wait_until(lambda: get_metric(api, "seqaudit_workers") == 4)
        store = Store(StoreSettings(data_dir=directory / "api", **settings))
        stack.callback(store.database.engine.dispose)
        yield SimpleNamespace(
            api=api,
            store=store,
            remote_workers=remote_workers,
            directory=directory,
            list_objects=lambda: cluster.s3.list_keys(settings["storage_url"].rpartition("/")[2]),
            list_finished_shards=lambda job_id: [
                line
                for line in map(json.loads, (directory / "log").read_text().splitlines())
                if line["message"] == "Task finished" and line["job_id"] == job_id and "part" in line
            ],
        )


def test_migrations_match_the_schema_on_postgresql(deployment):
    with deployment.store.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Table.metadata) == []


def test_sharded_audit_survives_a_database_outage_and_deletion_removes_its_objects(
    deployment, cluster, checkpoint, log
):
    api = deployment.api
    ids = upload_model_and_dataset(api, checkpoint, log)
    assert api.post("/attack", json={"model": ids["model"], "sequence": HISTORY})["polluted"]
    job_id = api.post("/audit", json=ids | SHARDED_AUDIT)["id"]
    wait_until(lambda: deployment.list_finished_shards(job_id))
    cluster.postgres.stop()
    assert "database" in get_problem_detail(api.client.get("/readyz"), 503)
    assert "database" in get_problem_detail(api.client.get("/jobs"), 503)
    cluster.postgres.start()
    api.wait_until_ready()

    expected = seqaudit.audit(checkpoint, log, **SHARDED_AUDIT)
    assert strip_timing(get_report(api, job_id)) == strip_timing(expected.model_dump(mode="json"))
    examples = api.client.get(f"/jobs/{job_id}/examples").text.splitlines()
    assert examples == [example.model_dump_json() for example in expected.examples]
    finished_shards = deployment.list_finished_shards(job_id)
    assert len({line["pid"] for line in finished_shards}) == 2
    assert len({line["part"] for line in finished_shards}) == len(finished_shards) > 4
    assert not list(deployment.directory.glob("*/blobs*")) + list(deployment.directory.glob("*/records.sqlite"))

    assert deployment.list_objects()
    for path in (f"/jobs/{job_id}", f"/models/{ids['model']}", f"/datasets/{ids['dataset']}"):
        assert api.client.delete(path).status_code == 204
    deployment.store.remove_orphaned_blobs()
    assert not deployment.list_objects()
    assert cluster.s3.list_keys("unrelated")


def test_jobs_are_filtered_by_their_inputs_on_postgresql(deployment):
    assert deployment.api.client.get("/jobs?model=absent&dataset=absent").json() == {"items": [], "total": 0}


def test_nul_characters_return_404_on_postgresql(deployment):
    for path in ("/jobs/a%00b", "/models/fingerprints/%00", "/models/a%00/files/%00"):
        get_problem_detail(deployment.api.client.get(path), 404)
    get_problem_detail(deployment.api.client.post("/recommend", json={"model": "\0", "sequence": HISTORY}), 404)


def test_sigterm_requeues_the_tasks_of_a_remote_worker(deployment, checkpoint, log):
    def list_task_states():
        with deployment.store.read_session() as session:
            return [task.state for task in session.query(Task)]

    ids = upload_model_and_dataset(deployment.api, checkpoint, log)
    job_id = deployment.api.post("/audit", json=ids | SLOW_AUDIT)["id"]
    wait_until(lambda: list_task_states().count("running") == 2)
    for worker in deployment.remote_workers:
        worker.process.send_signal(signal.SIGTERM)
    assert [worker.process.wait() for worker in deployment.remote_workers] == [0, 0]
    assert "running" not in list_task_states()
    job = get_job(deployment.api, job_id)
    assert (job["status"], job["interruptions"]) == ("running", 0)
    wait_until(lambda: not deployment.api.client.get("/readyz").is_success)
    assert "no worker" in get_problem_detail(deployment.api.client.get("/readyz"), 503)
