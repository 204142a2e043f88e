"""Find the small history edits that wreck or steer a sequential recommender."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seqaudit.core.errors import InputError, SeqauditError
from seqaudit.core.interleaving import interleave_rankings

if TYPE_CHECKING:
    from seqaudit.api import (
        attack,
        audit,
        compare,
        debug_data,
        extract,
        from_function,
        from_module,
        harden,
        load_data,
        load_model,
        recommend,
        save_model,
        tables,
        train,
        verify,
    )

__all__ = [
    "InputError",
    "SeqauditError",
    "attack",
    "audit",
    "compare",
    "debug_data",
    "extract",
    "from_function",
    "from_module",
    "harden",
    "interleave_rankings",
    "load_data",
    "load_model",
    "recommend",
    "save_model",
    "tables",
    "train",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Import `seqaudit.api` on first use, to keep the startup of the CLI fast."""
    if name not in __all__:
        raise AttributeError(f"module 'seqaudit' has no attribute {name!r}")
    return getattr(import_module("seqaudit.api"), name)


def __dir__() -> list[str]:
    return __all__
