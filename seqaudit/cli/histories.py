"""`seqaudit attack` and `seqaudit recommend`, which take histories rather than a log."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import seqaudit
from seqaudit.cli import inputs
from seqaudit.cli.inputs import add_spec_flags, get_spec_fields
from seqaudit.core.errors import InputError
from seqaudit.core.files import read_lines
from seqaudit.operations.attack.spec import AttackSpec, Query, RecommendSpec


def add_attack(parser: argparse.ArgumentParser) -> None:
    inputs.add_model(parser)
    _add_history_flags(parser)
    inputs.add_reference(parser)
    add_spec_flags(parser, AttackSpec, "attack options", skip={*Query.model_fields, "sequences"})
    inputs.add_optional_data(parser)
    parser.set_defaults(run=_run_attack)


def _run_attack(args: argparse.Namespace) -> int:
    from seqaudit.cli.terminal import print_attack, show_progress
    from seqaudit.operations.attack.result import AttackResult

    fields: dict[str, Any] = get_spec_fields(args, AttackSpec) | _combine_queries(_read_queries(args))
    AttackSpec.parse(fields)
    model, reference = inputs.read_model(args), inputs.read_reference(args)
    with show_progress() as progress:
        output = seqaudit.attack(model, similarity_from=reference, progress=progress, **fields)
    results = [output] if isinstance(output, AttackResult) else output.results
    for finding in results[0].findings:
        print(f"seqaudit: {finding.level}: {finding.message}", file=sys.stderr)
    for result in results:
        if args.json:
            print(result.model_dump_json())
        else:
            print_attack(result)
    return 0


def add_recommend(parser: argparse.ArgumentParser) -> None:
    inputs.add_model(parser)
    _add_history_flags(parser)
    add_spec_flags(parser, RecommendSpec, "recommend options", skip=Query.model_fields)
    inputs.add_optional_data(parser)
    parser.set_defaults(run=_run_recommend)


def _run_recommend(args: argparse.Namespace) -> int:
    from seqaudit.cli.terminal import print_recommendation
    from seqaudit.operations.attack.recommend import run_recommend

    queries = _read_queries(args)
    spec = RecommendSpec.parse(get_spec_fields(args, RecommendSpec) | {"sequence": queries[0].sequence})
    for recommendation in run_recommend(inputs.read_model(args), queries, spec):
        if args.json:
            print(recommendation.model_dump_json())
        else:
            print_recommendation(recommendation)
    return 0


def _add_history_flags(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--sequence", dest="history", metavar="ID,ID,...", help="a history, oldest first")
    source.add_argument(
        "--sequences",
        dest="histories",
        metavar="FILE",
        type=Path,
        help="JSON Lines: each line is an array of ids, or an object with sequence, timestamps and query_timestamp",
    )
    parser.add_argument(
        "--timestamps",
        dest="event_times",
        metavar="T,T,...",
        help="the time of each item of --sequence, in epoch seconds or ISO 8601",
    )
    parser.add_argument(
        "--query-timestamp", dest="query_time", metavar="T", help="the time of the recommendation, unless FILE has it"
    )
    parser.add_argument("--json", action="store_true", help="print one line of JSON per history")


def _read_queries(args: argparse.Namespace) -> list[Query]:
    fields: dict[str, Any] = {} if args.query_time is None else {"query_timestamp": _convert_number(args.query_time)}
    if args.histories is None:
        if args.event_times is not None:
            fields["timestamps"] = [_convert_number(text) for text in _split_list(args.event_times)]
        return [Query.parse(fields | {"sequence": _split_list(args.history)})]
    if args.event_times is not None:
        raise InputError(
            "--timestamps applies to --sequence. With --sequences, put timestamps in each line of the file"
        )
    queries = []
    for line_number, line in enumerate(read_lines(args.histories), 1):
        try:
            value = json.loads(line)
            queries.append(Query.parse(fields | (value if isinstance(value, dict) else {"sequence": value})))
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"history {line_number} of {args.histories.name} is not a JSON array of ids, "
                f"or a valid object with a sequence ({error})"
            ) from None
    if not queries:
        raise InputError(f"{args.histories.name} is empty")
    return queries


def _split_list(text: str) -> list[str]:
    return [element.strip() for element in text.split(",")] if text.strip() else []


def _convert_number(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _combine_queries(queries: list[Query]) -> dict[str, Any]:
    """Return the fields of AttackSpec for `queries`."""
    fields: dict[str, Any] = {"sequences": [query.sequence for query in queries]}
    for name in "timestamps", "query_timestamp":
        # A model that uses timestamps reports those that are missing, and any other model ignores them.
        if None not in (values := [getattr(query, name) for query in queries]):
            fields[name] = values
    return fields
