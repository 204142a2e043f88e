"""The interface between a report type, which supplies the content, and the renderers, which format and escape it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

from seqaudit.core.records import Verdict

VERDICT_NAMES: dict[Verdict, str] = {
    "pass": "Passed",
    "fail": "Failed",
    "inconclusive": "Inconclusive",
    "not_gated": "Not gated",
}
INCONCLUSIVE_NOTICE = "The audit is inconclusive, so the results that follow are not evidence of robustness."


class ReportWithVerdict(Protocol):
    @property
    def verdict(self) -> Verdict: ...

    @property
    def version(self) -> str: ...

    def model_dump_json(self, *, indent: int) -> str: ...


@dataclass(frozen=True)
class Case:
    """A JUnit test case."""

    group: str
    name: str
    status: Verdict
    lines: list[str]  # the body; lines[0] is also the message of a failure or error


@dataclass(frozen=True)
class Rule:
    """SARIF metadata for one type of alert: short and full descriptions, help text, level and security severity."""

    short: str
    full: str
    help: str
    level: Literal["error", "warning", "note"] = "error"
    severity: str = "7.5"  # GitHub: 7 and above is high, which by default fails a pull request's check


@dataclass(frozen=True)
class Alert:
    """A SARIF result."""

    rule: str
    subject: str  # unique within `rule`; part of the fingerprint, so it must contain no measured value
    message: str
    line: int | None = None  # 1-based, in the policy file


class PageView[ReportT](ABC):
    """Base class that adapts a report to the HTML and Markdown renderers. The report need not have a verdict."""

    # The package whose templates/ directory holds report.html and report.md, which extend frame.html and frame.md.
    package: ClassVar[str]
    filters: ClassVar[tuple[Callable[..., Any], ...]] = ()  # Jinja filters, registered by __name__

    def __init__(self, report: ReportT) -> None:
        self.report = report

    @abstractmethod
    def names(self) -> dict[str, Any]:
        """Return the template variables, in addition to `report` and `verdict_names`."""


class View[ReportT: ReportWithVerdict](PageView[ReportT]):
    """Base class that adapts a report to the HTML, Markdown, JUnit and SARIF renderers.

    Every string that a subclass returns is plain text, which the renderers escape.

    Args:
        report: An object with `verdict`, `version` and `model_dump_json`, such as a pydantic model.
    """

    rules: ClassVar[Mapping[str, Rule]]  # by SARIF rule id
    technique: ClassVar[str]  # a MITRE ATLAS technique id

    @property
    def policy_file(self) -> str | None:
        """The path in each SARIF result's location. If None, "seqaudit.toml" is used."""
        return None

    @property
    @abstractmethod
    def seconds(self) -> float:
        """The run's duration, for the JUnit test suite's `time`."""

    @abstractmethod
    def cases(self) -> Iterable[Case]:
        """Return the JUnit test cases."""

    @abstractmethod
    def junit_properties(self) -> dict[str, str]:
        """Return the JUnit test suite's properties, in addition to `verdict` and `version`."""

    @abstractmethod
    def alerts(self) -> Iterable[Alert]:
        """Return the SARIF results. Each `Alert.rule` must be a key of `rules`."""

    @abstractmethod
    def sarif_properties(self) -> dict[str, Any]:
        """Return the SARIF run's properties, in addition to `verdict`."""
