"""Builds the output tables: suspect rows, suspect accounts and the cleaned log."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from torch import Tensor

from seqaudit.data.interactions import LogRows
from seqaudit.operations.debug_data.descent import ValueChanges
from seqaudit.operations.debug_data.result import DebugResult
from seqaudit.operations.debug_data.split import Split

# Spreadsheets preserve short integers and text that starts with a letter, except text that parses as a date or a
# boolean.
_PRESERVED_PATTERN = r"^(0|[1-9][0-9]{0,10})$|^\p{Alphabetic}"
_COERCED_PATTERN = r"(?i)^(true|false)$|^(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\p{Alphabetic}*\W*\d"


@dataclass(frozen=True)
class OutputTables:
    rows: LogRows
    split: Split
    changes: ValueChanges
    debugging: DebugResult

    def build_suspect_rows(self) -> pl.DataFrame:
        """Return the rows of the largest trial, by descending absolute change. A repeated pair uses its last row."""
        row_indices = self.split.last_row_indices[self._suspect_pairs]
        value, change = (
            _to_numpy(tensor[self._suspect_indices]) for tensor in (self.split.training.values, self.changes.change)
        )
        table = pl.DataFrame(
            {
                "line": self.rows.row_numbers[row_indices],
                **self._gather_ids(row_indices),
                self._value_name: value,
                "suggested": value + change,
                "change": change,
                "edited": np.arange(len(row_indices)) < self._edited_count,
            }
        )
        return table.with_row_index("rank", 1)

    def build_suspect_accounts(self) -> pl.DataFrame:
        """Return every account that has a training row, sorted by `accounts_ranked_by`, descending."""
        user_indices = _to_numpy(self.split.training.pairs.users)
        row_counts = np.bincount(user_indices)
        table = pl.DataFrame(
            {
                "user_id": pl.Series(self.rows.log.users).gather(self.split.user_codes),
                "change_score": _compute_z_scores(_to_numpy(self.changes.change.abs()), user_indices),
                "residual_score": _compute_z_scores(_to_numpy(self.changes.residual), user_indices),
                "training_rows": row_counts,
                "suspect_rows": np.bincount(user_indices[_to_numpy(self._suspect_indices)], minlength=len(row_counts)),
            }
        )
        return table.sort(self.debugging.accounts_ranked_by, descending=True, maintain_order=True).with_row_index(
            "rank", 1
        )

    def build_cleaned_log(self, alpha: float, relevant_rating: float) -> pl.DataFrame:
        """Return all rows by user, oldest first, with the recommended edit applied to every row of an edited pair."""
        rows, row_pair_indices, trial = self.rows, self.split.row_pair_indices, self.debugging.recommended
        columns = {"timestamp": rows.seconds, "rating": rows.ratings}
        table = pl.DataFrame(
            self._gather_ids(np.arange(len(row_pair_indices)))
            | {name: column for name, column in columns.items() if column is not None}
        )
        if self.debugging.mode == "implicit":
            is_relevant = pl.lit(True) if rows.ratings is None else pl.col("rating") >= relevant_rating
            table = table.with_columns(confidence=1 + alpha * is_relevant.cast(pl.Float64))
        suggested = np.full(len(self.split.last_row_indices), np.nan)
        changed_values = _to_numpy((self.split.training.values + self.changes.change)[self._suspect_indices])
        suggested[self._suspect_pairs[: self._edited_count]] = changed_values[: self._edited_count]
        values = pl.Series(self._value_name, suggested[row_pair_indices], nan_to_null=True)
        if trial and trial.edit == "delete":
            return table.filter(values.is_null())
        return table.with_columns(values.fill_null(table[self._value_name]))

    @cached_property
    def _suspect_indices(self) -> Tensor:
        return self.changes.find_most_changed(max(trial.rows for trial in self.debugging.trials))

    @property
    def _suspect_pairs(self) -> np.ndarray:
        return _to_numpy(self.split.training.pair_indices[self._suspect_indices])

    @property
    def _edited_count(self) -> int:
        return self.debugging.recommended.rows if self.debugging.recommended else 0

    @property
    def _value_name(self) -> str:
        return "rating" if self.debugging.mode == "explicit" else "confidence"

    def _gather_ids(self, row_indices: np.ndarray) -> dict[str, pl.Series]:
        log = self.rows.log
        return {
            "user_id": pl.Series(log.users).gather(log.offsets.searchsorted(row_indices, "right") - 1),
            "item_id": pl.Series(log.items).gather(log.codes[row_indices]),
        }


def _compute_z_scores(values: np.ndarray, user_indices: np.ndarray) -> np.ndarray:
    """Return each user's mean minus the global mean, in standard errors, which discounts users with few rows."""
    return np.bincount(user_indices, values - values.mean()) / (
        np.sqrt(np.bincount(user_indices)) * (values.std() or 1)
    )


def _to_numpy(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()


def write_spreadsheet(table: pl.DataFrame, path: Path) -> None:
    """Write `table` as CSV, prefixing an apostrophe to each id that a spreadsheet would evaluate or reformat.

    Removing one leading apostrophe from every id that has one restores the ids.
    """
    ids = pl.col(pl.String)
    is_preserved = ids.str.contains(_PRESERVED_PATTERN) & ~ids.str.contains(_COERCED_PATTERN)
    escaped = table.with_columns(pl.when(is_preserved).then(ids).otherwise("'" + ids).name.keep())
    escaped.write_csv(path, include_bom=True, quote_style="non_numeric", float_precision=4)
