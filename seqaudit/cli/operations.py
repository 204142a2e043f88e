"""The commands of operations: the default that a registry entry generates, and its variants with other flags."""

import argparse
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from seqaudit.cli import inputs
from seqaudit.cli.inputs import add_spec_flags, get_spec_fields
from seqaudit.cli.main import EXIT_CODES
from seqaudit.core.errors import InputError
from seqaudit.data.spec import DataSpec
from seqaudit.operations.extract.spec import ExtractSpec
from seqaudit.operations.registry import OPERATIONS, Operation


def add_operation(parser: argparse.ArgumentParser, operation: Operation) -> None:
    if "model" in operation.inputs:
        inputs.add_model(parser)
    if operation.output == "model":
        parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="the safetensors file to write")
    elif operation.output == "report":
        parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the output directory")
    if "model" not in operation.inputs:
        inputs.add_device(parser)
    if "titles" in operation.inputs:
        parser.add_argument("--titles", metavar="FILE", type=Path, help="a table of item ids and titles")
    if operation.policy:
        parser.add_argument("--policy", metavar="FILE", type=Path, help="a TOML file of settings and limits")
    add_spec_flags(parser, operation.load_class("spec"), f"{operation.name} options")
    if operation.requires_dataset:
        inputs.add_data(parser)
    else:
        inputs.add_optional_data(parser)
    run = {"result": _run_result_command, "report": _run_report_command, "model": run_training_command}
    parser.set_defaults(run=partial(run[operation.output], operation))


def call_operation(operation: Operation, args: argparse.Namespace) -> Any:
    """Load the inputs that `args` names, and return the result of the operation's function in `seqaudit.api`."""
    from seqaudit import api
    from seqaudit.cli.terminal import show_progress
    from seqaudit.reports.folder import reserve_directory

    arguments = get_spec_fields(args, operation.load_class("spec"))
    arguments |= {name: getattr(args, name) for name in ("out", "titles", "policy") if name in args}
    with show_progress() as progress:
        # Loading can fail before the function reserves `out`. An earlier run's pass must not remain there.
        reserves_output = operation.output == "report" and operation.inputs != ("data_path",)
        with reserve_directory(args.out, inputs=_get_input_paths(args)) if reserves_output else nullcontext():
            arguments |= _load_inputs(operation, args)
        return getattr(api, operation.python_name)(**arguments, progress=progress)


def _get_input_paths(args: argparse.Namespace) -> list[Path | None]:
    return [getattr(args, name, None) for name in ("model", "items", "data")]


def _load_inputs(operation: Operation, args: argparse.Namespace) -> dict[str, Any]:
    arguments: dict[str, Any] = (
        {"model": inputs.read_model(args)} if "model" in operation.inputs else {"device": args.device}
    )
    if "data" in operation.inputs:
        arguments["data"] = inputs.read_data(args)
    if "data_path" in operation.inputs:
        arguments |= get_spec_fields(args, DataSpec) | {"data": args.data}
    return arguments


def _run_result_command(operation: Operation, args: argparse.Namespace) -> int:
    print(call_operation(operation, args).model_dump_json())
    return 0


def _run_report_command(operation: Operation, args: argparse.Namespace) -> int:

    from seqaudit.cli.terminal import print_view

    report = call_operation(operation, args)
    print_view(operation.load_class("view")(report))
    print(f"The report is in {args.out}")
    return EXIT_CODES[report.verdict]


def run_training_command(operation: Operation, args: argparse.Namespace) -> int:
    """Run an operation whose output is a model, and print its summary and output files, or how to resume it."""
    from seqaudit.training.outputs import RESUME_SUFFIX, choose_outputs

    # Validate the flags and the output paths first, because loading the inputs is slow.
    spec_type = operation.load_class("spec")
    spec_type.parse(get_spec_fields(args, spec_type))
    working_outputs = choose_outputs(args.out, _get_input_paths(args))
    try:
        call_operation(operation, args)
    except KeyboardInterrupt:
        if working_outputs.get_sibling_path(RESUME_SUFFIX).exists():
            checkpoint_message = f"The best model so far is in {working_outputs.model}, and the same command resumes"
        else:
            checkpoint_message = "No epoch had ended"
        destination_message = f" {args.out} is unchanged." if working_outputs.destination else ""
        print(f"seqaudit: stopped. {checkpoint_message}.{destination_message}", file=sys.stderr)
        raise
    _print_training_outputs(args.out)
    return 0


def _print_training_outputs(model_path: Path) -> None:
    from seqaudit.cli.terminal import print_markdown
    from seqaudit.training.outputs import (
        HTML_SUFFIX,
        IDS_SUFFIX,
        REPORT_SUFFIX,
        SUMMARY_SUFFIX,
        WEIGHTS_SUFFIX,
        TrainingOutputs,
    )

    get_path = TrainingOutputs(model_path).get_sibling_path
    print_markdown(get_path(SUMMARY_SUFFIX).read_text("utf-8"))
    descriptions = {
        model_path: "the model, for seqaudit",
        get_path(WEIGHTS_SUFFIX): "its state dict, for your library's load_state_dict (see docs/checkpoints.md)",
        get_path(IDS_SUFFIX): "that state dict's item ids",
        get_path(SUMMARY_SUFFIX): "this summary",
        get_path(HTML_SUFFIX): "the before-and-after report",
        get_path(REPORT_SUFFIX): "the summary as JSON, with per-epoch metrics",
    }
    print(*(f"Wrote {path}: {description}" for path, description in descriptions.items() if path.exists()), sep="\n")


def add_debug_data(parser: argparse.ArgumentParser) -> None:
    add_operation(parser, OPERATIONS["debug-data"])
    parser.set_defaults(run=_run_debug_data)


def _run_debug_data(args: argparse.Namespace) -> int:
    from seqaudit.cli.terminal import print_checks_and_verdict
    from seqaudit.operations.debug_data.view import HEADLINES, format_summary

    report = call_operation(OPERATIONS["debug-data"], args)
    print(f"{HEADLINES[report.debugging.outcome]} ({report.debugging.mode} ALS).", *format_summary(report), sep="\n")
    print(*report.data.describe_reading(), sep="\n")
    print_checks_and_verdict(report.verdict, report.findings, report.checks)
    print(f"The report, the suspect rows and accounts, and the cleaned log are in {args.out}")
    return EXIT_CODES[report.verdict]


def add_extract(parser: argparse.ArgumentParser) -> None:
    inputs.add_model(parser)
    parser.add_argument(
        "--out", metavar="DIR", type=Path, required=True, help="directory for the report and the surrogate model"
    )
    parser.add_argument("--titles", metavar="FILE", type=Path, help="a table of item ids and titles, for generator llm")
    gate = parser.add_argument_group("gate options")
    gate.add_argument("--policy", metavar="FILE", type=Path, help="these settings, and max_extraction_agreement")
    gate.add_argument("--require-gate", action="store_true", help="exit with code 2 if no limit is set")
    add_spec_flags(parser, ExtractSpec, "attacker options")
    inputs.add_data(parser)
    parser.set_defaults(run=_run_extract)


def _run_extract(args: argparse.Namespace) -> int:
    from seqaudit.api import run_extraction_plan
    from seqaudit.cli.terminal import print_view, show_progress
    from seqaudit.operations.extract.plan import ExtractionPlan
    from seqaudit.operations.extract.view import ExtractionView
    from seqaudit.reports.folder import reserve_directory
    from seqaudit.reports.ownership import SURROGATE_FILE

    with reserve_directory(args.out, [SURROGATE_FILE], [args.model]):
        # Validate the plan first, because loading the model and the log is slow.
        plan = ExtractionPlan.from_fields(get_spec_fields(args, ExtractSpec), args.policy)
        plan.require_inputs(has_titles=args.titles is not None)
        if args.require_gate and not plan.limits:
            raise InputError("the verdict would be not_gated: pass a --policy that sets max_extraction_agreement")
        with show_progress() as progress:
            report = run_extraction_plan(
                plan, inputs.read_model(args), inputs.read_data(args), args.titles, args.out, progress
            )
    print_view(ExtractionView(report))
    print(f"The report and the surrogate model are in {args.out}")
    return EXIT_CODES[report.verdict]
