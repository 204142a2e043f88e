"""`seqaudit datasets get NAME`."""

import argparse
from pathlib import Path

from seqaudit.data.dataset_sources import DATASET_SOURCES


def add_datasets(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    get_parser = actions.add_parser(
        "get", help="download a dataset from its publisher and write its 5-core as NAME.csv"
    )
    get_parser.add_argument("name", choices=list(DATASET_SOURCES), help="the dataset")
    get_parser.add_argument("--out", type=Path, default=Path("datasets"), metavar="DIR", help="default: datasets")
    get_parser.add_argument(
        "--mirror", metavar="URL", help="a base URL that serves the publisher's file under its original name"
    )
    get_parser.set_defaults(run=_run_get)


def _run_get(args: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    from seqaudit.data.datasets import get_dataset

    console = Console(stderr=True)
    console.print(f"Credit: {DATASET_SOURCES[args.name].credit}", highlight=False)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(f"Downloading and preparing {args.name}", total=None)
        paths = get_dataset(
            args.name,
            args.out,
            args.mirror,
            lambda downloaded_bytes, total: progress.update(task, completed=downloaded_bytes, total=total),
        )
    print(*paths, sep="\n")
    return 0
