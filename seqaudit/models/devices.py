"""Device selection, and the floating-point precision of evaluation and training."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch

from seqaudit.core.errors import InputError
from seqaudit.core.formatting import quote_value

_log = logging.getLogger(__name__)
_BACKENDS: Any = torch.backends


def resolve_devices(name: str, max_count: int | None = None) -> list[torch.device]:
    """Return the usable devices that `name` (auto, cpu, cuda or cuda:N) selects, up to `max_count`.

    Without a usable GPU, `auto` selects the CPU and logs why any visible GPU was rejected.
    The other names raise InputError with that reason.
    """
    if name == "cpu":
        return [torch.device("cpu")]
    # device_count() also counts GPUs whose driver or architecture this build of torch does not support.
    visible = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in (choices := ["auto", "cpu", *(["cuda"] if visible else []), *visible]):
        raise InputError(f"device {quote_value(name)} is not available here; choose from {', '.join(choices)}")
    usable, errors = [], []
    for candidate in [name] if name in visible else visible:
        if error := probe_gpu(candidate):
            errors.append(f"{candidate} is unusable with torch {torch.__version__}: {error}")
        else:
            usable.append(torch.device(candidate))
        if len(usable) == max_count:
            break
    if not usable and name != "auto":
        raise InputError("; ".join(errors))
    for error in errors:
        _warn_once(f"Using {'another GPU' if usable else 'the CPU'}, because {error}")
    return usable or [torch.device("cpu")]


def probe_gpu(name: str) -> str | None:
    """Run one kernel on the CUDA device `name`. Return the first line of the error, or None if it ran."""
    disable_jit_kernels()
    try:
        with warnings.catch_warnings(action="ignore"):  # the error message repeats the warnings
            torch.ones(1, device=name).item()
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return None


@cache
def disable_jit_kernels() -> None:
    """Keep `bmm` on cuBLAS. Recent torch sends outer products to Triton, which needs a C compiler at run time."""
    if python_native := getattr(torch.backends, "python_native", None):
        python_native.disable_operations("bmm")


@cache
def _warn_once(message: str) -> None:
    _log.warning(message)


def choose_device(name: str) -> torch.device:
    """Return the first usable device that `name` selects."""
    return resolve_devices(name, max_count=1)[0]


@contextmanager
def full_precision() -> Iterator[None]:
    """Use IEEE float32 in every kernel and disable gradients, whatever the calling program has set."""
    cudnn, mkldnn = _BACKENDS.cudnn, _BACKENDS.mkldnn
    # The root comes first, so that only the operators that do not inherit from it need to be set.
    scopes = _BACKENDS, _BACKENDS.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
    with _override_precision([(scope, "ieee") for scope in scopes]), torch.no_grad():
        yield


@contextmanager
def training_precision() -> Iterator[None]:
    """Enable gradients, and let float32 matrix products use TF32 on a GPU and bfloat16 on a CPU."""
    overrides = [(_BACKENDS.cuda.matmul, "tf32"), (_BACKENDS.mkldnn.matmul, "bf16")]
    with _override_precision(overrides), torch.enable_grad():
        yield


@contextmanager
def disable_cudnn() -> Iterator[None]:
    """Unlike `cudnn.flags`, this does not read the legacy TF32 flag, which raises once `fp32_precision` is set."""
    was_enabled, _BACKENDS.cudnn.enabled = _BACKENDS.cudnn.enabled, False
    try:
        yield
    finally:
        _BACKENDS.cudnn.enabled = was_enabled


@contextmanager
def _override_precision(overrides: list[tuple[Any, str]]) -> Iterator[None]:
    with ExitStack() as stack:
        for scope, precision in overrides:
            if scope.fp32_precision != precision:
                stack.callback(_restore_precision, scope, scope.fp32_precision)
                scope.fp32_precision = precision
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        with torch.inference_mode(False):
            yield


def _restore_precision(scope: Any, precision: str) -> None:
    """An inherited value stays inherited, so that the caller's later changes to the root still reach `scope`."""
    scope.fp32_precision = "none"
    if scope.fp32_precision != precision:
        scope.fp32_precision = precision
