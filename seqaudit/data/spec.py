"""Options for reading a log, and its summary. Imports no heavy library: the CLI's help and the web process use it."""

from typing import Literal, Self

from pydantic import Field, model_validator

from seqaudit.core.formatting import format_count, quote_value
from seqaudit.core.records import Record
from seqaudit.core.validation import Spec

DateOrder = Literal["dmy", "mdy", "ymd"]
TieOrder = Literal["oldest_first", "newest_first"]


class DataSpec(Spec):
    """Each field is a keyword of `load_data`, a CLI flag and a key of an upload's `options`."""

    layout: Literal["auto", "table", "pairs", "ratings", "sequences"] = Field(
        "auto",
        description="the row format: named columns; user, item; user, item, rating, time; "
        "or a user and all their items",
    )
    user_column: str | None = Field(None, description="the user column: a name or a 1-based number")
    item_column: str | None = Field(None, description="the item column: a name or a 1-based number")
    time_column: str | None = Field(
        None, description="the timestamp column: a name, a 1-based number, or DATE+CLOCK to join two columns"
    )
    file_order: bool = Field(False, description="the rows are oldest first: use no timestamp column")
    tie_order: TieOrder | None = Field(
        None,
        description="the order of a user's rows with equal or no timestamps; by default, the file's sort direction",
    )
    date_order: DateOrder | None = Field(None, description="how to read a date such as 03/04/2024")
    separator: str | None = Field(
        None, pattern=r"^(tab|::|[\t !#-/:-@\[-^`{-~])$", description="the field separator: a symbol, :: or tab"
    )
    encoding: str | None = Field(None, max_length=40, description="the text's encoding, such as cp1252")
    sheet: str | None = Field(None, max_length=255, description="the name of the sheet to read from an .xlsx workbook")
    skip_lines: int = Field(0, ge=0, le=500, description="lines to ignore at the top of the file")
    literal_quotes: bool = Field(False, description="double quotes are ordinary characters")
    verbatim_ids: bool = Field(False, description="read ids such as NULL, 12.0 or 1,234 literally")
    skip_incomplete: bool = Field(False, description="drop rows that lack a user, an item or a time")
    k_core: int = Field(1, ge=1, le=1_000_000, description="drop users and items until each has this many interactions")

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.file_order and self.time_column is not None:
            raise ValueError("pass time_column or file_order, not both")
        if self.file_order and self.tie_order == "newest_first":
            raise ValueError("file_order means that rows are oldest first, which contradicts tie_order newest_first")
        return self


class DataSummary(Record):
    name: str
    sha256: str
    layout: str
    users: int
    items: int
    interactions: int
    columns: dict[str, str] = Field(default_factory=dict)  # source column name by role
    notes: list[str] = Field(default_factory=list)  # assumptions made and rows dropped while reading

    def describe_reading(self) -> list[str]:
        """Return a line with the counts and the columns that were read, and a line for each note."""
        counts = {"user": self.users, "item": self.items, "interaction": self.interactions}
        count_text = ", ".join(format_count(count, noun) for noun, count in counts.items())
        column_text = "".join(f"; {role} from column {quote_value(name)}" for role, name in self.columns.items())
        return [f"Read {quote_value(self.name)}: {count_text}{column_text}.", *(f"Note: {note}" for note in self.notes)]
