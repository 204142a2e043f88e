"""Runs an audit as a series of tasks. Each computes one shard, or replays the audit up to the first missing shard."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from models_store.records import Job
from seqaudit.core.progress import Progress
from seqaudit.data.interactions import Interactions
from seqaudit.operations.audit.aggregation import select_titles
from seqaudit.operations.audit.output import write_report
from seqaudit.operations.audit.plan import AuditPlan
from seqaudit.operations.audit.run import run_audit
from seqaudit.operations.audit.sharding import Arrays, ShardsPendingError, ShardStore
from workers.context import Finalizer, JobContext
from workers.settings import RELEASE


@dataclass
class CachedAudit:
    """Cached between tasks, so that the next shard reloads neither the models nor the data."""

    models: dict[str, Any]
    data: Interactions
    plan: AuditPlan
    loaded_shards: dict[str, Arrays] = field(default_factory=dict)  # by SHA-256
    memo: dict[str, Any] = field(default_factory=dict)  # ShardStore's in-memory cache
    step: ShardsPendingError | None = None
    completed_users: int = 0  # of the current step, as last reported

    @classmethod
    def from_context(cls, context: JobContext) -> Self:
        store, fields = context.worker.store, dict(context.spec)
        policy, baseline = fields.pop("policy", None), store.get_files(context.lease.job.id).get(Job.BASELINE)
        with store.scratch.create_directory() as directory:
            plan = AuditPlan.from_fields(fields, policy, store.fetch(baseline, directory) if baseline else None)
        return cls(context.load_models(), context.load_data(), plan)


def run_audit_slice(context: JobContext) -> Finalizer:
    """Run one task of an audit, and return the finalizer that stores its shards or its report."""
    lease, audits = context.lease, context.worker.cache.audits
    audit: CachedAudit = audits.pop(lease.job.id, None) or CachedAudit.from_context(context)
    if audit.step is None or lease.shard not in audit.step.user_counts:
        shard_store, models = _create_shard_store(context, audit), audit.models
        try:
            report = run_audit(
                models["model"], audit.data, models.get("similarity_from"), audit.plan, context.progress, shard_store
            )
        except ShardsPendingError as pending:
            audit.step, audit.completed_users = pending.with_traceback(None), 0
        else:
            report.titles = select_titles(report, context.load_titles())
            write_report(report, context.output_directory)
            return context.create_success_finalizer()
    step = audit.step
    if lease.shard is not None and lease.shard in step.user_counts:
        arrays = step.compute_shard(lease.shard, _make_step_progress(context, audit, step))
        shard_files = _write_shards(context.output_directory, {lease.shard: arrays})
        finalizer = partial(lease.finish_shard, shard_files)
    else:
        shard_files = _write_shards(context.output_directory, shard_store.new_shards)
        finalizer = partial(lease.split_into_shards, step.stage, step.user_counts, shard_files)
    audits[lease.job.id] = audit
    return finalizer


def _make_step_progress(context: JobContext, audit: CachedAudit, step: ShardsPendingError) -> Progress:
    """Return a callback that converts one shard's progress to the whole step's.

    It assumes that shards have equal cost, and that all active shards progress at this one's rate.
    """
    task_counts, user_count = context.lease.task_counts, sum(step.user_counts.values())
    shard_count = len(step.user_counts)
    finished_count, active_count = shard_count - task_counts.total(), task_counts.total() - task_counts["waiting"]

    def report_progress(stage: str, done: int, total: int) -> None:
        fraction = done / total if stage == step.stage and total else 0  # other stages are setup
        estimate = int(user_count * (finished_count + active_count * fraction) / shard_count)
        audit.completed_users = max(audit.completed_users, estimate)
        context.progress(step.stage, audit.completed_users, user_count)

    return report_progress


def _get_role(name: str) -> str:
    """Return a shard's file role. It includes RELEASE, because another release may compute different shards."""
    return f"{RELEASE}-{name}.npz"


def _write_shards(directory: Path, shards: dict[str, Arrays]) -> dict[str, Path]:
    for name, arrays in shards.items():
        np.savez(directory / _get_role(name), allow_pickle=False, **arrays)
    return {_get_role(name): directory / _get_role(name) for name in shards}


def _create_shard_store(context: JobContext, audit: CachedAudit) -> ShardStore:
    store, settings = context.worker.store, context.worker.settings
    stored_files = store.get_files(context.lease.job.work_owner)

    def load_shard(name: str) -> Arrays | None:
        if (blob := stored_files.get(_get_role(name))) is None:
            return None
        if blob.sha256 not in audit.loaded_shards:
            context.progress("merging", len(audit.loaded_shards), len(stored_files))
            with store.fetch_temporarily(blob) as path, np.load(path, allow_pickle=False) as arrays:
                audit.loaded_shards[blob.sha256] = dict(arrays)
        return audit.loaded_shards[blob.sha256]

    return ShardStore(load_shard, settings.part_gflop, settings.max_audit_gflop, audit.memo)
