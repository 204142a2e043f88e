"""Request bodies, which extend the engine's specs with resource ids."""

from typing import Any

from pydantic import Field, create_model

from models_store.repository import INPUT_KINDS, TenantRepository
from seqaudit.core.validation import Spec
from seqaudit.operations.attack.spec import AttackSpec, RecommendSpec
from workers.kinds import JOB_KINDS

GATE_FLAGS = ("require_gate", "require_pass")


class Body(Spec):
    def resolve_inputs(self, repository: TenantRepository) -> dict[str, str]:
        """Return the body's resource ids by field. Raise NotFoundError for an id that the tenant does not own."""
        record_ids = self.model_dump(include=set(INPUT_KINDS), exclude_none=True)
        return {field: repository.resolve_id(INPUT_KINDS[field], record_id) for field, record_id in record_ids.items()}

    def get_engine_fields(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={*INPUT_KINDS, *GATE_FLAGS, "wait", "baseline"}, exclude_unset=True)


class _ModelBody(Body):
    model: str = Field(description="the id from POST /models")


class RecommendBody(RecommendSpec, _ModelBody):
    pass


class AttackBody(AttackSpec, _ModelBody):
    similarity_from: str | None = Field(None, description="the id of a model whose item similarities apply")
    wait: float = Field(30, ge=0, le=600, description="seconds to wait before returning 202 with a job")


def create_job_body_type(kind: str, *, in_form: bool) -> type[Body]:
    """Create the request model of a job kind. With `in_form`, ids are optional, because uploads can replace them."""
    id_fields: dict[str, Any] = {
        field: (str | None, None) if in_form else (str, Field(description=f"the id from POST /{field}s"))
        for field in JOB_KINDS[kind].inputs
    }
    bases: Any = JOB_KINDS[kind].spec, Body
    return create_model(f"{kind.title().replace('-', '')}Body", __base__=bases, **id_fields)
