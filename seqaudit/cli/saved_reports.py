"""`seqaudit compare`, `verify` and `schema`."""

import argparse
import json
from pathlib import Path

import seqaudit
from seqaudit.cli import inputs
from seqaudit.cli.main import EXIT_CODES

_MAX_PRINTED_FAULTS = 20


def add_compare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("baseline", metavar="BASELINE", type=Path, help="the baseline report.json, or its directory")
    parser.add_argument("candidate", metavar="CANDIDATE", type=Path, help="the candidate report.json, or its directory")
    parser.add_argument("--policy", metavar="FILE", type=Path, help="use this policy's limits instead of CANDIDATE's")
    parser.add_argument("--json", action="store_true", help="print the verdict, checks and findings as JSON")
    parser.set_defaults(run=_run_compare)


def _run_compare(args: argparse.Namespace) -> int:

    from seqaudit.cli.terminal import print_verdict

    report = seqaudit.compare(args.baseline, args.candidate, policy=args.policy)
    if args.json:
        print(report.model_dump_json(include={"verdict", "checks", "baseline", "findings"}))
    else:
        print_verdict(report)
    return EXIT_CODES[report.verdict]


def add_verify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", type=Path, help="an audit's output directory")
    inputs.add_model(parser)
    inputs.add_reference(parser)
    inputs.add_optional_data(parser, "the audit's log, to replay promotable_items and to infer missing settings")
    parser.set_defaults(run=_run_verify)


def _run_verify(args: argparse.Namespace) -> int:
    from seqaudit.cli.terminal import show_progress

    model, reference = inputs.read_model(args), inputs.read_reference(args)
    data = args.data and inputs.read_data(args)
    with show_progress() as progress:
        verification = seqaudit.verify(args.directory, model, data=data, similarity_from=reference, progress=progress)
    messages = {
        "pass": f"All {verification.examples:,} examples are legal, and replay as reported.",
        "fail": f"The report does not replay. Faults: {len(verification.faults):,}.",
        "inconclusive": "The report has no examples, so no attack on a user was verified.",
    }
    print(*verification.faults[:_MAX_PRINTED_FAULTS], messages[verification.verdict], sep="\n")
    if verification.replayed_promotable_items:
        print(f"Promotable items whose reach was replayed: {verification.replayed_promotable_items:,}.")
    elif verification.promotable_items:
        print("The reach of the promotable items was not replayed: pass --data with the audit's log.")
    return EXIT_CODES[verification.verdict]


def add_schema(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run_schema)


def _run_schema(_args: argparse.Namespace) -> int:
    from seqaudit.operations.audit.result import build_report_schema

    print(json.dumps(build_report_schema(), indent=2))
    return 0
