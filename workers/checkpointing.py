"""Saves a job's resume files and best model to the store, and restores them on the next worker to run the job."""

import shutil
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import seqaudit
from models_store.jobs import Lease
from models_store.records import Job, Model
from models_store.store import Files, Store
from seqaudit.core.step_cache import STEP_SUFFIX
from workers.settings import RELEASE
from workers.uploads import get_model_paths, write_ids

FileVersions = dict[str, tuple[int, int]]  # inode and modification time, by role
_MIN_SAVE_INTERVAL = 2  # seconds
_SAVE_INTERVAL_FACTOR = 30  # interval / duration of the last save, so saving takes at most 1/30 of the run time
MODEL_FILE = "model.safetensors"
_FILE_NAMES = {Model.FILE: MODEL_FILE, Job.RESUME: "model.resume"}


class ResumeState(ABC):
    """Synchronizes `directory` with the store. The operation must replace its files atomically, never in place."""

    def __init__(self, store: Store, lease: Lease, directory: Path) -> None:
        self._store = store
        self._lease = lease
        self._directory = directory
        self._saved_versions: FileVersions = {}
        self._observed_versions: FileVersions = {}
        self._next_save_time = time.monotonic() + _MIN_SAVE_INTERVAL
        self._save_lock = threading.Lock()

    def restore(self) -> None:
        stored_files = self._store.get_files(self._lease.job.work_owner)
        for role in self._select_roles(stored_files):
            self._store.fetch(stored_files[role], self._directory)
        self._saved_versions = self._observed_versions = self._read_versions()

    def save_if_due(self) -> None:
        if (start_time := time.monotonic()) >= self._next_save_time:
            self.save()
            self._next_save_time = time.monotonic() + max(
                _MIN_SAVE_INTERVAL, _SAVE_INTERVAL_FACTOR * (time.monotonic() - start_time)
            )

    def save(self) -> None:
        with self._save_lock:
            if (versions := self._read_versions()) != self._saved_versions:
                self._upload(versions)
                self._saved_versions = versions

    @abstractmethod
    def can_pause(self) -> bool:
        """Return True if a step has finished since the last call, so that stopping now loses almost no work."""

    @abstractmethod
    def finish(self) -> None:
        """Called once the operation has succeeded."""

    @abstractmethod
    def _select_roles(self, stored_files: Files) -> Iterable[str]:
        """Return the roles of the stored files to restore."""

    @abstractmethod
    def _list_files(self) -> Iterable[tuple[str, Path]]:
        """Return (role, path) pairs. A path may not exist yet."""

    @abstractmethod
    def _upload(self, versions: FileVersions) -> None: ...

    def _read_versions(self) -> FileVersions:
        versions = {}
        for role, path in self._list_files():
            with suppress(FileNotFoundError):
                stat_result = path.stat()
                versions[role] = stat_result.st_ino, stat_result.st_mtime_ns
        return versions


class CachedSteps(ResumeState):
    """The files of a `StepCache`. Files saved by another release are ignored, because its steps may differ."""

    _directory_mtime = 0

    def can_pause(self) -> bool:
        # This runs at every progress report, so the directory is listed only after it changes.
        previous_mtime, self._directory_mtime = self._directory_mtime, self._directory.stat().st_mtime_ns
        if self._directory_mtime == previous_mtime:
            return False
        previous_versions, self._observed_versions = self._observed_versions, self._read_versions()
        return self._observed_versions != previous_versions

    def finish(self) -> None:
        """The steps are not part of the job's output."""

    def _select_roles(self, stored_files: Files) -> Iterable[str]:
        return [role for role in stored_files if role.startswith(f"{RELEASE}-")]

    def _list_files(self) -> Iterable[tuple[str, Path]]:
        return ((f"{RELEASE}-{path.name}", path) for path in self._directory.glob(f"*{STEP_SUFFIX}"))

    def _upload(self, versions: FileVersions) -> None:
        changed_roles = {role for role, version in versions.items() if version != self._saved_versions.get(role)}
        with self._store.scratch.create_directory() as staging_directory:
            # Upload copies, because the operation may replace a file between hashing and upload.
            paths = {
                role: Path(shutil.copy(path, staging_directory))
                for role, path in self._list_files()
                if role in changed_roles
            }
            self._lease.save_checkpoint(paths)


class ModelCheckpointer(ResumeState):
    """The best model and the resume file of a job that produces a model."""

    def can_pause(self) -> bool:
        previous_versions, self._observed_versions = self._observed_versions, self._read_versions()
        return len(self._observed_versions) == len(_FILE_NAMES) and self._observed_versions[
            Job.RESUME
        ] != previous_versions.get(Job.RESUME)

    def finish(self) -> None:
        """Store the model, rename model.report.* to report.* as in other jobs, and delete the other files."""
        self.save()
        for path in list(self._directory.iterdir()):
            if path.name.startswith("model.report."):
                path.rename(path.with_name(path.name.removeprefix("model.")))
            else:
                path.unlink()

    def _select_roles(self, stored_files: Files) -> Iterable[str]:
        # Training treats a model with no resume file as finished, and would write under another name.
        return _FILE_NAMES if stored_files.keys() >= _FILE_NAMES.keys() else ()

    def _list_files(self) -> Iterable[tuple[str, Path]]:
        return ((role, self._directory / name) for role, name in _FILE_NAMES.items())

    def _upload(self, versions: FileVersions) -> None:
        from seqaudit.checkpoints.export import write_library_weights

        if Model.FILE not in versions:
            return
        with self._store.scratch.create_directory() as staging_directory:
            files = get_model_paths(staging_directory) | {
                role: staging_directory / _FILE_NAMES[role] for role in versions
            }
            for role in versions:
                shutil.copyfile(self._directory / _FILE_NAMES[role], files[role])
            model: Any = seqaudit.load_model(files[Model.FILE], device="cpu")
            write_ids(model, files[Model.IDS])
            with suppress(seqaudit.InputError):  # the source library's layout cannot represent this model
                files |= {
                    path.name: path for path in write_library_weights(model, staging_directory / "model.weights.pt")
                }
            self._lease.save_checkpoint(files, model.summary.model_dump(mode="json"))
