"""The table of operations, from which the CLI commands, REST routes and job kinds are generated.

`seqaudit --help` imports this module, so entries name their classes as strings, which are imported on demand.
"""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

# The operation's function in `seqaudit.api` receives each input as a keyword argument:
#   model      `model`, a Recommender. An operation without this input receives `device` instead.
#   data       `data`, the parsed log as Interactions.
#   data_path  `data`, the path of the log, with the fields of DataSpec as further keywords.
#   titles     `titles`, the item titles.
type InputName = Literal["model", "data", "data_path", "titles"]

#   result  The function returns a record, which is serialized as JSON. It has no `out` argument.
#   report  The function writes a report into the directory `out` and returns it. The report has a `verdict`.
#   model   The function trains a model and writes it to the file `out`.
type OutputType = Literal["result", "report", "model"]


@dataclass(frozen=True)
class Operation:
    """`spec`, `view` and `policy` have the form "MODULE:CLASS", with MODULE relative to the operation's package."""

    name: str  # of the command, the route and the job kind
    summary: str  # lower case, without a final period
    inputs: tuple[InputName, ...]
    output: OutputType
    spec: str
    view: str | None = None  # the `View` subclass; required if `output` is "report"
    policy: str | None = None  # the `BasePolicy` subclass, if the function accepts `policy`
    caches_steps: bool = False  # whether an interrupted job resumes from a StepCache

    @property
    def python_name(self) -> str:
        """The name of its package in `seqaudit.operations` and of its function in `seqaudit.api`."""
        return self.name.replace("-", "_")

    @property
    def requires_dataset(self) -> bool:
        return "data" in self.inputs or "data_path" in self.inputs

    def load_class(self, role: Literal["spec", "view", "policy"]) -> Any:
        module_name, _, class_name = getattr(self, role).partition(":")
        return getattr(import_module(f"seqaudit.operations.{self.python_name}.{module_name}"), class_name)


OPERATIONS = {
    operation.name: operation
    for operation in (
        Operation(
            name="attack",
            summary="find the most damaging edits to the given histories",
            inputs=("model",),
            output="result",
            spec="spec:AttackSpec",
            caches_steps=True,
        ),
        Operation(
            name="audit",
            summary="attack a sample of users and report the change in ranking metrics",
            inputs=("model", "data", "titles"),
            output="report",
            spec="spec:AuditSpec",
            view="view:AuditView",
            policy="spec:Policy",
        ),
        Operation(
            name="train",
            summary="train a model on a log",
            inputs=("data",),
            output="model",
            spec="spec:TrainSpec",
        ),
        Operation(
            name="harden",
            summary="fine-tune a model for robustness to edits",
            inputs=("model", "data"),
            output="model",
            spec="spec:HardenSpec",
        ),
        Operation(
            name="extract",
            summary="train a surrogate of a model from its top-k lists alone",
            inputs=("model", "data", "titles"),
            output="report",
            spec="spec:ExtractSpec",
            view="view:ExtractionView",
            policy="plan:ExtractionPolicy",
            caches_steps=True,
        ),
        Operation(
            name="debug-data",
            summary="find the rows and accounts in a log that harm a model",
            inputs=("data_path",),
            output="report",
            spec="spec:DebugSpec",
            view="view:DebugView",
            caches_steps=True,
        ),
    )
}
