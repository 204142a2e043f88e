import threading

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

import seqaudit
from seqaudit.api import CLEANED_LOG_FILE, debug_data
from seqaudit.core.errors import InputError
from seqaudit.data.reading import read_rows
from seqaudit.data.spec import DataSpec
from seqaudit.data.synthetic import write_synthetic_log
from seqaudit.operations.debug_data.spec import MAX_ROWS, DebugSpec
from seqaudit.operations.debug_data.split import split_log
from seqaudit.operations.debug_data.verdict import find_control_trial
from tests.data.conftest import get_histories
from tests.debug_data.support import FAST_SPEC, NOISY_USER_COUNT, make_rated_log

PAIR_COLUMNS = ["user_id", "item_id"]


def get_partition_mask(partition, log_path):
    """Return a mask of the rows of `log_path` that belong to `partition`."""
    rows = read_rows(log_path, DataSpec(), None, MAX_ROWS)
    split = split_log(rows, "implicit", DebugSpec(), torch.device("cpu"))
    lines = rows.row_numbers[split.last_row_indices[getattr(split, partition).pair_indices]]
    return pl.Series(np.isin(np.arange(len(rows.row_numbers)) + 2, lines))


def test_noisy_accounts_rank_first_and_recommended_edit_outperforms_control(report):
    assert set(report.suspect_accounts["user_id"][:NOISY_USER_COUNT]) == {
        f"person-{user}" for user in range(NOISY_USER_COUNT)
    }
    debugging = report.debugging
    assert debugging.outcome == "ranking_improves"
    assert debugging.rmse_after == debugging.recommended.test.rmse.after
    assert debugging.lowest_loss.test.rmse.ci95[1] < 0 < debugging.recommended.test.auc.ci95[0]
    control = find_control_trial(debugging.recommended, debugging.trials)
    assert control.rows == debugging.recommended.rows and debugging.recommended.test.auc.after > control.test.auc.after
    counts = np.array([debugging.rows.training, debugging.rows.validation, debugging.rows.test])
    assert counts / counts.sum() == pytest.approx([0.7, 0.1, 0.2], abs=0.001)


@pytest.mark.parametrize("fields", [{}, {"mode": "implicit"}, {"objective": "ranking"}], ids=str)
def test_selection_ignores_test_rows_and_edits_ignore_validation_rows(log_path, run_debug_data, fields):
    def run_with_altered_ratings(partition):
        ratings = pl.when(get_partition_mask(partition, log_path)).then(9 - 2 * pl.col("rating")).otherwise("rating")
        return run_debug_data(make_rated_log().with_columns(rating=ratings), **fields)

    original, altered_test, altered_validation = (
        run_debug_data(make_rated_log(), **fields),
        *map(run_with_altered_ratings, ("test", "validation")),
    )
    for original_trial, altered_trial in zip(original.debugging.trials, altered_test.debugging.trials, strict=True):
        assert original_trial.validation == altered_trial.validation and original_trial.test != altered_trial.test
    assert original.suspect_rows.equals(altered_test.suspect_rows)
    assert original.suspect_accounts.equals(altered_test.suspect_accounts)
    assert original.suspect_rows.drop("edited").equals(altered_validation.suspect_rows.drop("edited"))
    assert original.debugging.trials[0].validation != altered_validation.debugging.trials[0].validation


def test_shuffled_ratings_get_no_recommendation_and_no_pass(run_debug_data):
    report = run_debug_data(make_rated_log().with_columns(pl.col("rating").shuffle(0)), max_ranking_gain=0.5)
    assert report.debugging.recommended is None and report.debugging.rmse_after == report.debugging.rmse_before
    assert report.verdict == "inconclusive" and [finding.code for finding in report.findings] == ["no_signal"]
    assert len(report.cleaned) == len(make_rated_log()) and not report.suspect_rows["edited"].any()


def test_suspect_row_line_numbers_match_the_log(report, log_path):
    lines = log_path.read_text().splitlines()
    for row in report.suspect_rows.iter_rows(named=True):
        assert lines[row["line"] - 1].startswith(f"{row['user_id']},{row['item_id']},{row['rating']},")
    assert report.suspect_rows["change"].abs().is_sorted(descending=True)
    assert report.suspect_rows["suggested"].is_between(1 - 1e-9, 5 + 1e-9).all()


@pytest.mark.parametrize("edit", ["delete", "modify"])
def test_the_cleaned_log_has_the_recommended_edit_on_every_repeat(run_debug_data, tmp_path, edit):
    earlier = make_rated_log().with_columns(pl.col("timestamp") - 10_000, rating=3.0)
    table = pl.concat([make_rated_log(), earlier])
    report = run_debug_data(table, edits=[edit])
    edited = report.suspect_rows.filter("edited")
    assert len(edited) == report.debugging.recommended.rows and report.debugging.rows.repeats == len(earlier)
    assert len(edited.join(make_rated_log(), [*PAIR_COLUMNS, "rating"])) == len(edited)
    if edit == "delete":
        expected = table.join(edited, PAIR_COLUMNS, "anti", maintain_order="left")
    else:
        expected = table.update(edited.select(*PAIR_COLUMNS, rating="suggested"), PAIR_COLUMNS)
    cleaned = tmp_path / "out" / CLEANED_LOG_FILE
    comparison_options = {"check_row_order": False, "check_column_order": False, "check_dtypes": False}
    assert_frame_equal(pl.read_parquet(cleaned), expected, **comparison_options)
    expected.write_csv(tmp_path / "expected.csv")
    assert get_histories(seqaudit.load_data(cleaned)) == get_histories(seqaudit.load_data(tmp_path / "expected.csv"))


def test_log_without_ratings_uses_implicit_mode_and_cleaned_log_is_trainable(tmp_path):
    write_synthetic_log(log_path := tmp_path / "log.csv", user_count=300, item_count=100)
    original_bytes = log_path.read_bytes()
    report = debug_data(log_path, out=tmp_path, **FAST_SPEC)
    assert report.debugging.mode == "implicit" and log_path.read_bytes() == original_bytes
    assert (report.suspect_rows["confidence"] == 6).all() and (report.suspect_rows["change"] < 0).all()
    model = seqaudit.train(tmp_path / CLEANED_LOG_FILE, epochs=1, width=8, layers=1, max_len=4)
    assert len(model.items) == report.data.items
    with pytest.raises(InputError, match="is an input"):
        debug_data(tmp_path / CLEANED_LOG_FILE, out=tmp_path)
    assert (tmp_path / CLEANED_LOG_FILE).exists()


def test_result_is_independent_of_thread_count(log_path, report):
    torch_thread_count = torch.get_num_threads()
    torch.set_num_threads(1 if torch_thread_count > 1 else 2)
    try:
        repeated_report = debug_data(log_path, **FAST_SPEC)
    finally:
        torch.set_num_threads(torch_thread_count)
    assert_frame_equal(repeated_report.suspect_rows, report.suspect_rows)
    assert repeated_report.debugging.rmse_after == pytest.approx(report.debugging.rmse_after)


def test_raising_in_progress_cancels_and_leaves_no_thread(run_debug_data):
    def cancel_run(stage, completed, total):
        if stage == "tracing rows":
            raise KeyboardInterrupt

    run_debug_data(make_rated_log())
    thread_count, torch_thread_count = threading.active_count(), torch.get_num_threads()
    with pytest.raises(KeyboardInterrupt):
        run_debug_data(make_rated_log(), steps=100, sweeps=50, progress=cancel_run)
    assert (threading.active_count(), torch.get_num_threads()) == (thread_count, torch_thread_count)


@pytest.mark.parametrize(
    ("transform", "fields", "message"),
    [
        (lambda table: table.drop("rating"), {"mode": "explicit"}, "no rating column .* 'user_id', 'item_id'"),
        (
            lambda table: table.with_columns(rating=pl.lit("good")),
            {},
            "line 2: the rating 'good' in the column 'rating'",
        ),
        (lambda table: table.with_columns(rating=1), {}, "the maximum rating is 1, below relevant_rating=4"),
        (lambda table: table.with_columns(rating=5), {}, "every rating is 5"),
        (lambda table: table.head(50), {}, "too small: it has 35 training rows"),
        (lambda table: table.with_columns(user_id=pl.row_index()), {}, "fewer than 2 users"),
        (
            lambda table: pl.concat([table] * 4).with_columns(user_id=pl.row_index(), item_id=pl.row_index()),
            {"factors": 128},
            "over the limit of 400,000,000",
        ),
        (
            lambda table: table,
            {"factors": 128, "steps": 100, "sweeps": 50, "folds": 10},
            "multiplications, over the limit",
        ),
        (lambda table: table, {"shares": [2.0]}, "shares"),
        (lambda table: table, {"share": 0.1}, "share: Extra"),
        (lambda table: table, {"mode": "explicit", "ignore_ratings": True}, "ignore_ratings"),
    ],
)
def test_invalid_input_error_names_the_cause(run_debug_data, transform, fields, message):
    with pytest.raises(InputError, match=message):
        run_debug_data(transform(make_rated_log()), **fields)


def test_few_users_are_inconclusive(run_debug_data):
    assert run_debug_data(make_rated_log().head(1000)).verdict == "inconclusive"
