"""The report of train."""

from pydantic import Field

from seqaudit.core.specs import Protocol
from seqaudit.training.report import RunReport


class TrainReport(RunReport):
    ndcg: dict[Protocol, float] = Field(description="NDCG@10 of the users' last items")
