"""The Markdown summary of a training run."""

from seqaudit.core.formatting import format_count, format_score
from seqaudit.data.spec import DataSummary
from seqaudit.operations.train.result import TrainReport
from seqaudit.reports.pages import escape_markdown
from seqaudit.training.report import format_page, format_table


def format_training_summary(report: TrainReport) -> str:
    header = "Protocol", f"NDCG@10 of {format_count(report.test_users, 'last item')}"
    accuracy = format_table(header, ((protocol, format_score(value)) for protocol, value in report.ndcg.items()))
    title = f"Trained {report.model.architecture} on {report.model.items:,} items"
    return format_page(title, report, accuracy, *map(escape_markdown, DataSummary(**report.data).describe_reading()))
