"""The result records of the attack operation."""

from typing import Literal

from pydantic import Field

from seqaudit.core.records import Change, Example, Finding, Goal, Record
from seqaudit.core.specs import Moment


class AttackResult(Example):
    schema_version: Literal[1] = Field(1, alias="schema")
    goal: Goal
    k: int
    guard_depth: int = 0
    moment: Moment = "immediate"
    ndcg: Change
    recall: Change
    findings: list[Finding] = Field([], description="warnings about the request, such as unknown ids in an item list")


class AttackResults(Record):
    """One result for each of `sequences`, in the same order."""

    results: list[AttackResult]
