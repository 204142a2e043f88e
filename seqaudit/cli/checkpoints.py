"""`seqaudit inspect` and `seqaudit convert`."""

import argparse
import json
from pathlib import Path

import seqaudit
from seqaudit.cli import inputs
from seqaudit.core.formatting import escape_controls


def add_inspect(parser: argparse.ArgumentParser) -> None:
    inputs.add_model(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    inputs.add_optional_data(parser)
    parser.set_defaults(run=_run_inspect)


def _run_inspect(args: argparse.Namespace) -> int:
    from seqaudit.models.network_recommender import NetworkRecommender

    model = inputs.read_model(args)
    settings = model.network.settings.model_dump() if isinstance(model, NetworkRecommender) else {}
    properties = {**model.summary.model_dump(), "first_ids": list(model.items.ids[:5]), "settings": settings}
    if args.json:
        print(json.dumps(properties))
        return 0
    for name, value in (properties | settings).items():
        if name not in ("assumptions", "settings"):
            print(f"{name.replace('_', ' '):<21} {escape_controls(str(value))}")
    _print_assumptions(model.summary.assumptions)
    return 0


def add_convert(parser: argparse.ArgumentParser) -> None:
    inputs.add_model(parser)
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="the safetensors file to write")
    inputs.add_optional_data(parser)
    parser.set_defaults(run=_run_convert)


def _run_convert(args: argparse.Namespace) -> int:
    from seqaudit.core.files import reject_input_overwrite

    reject_input_overwrite([args.out], [args.model])
    model = inputs.read_model(args)
    seqaudit.save_model(model, args.out)
    _print_assumptions(model.summary.assumptions)
    print(f"Wrote a {model.summary.architecture} model of {len(model.items):,} items to {args.out}")
    return 0


def _print_assumptions(assumptions: list[str]) -> None:
    for assumption in assumptions:
        print(f"Assumed: {escape_controls(assumption)}.")
