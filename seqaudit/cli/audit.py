"""`seqaudit audit`, run locally or on a server."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import seqaudit
from seqaudit.cli import inputs
from seqaudit.cli.inputs import add_spec_flags, get_spec_fields, parse_settings
from seqaudit.cli.main import EXIT_CODES
from seqaudit.core.errors import InputError
from seqaudit.core.progress import Progress
from seqaudit.data.spec import DataSpec
from seqaudit.operations.audit.spec import AuditSpec

if TYPE_CHECKING:
    from seqaudit.operations.audit.result import Report


def add_audit(parser: argparse.ArgumentParser) -> None:
    inputs.add_model(parser)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the output directory")
    parser.add_argument("--titles", metavar="FILE", type=Path, help="a table of item ids and titles, for the report")
    parser.add_argument("--server", metavar="URL", help="run on this server, with the key in SEQAUDIT_API_KEY")
    inputs.add_reference(parser)
    gate = parser.add_argument_group("gate options")
    gate.add_argument("--policy", metavar="FILE", type=Path, help="settings and limits, as `seqaudit init` writes")
    gate.add_argument("--baseline", metavar="REPORT", type=Path, help="the report.json of the model to compare with")
    gate.add_argument(
        "--require-gate", action="store_true", help="exit with code 2 if there is neither a limit nor a baseline"
    )
    add_spec_flags(parser, AuditSpec, "audit options")
    inputs.add_data(parser)
    parser.set_defaults(run=_run_audit)


def _run_audit(args: argparse.Namespace) -> int:
    from seqaudit.cli.terminal import print_report, show_progress
    from seqaudit.operations.audit.output import reserve_audit_directory, write_report
    from seqaudit.operations.audit.plan import AuditPlan

    with reserve_audit_directory(args.out, args.baseline):
        fields = get_spec_fields(args, AuditSpec)
        # Validate the plan first, because loading the model and the log is slow.
        plan = AuditPlan.from_fields(fields, args.policy, args.baseline)
        if args.require_gate and not plan.is_gated:
            raise InputError("the verdict would be not_gated: pass --baseline, or a policy with limits")
        options = fields | {"policy": args.policy, "baseline": plan.baseline}
        with show_progress() as progress:
            report = (_audit_locally if args.server is None else _audit_remotely)(args, options, progress)
        write_report(report, args.out)
    print_report(report)
    print(f"The full report is {args.out / 'report.html'}")
    if report.verdict == "not_gated" and args.policy is None:
        print(f"To gate later models on this one: seqaudit init {shlex.quote(str(args.out))}")
    elif report.verdict == "fail":
        if not report.settings.guard_depth:
            print("To limit demotion by appended items: apply the guard in serving, and audit with --guard-depth 1")
        print("To train the model against such edits: seqaudit harden MODEL DATA --out hardened.safetensors")
    return EXIT_CODES[report.verdict]


def _audit_locally(args: argparse.Namespace, options: dict[str, Any], progress: Progress) -> Report:
    model, reference, data = inputs.read_model(args), inputs.read_reference(args), inputs.read_data(args)
    return seqaudit.audit(model, data, similarity_from=reference, titles=args.titles, progress=progress, **options)


def _audit_remotely(args: argparse.Namespace, options: dict[str, Any], progress: Progress) -> Report:
    from seqaudit.client import Client
    from seqaudit.client.uploads import find_side_files

    if args.device != "auto":
        raise InputError("--device cannot be combined with --server: the server selects the device")
    with Client(args.server) as client:
        progress("uploading the log", 0, 1)
        dataset = client.upload_dataset(args.data, titles=args.titles, **get_spec_fields(args, DataSpec))

        def upload_model(checkpoint: Path) -> str:
            progress("uploading the model", 0, 1)
            if not inputs.uses_model_flags(args, checkpoint):
                return client.upload_model(checkpoint)
            settings, extra = parse_settings(args.set), find_side_files(checkpoint, args.data)
            return client.upload_model(checkpoint, items=args.items, settings=settings, extra=extra, dataset=dataset)

        model, reference = upload_model(args.model), args.similarity_from and upload_model(args.similarity_from)
        return client.audit(model, dataset, similarity_from=reference, progress=progress, **options)
