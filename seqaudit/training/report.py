"""The report fields and the Markdown summary that training and hardening share."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from pydantic import Field

from seqaudit.core.records import ModelSummary, Record
from seqaudit.reports.pages import escape_markdown

StopReason = Literal["epochs", "patience", "time_limit"]
_STOP_REASON_LABELS: dict[StopReason, str] = {
    "epochs": "the epoch limit",
    "patience": "early stopping",
    "time_limit": "the time limit",
}


class Epoch(Record):
    number: int
    seconds: float  # elapsed since training started
    loss: float
    validation: dict[str, float]


class Training(Record):
    epochs: list[Epoch]
    best_epoch: int
    stopped_by: StopReason


class RunReport(Record):
    """The fields common to TrainReport and HardenReport."""

    schema_version: Literal[1] = Field(1, alias="schema")
    model: ModelSummary
    data: dict[str, Any]
    settings: dict[str, Any]
    training: Training
    test_users: int
    notes: list[str]
    version: str
    device: str


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def describe_run(report: RunReport) -> str:
    training = report.training
    return (
        f"Defense: {report.settings['defense']}. Epoch {training.best_epoch} of {len(training.epochs)} was kept. "
        f"Training took {training.epochs[-1].seconds:,.0f} s on {report.device}, "
        f"and was ended by {_STOP_REASON_LABELS[training.stopped_by]}."
    )


def format_page(title: str, report: RunReport, *paragraphs: str) -> str:
    notes = [f"**Note:** {escape_markdown(note)}" for note in report.notes]
    return "\n\n".join([f"## {title}", describe_run(report), *paragraphs, *notes]) + "\n"
