"""The job kinds, one per entry of the operation registry: each one's request fields, stored inputs and handler."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import Field, create_model

from models_store.records import Job
from seqaudit import api
from seqaudit.core.validation import Spec
from seqaudit.operations.audit.spec import AuditSpec, Policy
from seqaudit.operations.registry import OPERATIONS, Operation
from workers.checkpointing import MODEL_FILE
from workers.context import Finalizer, JobContext

_POLICY_DESCRIPTION = "settings and limits, with the keys of a policy file"


@dataclass(frozen=True)
class JobKind:
    spec: type[Spec]
    inputs: tuple[str, ...]  # the request fields that hold the ids of required resources
    # A handler that returns None has written all its output into `JobContext.output_directory`.
    handler: Callable[[JobContext], Finalizer | None]
    produces_model: bool = False
    caches_steps: bool = False  # whether it resumes from a StepCache


class AuditFields(AuditSpec):
    similarity_from: str | None = Field(None, description="the id of a model whose item similarities apply")
    policy: Policy | None = Field(None, description=_POLICY_DESCRIPTION)
    baseline: str | dict[str, Any] | None = Field(None, description="the id of an audit job, or its report.json")
    require_gate: bool = Field(False, description="reject the request if it has neither a limit nor a baseline")
    require_pass: bool = Field(False, description="wait for the job, and return 200 only if its verdict is pass")


def _run_audit(context: JobContext) -> Finalizer:
    """Audits have their own handler, because they are sharded across workers."""
    from workers.audits import run_audit_slice

    return run_audit_slice(context)


def _run_operation(operation: Operation, context: JobContext) -> None:
    function = getattr(api, operation.python_name)
    arguments = _load_inputs(operation, context) | context.spec | {"progress": context.progress}
    match operation.output:
        case "result":
            (context.output_directory / Job.REPORT).write_text(function(**arguments).model_dump_json(), "utf-8")
        case "report":
            function(**arguments, out=context.output_directory)
        case "model":
            function(**arguments, out=context.output_directory / MODEL_FILE)


def _load_inputs(operation: Operation, context: JobContext) -> dict[str, Any]:
    arguments: dict[str, Any] = (
        context.load_models() if "model" in operation.inputs else {"device": context.worker.settings.device}
    )
    if "data" in operation.inputs:
        arguments["data"] = context.load_data()
    if "data_path" in operation.inputs:
        arguments |= context.dataset.options | {"data": context.fetch_log()}
    if "titles" in operation.inputs:
        arguments["titles"] = context.load_titles()
    return arguments


def _add_policy_field(spec: type[Spec], policy_type: Any) -> type[Spec]:
    policy_field = policy_type | None, Field(None, description=_POLICY_DESCRIPTION)
    return create_model(spec.__name__, __base__=spec, policy=policy_field)


def _create_job_kind(operation: Operation) -> JobKind:
    inputs = ("model",) * ("model" in operation.inputs) + ("dataset",) * operation.requires_dataset
    if operation.name == "audit":
        return JobKind(AuditFields, inputs, _run_audit)
    spec = operation.load_class("spec")
    if operation.policy:
        spec = _add_policy_field(spec, operation.load_class("policy"))
    handler = partial(_run_operation, operation)
    return JobKind(spec, inputs, handler, operation.output == "model", operation.caches_steps)


JOB_KINDS = {name: _create_job_kind(operation) for name, operation in OPERATIONS.items()}
