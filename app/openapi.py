"""Builds the parts of the OpenAPI document that FastAPI cannot derive. The console generates its forms from them."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from seqaudit.core.validation import Spec

FormFields = Mapping[str, Mapping[str, Any]]  # a JSON Schema for each field
MULTIPART = "multipart/form-data"


def build_openapi_body(json: type[Spec] | None = None, form: FormFields | None = None) -> dict[str, Any]:
    """Return a route's `openapi_extra`, which documents its JSON body, its form fields or both."""
    content = {}
    if json:
        content["application/json"] = {"schema": build_json_schema(json)}
    if form:
        content[MULTIPART] = {"schema": {"type": "object", "properties": form}}
    return {"requestBody": {"required": True, "content": content}}


def build_json_schema(model_type: type[BaseModel]) -> dict[str, Any]:
    schema = model_type.model_json_schema()
    definitions = schema.pop("$defs", {})
    return _inline_references(schema, definitions)


def _inline_references(schema: Any, definitions: dict[str, Any]) -> Any:
    """Replace each `$ref` with its definition, because `#/$defs` does not resolve inside the OpenAPI document."""
    if isinstance(schema, list):
        return [_inline_references(element, definitions) for element in schema]
    if not isinstance(schema, dict):
        return schema
    referenced_schema = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else {}
    return {
        key: _inline_references(value, definitions)
        for key, value in (referenced_schema | schema).items()
        if key != "$ref"
    }
