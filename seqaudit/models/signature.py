"""The token layout of a black-box model's input and output. The web process imports this: no torch imports."""

import operator
from typing import Annotated, Literal

from pydantic import Field

from seqaudit.core.errors import InputError
from seqaudit.core.validation import Spec
from seqaudit.models.architectures import MAX_WINDOW

PaddingSide = Literal["left", "right"]
Index = Annotated[int, Field(ge=0, lt=2**31)]
# The maximum number of non-item indices (padding, mask). A larger surplus means that item ids are missing.
MAX_SPECIAL_TOKENS = 4


class Signature(Spec):
    max_len: int = Field(ge=1, le=MAX_WINDOW, description="the number of positions in an input row")
    padding: PaddingSide = Field(description="the side on which a short history is padded")
    padding_index: Index = Field(description="the index of the padding token")
    first_item: Index = Field(description="the index of the first item; the others follow it")
    takes_lengths: bool = Field(False, description="a second input holds the number of items in each row")
    takes_timestamps: bool = Field(
        False,
        exclude_if=operator.not_,  # format 2 has no such field
        description="two more inputs hold the timestamps of the events, and that of each row's query",
    )

    @property
    def file_format(self) -> Literal[2, 3]:
        """The oldest native checkpoint format that can store this signature."""
        return 3 if self.takes_timestamps else 2


def get_item_range(table_name: str, size: int, item_count: int, first_item: int) -> slice:
    """Return the slice of items among `size` rows or columns of the table called `table_name`.

    A table of exactly `item_count` entries has no special tokens. In any other, the items start at `first_item`.
    """
    start = 0 if size == item_count else first_item
    if not start + item_count <= size <= item_count + MAX_SPECIAL_TOKENS:
        raise InputError(
            f"the model has {size:,} {table_name}, which does not fit {item_count:,} ids with {first_item=}. "
            "List every item's id, and none for padding or a mask"
        )
    return slice(start, start + item_count)
