"""The service's queues, settings and limits. A setting is read from SEQAUDIT_<NAME>, unless a flag overrides it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import psutil
from pydantic import BaseModel, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict
from redis.connection import parse_url

from models_store.repository import Quotas, Retention
from models_store.settings import StoreSettings
from models_store.store import MB
from seqaudit.core.errors import InputError
from seqaudit.core.specs import MAX_BUDGET
from seqaudit.core.validation import describe_errors
from seqaudit.operations.attack.spec import MAX_HISTORY
from workers import QueueName

RELEASE = version("seqaudit")
_PROC_SELF = Path("/proc/self")
ENV_PREFIX = "SEQAUDIT_"
SHORT, UPLOADS, LONG = QueueName.SHORT, QueueName.UPLOADS, QueueName.LONG


class WorkerConfig(NamedTuple):
    """The queue, device and CPU thread count of one worker."""

    queue_name: QueueName
    device: str
    threads: int


def get_memory_limit() -> int:
    """Return the minimum of the physical memory and the cgroup memory limits, in bytes."""
    limits = [psutil.virtual_memory().total]
    for path in _list_limit_files():
        with suppress(FileNotFoundError, PermissionError):  # the memory controller is not enabled at every level
            if (text := path.read_text().strip()) != "max":
                limits.append(int(text))
    return min(limits)


def _list_limit_files() -> Iterator[Path]:
    """Yield the cgroup v1 and v2 limit files of this process and its visible ancestors, whose limits also apply."""
    if not (_PROC_SELF / "cgroup").exists():
        return
    cgroups = {}  # by controller, which is "" for v2
    for line in (_PROC_SELF / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        cgroups.update(dict.fromkeys(controllers.split(","), Path(path)))
    for line in (_PROC_SELF / "mountinfo").read_text(errors="replace").splitlines():
        fields = line.split(" ")
        root, mount_point, filesystem, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        if filesystem == "cgroup2":
            cgroup, file_name = cgroups.get(""), "memory.max"
        elif filesystem == "cgroup" and "memory" in options:
            cgroup, file_name = cgroups.get("memory"), "memory.limit_in_bytes"
        else:
            continue
        if cgroup and cgroup.is_relative_to(root):
            relative = cgroup.relative_to(root)
            yield from (mount_point / level / file_name for level in (relative, *relative.parents))


def _get_default_memory_limit_mb() -> int:
    return get_memory_limit() * 3 // 4 // MB


class Limits(BaseModel):
    max_upload_mb: int = Field(4096, ge=1)
    max_json_mb: int = Field(16, ge=1)
    max_upload_seconds: int = Field(900, ge=1, le=3600)
    max_upload_memory_mb: int = Field(default_factory=lambda: min(16384, _get_default_memory_limit_mb()), ge=1)
    max_tensors: int = Field(10_000, ge=1)
    max_weights: int = Field(2_000_000_000, ge=1)
    max_items: int = Field(20_000_000, ge=1)
    max_sequence_length: int = Field(MAX_HISTORY, ge=1)
    max_budget: int = Field(MAX_BUDGET, ge=1)
    max_audit_gflop: float = Field(1e9, gt=0)
    max_training_rows: int = Field(10**12, ge=1)
    max_call_seconds: int = Field(600, ge=1)
    max_job_seconds: int = Field(7 * 24 * 3600, ge=1)
    max_job_memory_mb: int = Field(default_factory=_get_default_memory_limit_mb, ge=1)
    max_requests_per_minute: int = Field(60_000, ge=1)
    max_open_requests: int = Field(256, ge=1)

    def describe_limit(self, setting: str, unit: str = "") -> str:
        return f"{getattr(self, setting):,}{unit and ' '}{unit}, the limit set by {ENV_PREFIX}{setting.upper()}"

    def require_within_limit(self, setting: str, value: int, label: str) -> None:
        if value > getattr(self, setting):
            raise InputError(f"{label} is {value:,}, which exceeds {self.describe_limit(setting)}")

    def validate_spec(self, fields: Mapping[str, Any]) -> None:
        """Raise InputError if `fields`, any operation's spec including defaults, exceeds a limit."""
        budgets = fields.get("budget") or 0
        self.require_within_limit("max_budget", max(budgets) if isinstance(budgets, list) else budgets, "budget")
        histories = [fields.get("sequence") or (), *(fields.get("sequences") or ())]
        self.require_within_limit("max_sequence_length", max(map(len, histories)), "the sequence length")
        self.require_within_limit("max_sequence_length", fields.get("max_len") or 0, "max_len")


class Settings(BaseSettings, StoreSettings, Quotas, Retention, Limits):
    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True, allow_inf_nan=False)

    redis_url: str | None = Field(None, repr=False)
    api_key: str | None = Field(None, repr=False, pattern=r"^[!-~]+$")
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    short_workers: int | None = Field(None, ge=1)
    long_workers: int | None = Field(None, ge=1)
    threads: int | None = Field(None, ge=1)
    niceness: int = Field(5, ge=0, le=19)
    warm_models_mb: int = Field(2048, ge=1)
    part_gflop: float = Field(100, gt=0)
    turn_seconds: float = Field(60, ge=0)
    drain_seconds: int = Field(20, ge=0)
    max_tries: int = Field(5, ge=1)

    @field_validator("redis_url")
    @classmethod
    def _validate_redis_url(cls, url: str | None) -> str | None:
        if url is not None:
            try:
                parse_url(url)
            except ValueError:  # its message may quote the password
                raise ValueError("must be a redis://, rediss:// or unix:// URL") from None
        return url

    @classmethod
    def load(cls, **flags: Any) -> Self:
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            raise InputError(describe_errors(error.errors())) from None
