"""Finds the request fields that an error message names. The engine names them as CLI flags, which are rewritten."""

import re

from pydantic import BaseModel, Field

from seqaudit.data.spec import DataSpec
from workers.kinds import JOB_KINDS

_FORM_FIELDS = {
    "checkpoint",
    "items",
    "extra",
    "settings",
    "data",
    "parts",
    "titles",
    "options",
    "label",
    "model",
    "dataset",
}
_ROOT_FIELDS = _FORM_FIELDS.union(*(kind.spec.model_fields for kind in JOB_KINDS.values()))
_FIELD_PATHS = {name: f"options.{name}" for name in DataSpec.model_fields} | {name: name for name in _ROOT_FIELDS}
_RENAMED_FLAGS = {"set": "settings", "data": "dataset"}
# The first alternative consumes quoted commands and values, so that they stay unchanged.
_FLAG = re.compile(r"""(?<!\w)([`'"]).*?\1|(?<![^\s(])--(?:set (?P<setting>[a-z_]+)(?==)|(?P<name>[a-z][a-z-]*))""")
_VALIDATION_PREFIX = re.compile(r"(?:^|(?<=; ))(?P<path>(?P<root>[a-z_]+)[\w.]*): ")


class FieldReference(BaseModel):
    field: str = Field(description="a key of the request; a dot separates nested keys, as in settings.max_len")
    flag: str | None = Field(description="the CLI flag that the backticked field replaced in the message")


def rewrite_flags(message: str) -> tuple[str, list[FieldReference]]:
    """Return `message` with each known flag replaced by its field in backticks, and all the fields that it names."""
    flags: dict[str, str | None] = {}
    for match in _VALIDATION_PREFIX.finditer(message):
        if root_path := _FIELD_PATHS.get(match["root"]):
            flags[root_path + match["path"].removeprefix(match["root"])] = None

    def replace_flag(match: re.Match[str]) -> str:
        if match[1] == "`" and match[0].strip("`") in _ROOT_FIELDS:
            flags.setdefault(match[0].strip("`"), None)
        name = _RENAMED_FLAGS.get(match["name"], match["name"] or "").replace("-", "_")
        path = f"settings.{match['setting']}" if match["setting"] else _FIELD_PATHS.get(name)
        if path is None:
            return match[0]
        flags[path] = match[0]
        return f"`{path}`"

    rewritten_message = _FLAG.sub(replace_flag, message)
    return rewritten_message, [FieldReference(field=path, flag=flag) for path, flag in flags.items()]
