"""Flattening of objects, and of lists of objects, into columns with dotted names such as `events.aid`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import polars as pl

# An object with more fields or at a greater depth is a single column: it is a free-form map, not part of the schema.
MAX_OBJECT_FIELDS = 100
MAX_OBJECT_DEPTH = 4


@dataclass(frozen=True, eq=False)
class Field:
    path: tuple[str, ...]
    list_path: tuple[str, ...] | None  # the list of objects that contains the field
    expression: pl.Expr  # selects the field; within a list of objects, as a list with one value per object

    @property
    def name(self) -> str:
        return ".".join(self.path)


def rename_to_indices[Frame: (pl.DataFrame, pl.LazyFrame)](frame: Frame) -> Frame:
    """Name each column by its index. Polars parses a name such as ^a$ as a regular expression, even in `pl.nth`."""
    return frame.rename({name: str(index) for index, name in enumerate(frame.collect_schema())})


def flatten_schema(schema: Mapping[str, pl.DataType]) -> list[Field]:
    """Return the leaf fields of `schema`. Their expressions apply to the result of `rename_to_indices`."""
    return [
        field
        for index, (name, dtype) in enumerate(schema.items())
        for field in _flatten_field((name,), dtype, pl.col(str(index)), is_in_list=False)
    ]


def _flatten_field(path: tuple[str, ...], dtype: object, expression: pl.Expr, is_in_list: bool) -> Iterator[Field]:
    if isinstance(dtype, pl.Struct) and 0 < len(dtype.fields) <= MAX_OBJECT_FIELDS and len(path) <= MAX_OBJECT_DEPTH:
        renamed = expression.struct.rename_fields([str(index) for index in range(len(dtype.fields))]).struct
        for index, child in enumerate(dtype.fields):
            yield from _flatten_field((*path, child.name), child.dtype, renamed.field(str(index)), is_in_list)
    elif isinstance(dtype, pl.List) and dtype.inner == pl.Struct and not is_in_list:
        for field in _flatten_field(path, dtype.inner, pl.element(), is_in_list=True):
            yield Field(field.path, path, expression.list.eval(field.expression))
    else:
        yield Field(path, None, expression)
