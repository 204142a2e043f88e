"""The state that a worker process retains between jobs, and the context that a job handler receives."""

import logging
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
from cachetools import LRUCache
from sqlalchemy import select

import seqaudit
from models_store.errors import DiskFullError, UnavailableError, translate_error
from models_store.jobs import Lease
from models_store.records import UNFINISHED_STATUSES, Dataset, Job, Model
from models_store.repository import TenantRepository
from models_store.store import MB, Store
from seqaudit.core.errors import InputError, SeqauditError
from seqaudit.core.progress import EtaEstimator, Progress
from workers.queues import Queues
from workers.settings import Settings
from workers.watchdog import LimitExceededError

if TYPE_CHECKING:
    from seqaudit.models.recommender import Recommender
if TYPE_CHECKING:
    from seqaudit.data.interactions import Interactions


MAX_CACHED_MODELS = 8
_MAX_CACHED_AUDITS = 2
_MAX_CACHED_ESTIMATORS = 256
_log = logging.getLogger(__name__)
Finalizer = Callable[[], None]  # stores the outcome of a task


class WorkerCache:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._device = settings.device
        self._models: LRUCache[str, tuple[Recommender, int]] = LRUCache(
            settings.warm_models_mb * MB, getsizeof=lambda entry: entry[1]
        )
        self.audits: LRUCache[str, Any] = LRUCache(_MAX_CACHED_AUDITS)  # by job id; workers.audits defines the values
        self.catalogs: LRUCache[str, Any] = LRUCache(1)  # by dataset id; workers.lookups defines the values
        self._estimators: LRUCache[tuple[str, str], EtaEstimator] = LRUCache(_MAX_CACHED_ESTIMATORS)

    def estimate_seconds_left(self, job_id: str, stage: str, done: int, total: int) -> float | None:
        """Return the ETA of `stage`. Its rate is tracked across tasks and interleaved stages, such as validation."""
        if not done:  # the next report may include setup time, or other workers' progress
            self._estimators.pop((job_id, stage), None)
            return None
        seconds_left = self._estimators.setdefault((job_id, stage), EtaEstimator())(stage, done, total)
        return seconds_left and round(seconds_left, 1)

    def load_model(self, model_id: str) -> "Recommender":
        with self._store.fetch_temporarily(self._store.get_file(model_id, Model.FILE)) as path:
            return seqaudit.load_model(path, device=self._device)

    def get_model(self, model_id: str) -> "Recommender":
        """Return the cached model, loading it on a miss. A model above the cache's capacity evicts all others."""
        if model_id not in self._models:
            capacity, size = int(self._models.maxsize), self._store.get_file(model_id, Model.FILE).size
            self._models[model_id] = self.load_model(model_id), min(capacity, max(size, capacity // MAX_CACHED_MODELS))
        return self._models[model_id][0]

    def evict_stale_entries(self) -> None:
        with self._store.read_session() as session:
            model_ids = set(session.scalars(select(Model.id).where(Model.id.in_(self._models))))
            dataset_ids = set(session.scalars(select(Dataset.id).where(Dataset.id.in_(self.catalogs))))
            job_ids = set(
                session.scalars(select(Job.id).where(Job.id.in_(self.audits), Job.status.in_(UNFINISHED_STATUSES)))
            )
        for model_id in set(self._models) - model_ids:
            del self._models[model_id]
        for dataset_id in set(self.catalogs) - dataset_ids:
            del self.catalogs[dataset_id]
        for job_id in set(self.audits) - job_ids:
            del self.audits[job_id]


class WorkerContext:
    def __init__(self, settings: Settings) -> None:
        assert settings.redis_url
        self.settings = settings
        self.store = Store(settings)
        self.queues = Queues(settings.redis_url, self.store)
        self.cache = WorkerCache(self.store, settings)
        self.name = secrets.token_hex(12)
        self.needs_restart = False  # if True, the process exits after the job and the supervisor replaces it
        self.drain_deadline: float | None = None
        self._process = psutil.Process()

    def check_memory(self) -> None:
        """Raise LimitExceededError if RSS exceeds max_job_memory_mb.

        An rlimit is unusable here, because CUDA reserves far more address space than it uses.
        """
        if self._process.memory_info().rss > self.settings.max_job_memory_mb * MB:
            self.needs_restart = True
            raise LimitExceededError(
                f"the run requires more memory than {self.settings.describe_limit('max_job_memory_mb', 'MB')}", grace=0
            )

    def sanitize_error(self, error: Exception) -> SeqauditError:
        """Return an error that is safe to show a client. An unexpected error is logged and its message replaced."""
        error = translate_error(error)
        if isinstance(error, LimitExceededError):
            return SeqauditError(str(error))
        if not isinstance(error, SeqauditError):
            import torch  # deferred, because the web process imports this module

            _log.error("The run failed unexpectedly", exc_info=error)
            self.needs_restart = True  # the CUDA context may be corrupt
            if isinstance(error, MemoryError | torch.OutOfMemoryError):
                return SeqauditError("the worker ran out of memory")
            return SeqauditError("the run failed unexpectedly; the worker's log has the cause")
        if isinstance(error, UnavailableError | DiskFullError):
            return error
        message = re.sub(re.escape(str(self.store.scratch.root)) + r"/\w+/?", "", str(error)).replace("\0", "")
        error_type = InputError if isinstance(error, InputError) else SeqauditError
        return error_type(message.encode(errors="backslashreplace").decode())


@cache
def get_worker_context() -> WorkerContext:
    return WorkerContext(Settings.load())


def load_parsed_log(store: Store, dataset_id: str) -> "Interactions | None":
    """Return None if the dataset's arrays are absent, or were written by another release."""
    from workers.parsed_logs import PARSED_NAME, read_parsed

    if (blob := store.get_files(dataset_id).get(Dataset.PARSED)) is None or blob.name != PARSED_NAME:
        return None
    with store.fetch_temporarily(blob) as path:
        return read_parsed(path)


def load_titles(store: Store, dataset_id: str) -> dict[str, str]:
    from seqaudit.data.titles import read_titles

    if (blob := store.get_files(dataset_id).get(Dataset.TITLES)) is None:
        return {}
    with store.fetch_temporarily(blob) as path:
        return read_titles(path)


@dataclass(frozen=True)
class JobContext:
    worker: WorkerContext
    lease: Lease
    progress: Progress
    output_directory: Path  # its files are stored as the job's output
    input_directory: Path  # for input files fetched from the store

    @property
    def spec(self) -> dict[str, Any]:
        return self.lease.job.spec

    @cached_property
    def _repository(self) -> TenantRepository:
        return TenantRepository(self.worker.store, self.lease.job.tenant, self.worker.settings)

    @cached_property
    def dataset(self) -> Dataset:
        return self._repository.get(Dataset, self.lease.job.inputs["dataset"])

    def load_models(self) -> dict[str, Any]:
        """Return the job's models, keyed by the engine's keyword argument names."""
        inputs = self.lease.job.inputs
        return {field: self._load_model(inputs[field]) for field in inputs if field != "dataset"}

    def _load_model(self, model_id: str) -> "Recommender":
        """Return the model with its label, if any, as `summary.name`, which reports show."""
        model = self.worker.cache.load_model(model_id)
        if label := self._repository.get(Model, model_id).label:
            model.summary = model.summary.model_copy(update={"name": label})
        return model

    def fetch_log(self) -> Path:
        return self.worker.store.fetch(self.worker.store.get_file(self.dataset.id, Dataset.FILE), self.input_directory)

    def load_data(self) -> "Interactions":
        """Return the log with its label, if any, as `summary.name`, which reports show."""
        log, label = self._load_or_parse_log(), self.dataset.label
        return replace(log, summary=log.summary.model_copy(update={"name": label})) if label else log

    def _load_or_parse_log(self) -> "Interactions":
        from workers.parsed_logs import PARSED_NAME, write_parsed

        store = self.worker.store
        if (log := load_parsed_log(store, self.dataset.id)) is not None:
            return log
        log = seqaudit.load_data(self.fetch_log(), **self.dataset.options)
        with store.scratch.create_directory() as directory:
            write_parsed(log, directory / PARSED_NAME)
            self.lease.add_to_dataset({Dataset.PARSED: directory / PARSED_NAME})
        return log

    def load_titles(self) -> dict[str, str]:
        return load_titles(self.worker.store, self.dataset.id)

    def create_success_finalizer(self) -> Finalizer:
        return partial(self.lease.mark_succeeded, {path.name: path for path in self.output_directory.glob("[!.]*")})
