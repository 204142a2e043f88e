"""The base class of specs: strict validation, the Id type, and error messages that name the field."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from seqaudit.core.errors import InputError

MAX_ID_LENGTH = 1000
_MAX_REPORTED_ERRORS = 5
_MAX_COERCION_DEPTH = 4  # deeper than any spec's fields; bounds the recursion on untrusted JSON
_UNION_MEMBER = re.compile(r"(constrained-)?(int|float|str)|literal\[.*")  # pydantic's labels, not keys of the input


def _convert_integer_id(value: object) -> object:
    # __index__ matches NumPy's integers too.
    return str(value) if hasattr(value, "__index__") and not isinstance(value, bool) else value


Id = Annotated[
    str,
    Field(min_length=1, max_length=MAX_ID_LENGTH),
    BeforeValidator(_convert_integer_id, json_schema_input_type=str | int),
]


def describe_errors(errors: Sequence[Mapping[str, Any]]) -> str:
    """Format pydantic's errors as one line. The input is omitted, because it may be very large or unprintable."""
    lines = []
    for error in errors[:_MAX_REPORTED_ERRORS]:
        location = [*error["loc"][:1], *(part for part in error["loc"][1:] if not _UNION_MEMBER.fullmatch(str(part)))]
        field = ".".join(ascii(part).strip("'")[:60] for part in location)
        message = error["msg"].removeprefix("Value error, ")[:300]
        lines.append(f"{field}: {message}" if field else message)
    if len(errors) > _MAX_REPORTED_ERRORS:
        lines.append(f"and {len(errors) - _MAX_REPORTED_ERRORS} more")
    return "; ".join(lines)


def coerce_to_builtin(value: Any, depth: int = _MAX_COERCION_DEPTH) -> Any:
    """Convert NumPy and torch values, tuples, ranges and other iterables to the types of strict validation."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if depth == 0 or isinstance(value, str | int | bytes | BaseModel):
        return value
    if isinstance(value, Mapping):
        return {key: coerce_to_builtin(element, depth - 1) for key, element in value.items()}
    if isinstance(value, Iterable):
        return [coerce_to_builtin(element, depth - 1) for element in value]
    return value


class Spec(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """Validate `fields` after `coerce_to_builtin`. Raise InputError if they are invalid."""
        try:
            return cls.model_validate(coerce_to_builtin(fields))
        except ValidationError as error:
            raise InputError(describe_errors(error.errors())) from None
