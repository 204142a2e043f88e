"""Arguments that commands share: a flag for each field of a spec, and the model and log arguments."""

from __future__ import annotations

import argparse
import contextlib
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import seqaudit
from seqaudit.checkpoints.side_files import read_ids
from seqaudit.core.errors import InputError
from seqaudit.core.files import MODEL_SIGNATURE, matches_signature
from seqaudit.core.formatting import quote_value
from seqaudit.core.specs import ITEM_LIST_FIELDS
from seqaudit.core.validation import Spec
from seqaudit.data.lazy_log import LazyLog
from seqaudit.data.spec import DataSpec

if TYPE_CHECKING:
    from seqaudit.data.interactions import Interactions
    from seqaudit.models.recommender import Recommender

_METAVARS = {str: "TEXT", int: "N", float: "X"}
_REPEATED_FIELD = "target"  # An id may contain a comma, so this flag is repeated instead of split.


def add_spec_flags(parser: argparse.ArgumentParser, spec: type[Spec], title: str, skip: Collection[str] = ()) -> None:
    group = parser.add_argument_group(title)
    for name, field in spec.model_fields.items():
        if name in skip:
            continue
        leaf_types = list(_flatten_annotation(field.annotation))
        options: dict[str, Any] = {
            "help": (field.description or "").replace("%", "%%"),
            "default": argparse.SUPPRESS,
        }
        if name in ITEM_LIST_FIELDS:
            options |= {"metavar": "FILE", "type": Path, "help": f"{options['help']}: a file with one id per line"}
        elif bool in leaf_types:
            options["action"] = argparse.BooleanOptionalAction if field.default is not False else "store_true"
        else:
            literals = [leaf for leaf in leaf_types if isinstance(leaf, str)]
            type_names = [metavar for value_type, metavar in _METAVARS.items() if value_type in leaf_types][:1]
            metavar = "|".join(type_names + literals) + (
                ",..." if list in leaf_types and name != _REPEATED_FIELD else ""
            )
            options |= {"action": "append" if list in leaf_types else "store", "metavar": metavar}
            if field.default not in (None, []) and not field.is_required():
                default_text = ",".join(map(str, field.default)) if list in leaf_types else field.default
                options["help"] += f" (default: {default_text})"
        group.add_argument(f"--{name.replace('_', '-')}", **options)


def get_spec_fields(args: argparse.Namespace, spec: type[Spec]) -> dict[str, Any]:
    """Return the flags present in `args`, converted to the field types of `spec`. The spec validates the values."""
    fields = {}
    for name, field in spec.model_fields.items():
        if name not in args:
            continue
        flag_value, leaf_types = getattr(args, name), list(_flatten_annotation(field.annotation))
        if name in ITEM_LIST_FIELDS:
            fields[name] = read_ids(flag_value)
        elif list in leaf_types:
            elements = (
                flag_value
                if name == _REPEATED_FIELD
                else [element.strip() for text in flag_value for element in text.split(",")]
            )
            fields[name] = [_convert_value(element, leaf_types) for element in elements]
        else:
            fields[name] = _convert_value(flag_value, leaf_types)
    return fields


def parse_settings(pairs: list[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for pair in pairs:
        key, separator, value = pair.partition("=")
        if not separator:
            raise InputError(f"--set expects KEY=VALUE, got {quote_value(pair)}")
        settings[key] = value
        with contextlib.suppress(ValueError):
            settings[key] = json.loads(value)
    return settings


def _convert_value(text: Any, leaf_types: list[Any]) -> Any:
    for value_type in (int, float):
        if value_type in leaf_types and str not in leaf_types:
            with contextlib.suppress(ValueError):
                return value_type(text)
    return text


def _flatten_annotation(annotation: Any) -> Iterator[Any]:
    """Yield the non-generic types and literal values in `annotation`, and `list` for each list type."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is None and annotation is not NoneType:
        yield annotation
    elif origin is Literal:
        yield from arguments
    else:
        if origin is list:
            yield list
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from _flatten_annotation(argument)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        type=Path,
        help="a library's checkpoint, a Hugging Face directory, an ONNX model or a seqaudit model",
    )
    parser.add_argument("--items", metavar="FILE", type=Path, help="its item ids in index order, one per line")
    parser.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help="a setting that MODEL omits")
    add_device(parser)


def add_reference(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--similarity-from", metavar="MODEL", type=Path, help="compute the legal substitutes with this model"
    )


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", metavar="DATA", type=Path, help="a log: CSV, JSON Lines, .xlsx, Parquet or a directory of Parquet parts"
    )
    add_spec_flags(parser, DataSpec, "log parsing options")


def add_optional_data(
    parser: argparse.ArgumentParser, help_text: str = "a log from which to infer missing settings"
) -> None:
    parser.add_argument("--data", metavar="DATA", type=Path, help=help_text)
    add_spec_flags(parser, DataSpec, "log parsing options")


def read_model(args: argparse.Namespace) -> Recommender:
    return _load_checkpoint(args, args.model)


def read_reference(args: argparse.Namespace) -> Recommender | None:
    return args.similarity_from and _load_checkpoint(args, args.similarity_from)


def uses_model_flags(args: argparse.Namespace, checkpoint: Path) -> bool:
    """Return whether --items and --set apply to `checkpoint`.

    They apply to MODEL, and to --similarity-from unless that is a seqaudit model, which stores its ids and settings.
    """
    return checkpoint == args.model or not matches_signature(checkpoint, MODEL_SIGNATURE)


def _load_checkpoint(args: argparse.Namespace, checkpoint: Path) -> Recommender:
    if not uses_model_flags(args, checkpoint):
        return seqaudit.load_model(checkpoint, device=args.device)
    log, settings = args.data and _get_lazy_log(args), parse_settings(args.set)
    return seqaudit.load_model(checkpoint, items=args.items, settings=settings, data=log, device=args.device)


def read_data(args: argparse.Namespace) -> Interactions:
    return _get_lazy_log(args).interactions


def _get_lazy_log(args: argparse.Namespace) -> LazyLog:
    """Return the log, cached in `args` so that the model loader and the command parse it only once."""
    if "lazy_log" not in args:
        args.lazy_log = LazyLog(args.data, DataSpec.parse(get_spec_fields(args, DataSpec)))
    return args.lazy_log
