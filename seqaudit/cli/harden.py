"""`seqaudit harden` and `seqaudit tables`."""

import argparse
from pathlib import Path

import seqaudit
from seqaudit.cli import inputs
from seqaudit.cli.inputs import add_spec_flags, get_spec_fields
from seqaudit.cli.operations import add_operation, run_training_command
from seqaudit.operations.harden.spec import TablesSpec
from seqaudit.operations.registry import OPERATIONS


def add_harden(parser: argparse.ArgumentParser) -> None:
    add_operation(parser, OPERATIONS["harden"])
    parser.set_defaults(run=_run_harden)


def _run_harden(args: argparse.Namespace) -> int:
    exit_code = run_training_command(OPERATIONS["harden"], args)
    print(f"To gate it, audit {args.out} with the original's report as --baseline, which keeps the threat the same.")
    return exit_code


def add_tables(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the output directory; a rerun resumes")
    inputs.add_device(parser)
    add_spec_flags(parser, TablesSpec, "tables options")
    inputs.add_data(parser)
    parser.set_defaults(run=_run_tables)


def _run_tables(args: argparse.Namespace) -> int:

    from seqaudit.cli.terminal import print_markdown, show_progress

    fields = dict(TablesSpec.parse(get_spec_fields(args, TablesSpec)))
    with show_progress() as progress:
        print_markdown(
            seqaudit.tables(inputs.read_data(args), out=args.out, device=args.device, progress=progress, **fields)
        )
    return 0
