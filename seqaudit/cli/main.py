"""The command line's entry point. It imports only the requested command, runs it, and maps errors to exit codes."""

import argparse
import atexit
import gc
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple, NoReturn

from seqaudit.core.errors import InputError, SeqauditError
from seqaudit.operations.registry import OPERATIONS
from seqaudit.service_packages import expose_service_packages

EXIT_CODES = {"pass": 0, "not_gated": 0, "fail": 1, "inconclusive": 3}  # by verdict
EXIT_BAD_INPUT, EXIT_RUN_FAILED, EXIT_INTERRUPTED = 2, 4, 130


class _Command(NamedTuple):
    module: str | None  # in this package, defining `add_<command>(parser)`; None selects the default command
    usage: str  # the required arguments
    summary: str


def _describe_operation(name: str, module: str | None = None, usage: str | None = None) -> _Command:
    operation = OPERATIONS[name]
    arguments = (
        "model" in operation.inputs and "MODEL",
        operation.requires_dataset and "DATA",
        {"report": "--out DIR", "model": "--out FILE"}.get(operation.output),
    )
    return _Command(module, usage or " ".join(argument for argument in arguments if argument), operation.summary)


# In the order of --help. Operations that are not listed follow, each with the default command.
_COMMANDS = {
    "audit": _describe_operation("audit", "audit"),
    "init": _Command("init", "[REPORT]", "write a policy, and a CI job that enforces it"),
    "harden": _describe_operation("harden", "harden"),
    "compare": _Command("saved_reports", "BASELINE CANDIDATE", "evaluate an audit report against a baseline report"),
    "verify": _Command("saved_reports", "DIR MODEL", "replay a report's examples against the checkpoint"),
    "schema": _Command("saved_reports", "", "print the JSON Schema of report.json"),
    "attack": _describe_operation("attack", "histories", "MODEL --sequence ID,ID,..."),
    "recommend": _Command("histories", "MODEL --sequence ID,ID,...", "show the model's top items for histories"),
    "inspect": _Command("checkpoints", "MODEL", "show a checkpoint's detected and assumed settings"),
    "convert": _Command("checkpoints", "MODEL --out FILE", "write a checkpoint, its ids and settings as one file"),
    "train": _describe_operation("train"),
    "tables": _Command("harden", "DATA --out DIR", "compare architectures, attacks and defenses"),
    "extract": _describe_operation("extract", "operations"),
    "debug-data": _describe_operation("debug-data", "operations"),
    "datasets": _Command("datasets", "get NAME", "download and prepare public datasets"),
}
_EPILOG = """Start with `seqaudit demo`, or `seqaudit audit MODEL DATA --out report`.
Exit codes: 0 done, 1 a gate failed, 2 bad input, 3 inconclusive, 4 the run failed."""
_GC_THRESHOLD = 100_000


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="seqaudit",
        description="Find the small history edits that wreck or steer your sequential recommender.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    subparsers = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    commands = _COMMANDS | {name: _describe_operation(name) for name in OPERATIONS if name not in _COMMANDS}
    requested_name = next((argument for argument in argv if not argument.startswith("-")), None)
    for name, command in commands.items():
        subparser = subparsers.add_parser(name, help=command.summary, description=command.summary)
        if name == requested_name:
            _add_arguments(subparser, name, command)
    if requested_name not in commands:
        _add_entry_points(parser, subparsers)
    return parser.parse_args(argv)


def _add_arguments(parser: argparse.ArgumentParser, name: str, command: _Command) -> None:
    if command.module is None:
        import_module("seqaudit.cli.operations").add_operation(parser, OPERATIONS[name])
    else:
        getattr(import_module(f"seqaudit.cli.{command.module}"), f"add_{name.replace('-', '_')}")(parser)
    # The default usage lists up to 40 flags before each error message.
    parser.usage = f"%(prog)s {command.usage} [options]"


def _add_entry_points(parser: argparse.ArgumentParser, subparsers: Any) -> None:
    """Add --version and the service's commands, which come from the distribution's metadata."""
    from importlib.metadata import distribution

    package = distribution("seqaudit")
    parser.add_argument("--version", action="version", version=package.version)
    expose_service_packages()
    for entry_point in package.entry_points.select(group="seqaudit.commands"):
        entry_point.load()(subparsers)


class _TerminationSignal(KeyboardInterrupt):
    """Unwinds the stack as Ctrl-C does, so that a remote job is cancelled and temporary files are removed."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.exit_code = 128 + signal_number


def _raise_termination_signal(signal_number: int, _frame: object) -> NoReturn:
    raise _TerminationSignal(signal_number)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        # Running as a program, so process-wide settings may change. Fewer collections speed up importing torch.
        gc.set_threshold(_GC_THRESHOLD)
        atexit.register(gc.freeze)  # otherwise interpreter shutdown traverses the objects of torch several times
        for signal_number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(signal_number) is signal.SIG_DFL:  # nohup ignores SIGHUP
                signal.signal(signal_number, _raise_termination_signal)
    try:
        args = parse_arguments(sys.argv[1:] if argv is None else argv)
        return args.run(args)
    except InputError as error:
        return _report_error(error, EXIT_BAD_INPUT)
    except BrokenPipeError:
        # The pipe is closed, as with `| head`. Redirect stdout, or the flush at exit raises again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_RUN_FAILED
    except (SeqauditError, OSError) as error:
        return _report_error(error, EXIT_RUN_FAILED)
    except _TerminationSignal as termination:
        return termination.exit_code
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except Exception:
        # An uncaught exception exits with code 1, which means that a gate failed.
        traceback.print_exc()
        return EXIT_RUN_FAILED


def _report_error(error: Exception, exit_code: int) -> int:
    print(f"seqaudit: {error}", file=sys.stderr)
    return exit_code
