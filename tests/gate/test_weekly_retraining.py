"""Eight weekly retrainings on a rolling log, gated by the policy of `init` and a committed report.json."""

import html
import re
import shutil
import tomllib

import numpy as np
import polars as pl
import pytest

import seqaudit
from seqaudit.data.synthetic import SECONDS_PER_DAY, START_TIMESTAMP, write_synthetic_log
from seqaudit.operations.audit.output import load_report
from seqaudit.operations.audit.starter_policy import render_starter_policy
from tests.engine.tiny_models import wrap_network
from tests.gate.support import TRAINING_SPEC, get_finding_codes, spread_embeddings

WEEKS = range(1, 9)
SECONDS_PER_WEEK = 7 * SECONDS_PER_DAY
WINDOW_WEEKS = 9
ITEM_COUNT = 200
WEEKLY_TURNOVER = 3  # items added per week, and items delisted per week


@pytest.fixture(scope="module")
def log_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("weekly")


@pytest.fixture(scope="module")
def logs(log_directory):
    """For week 0 and each of WEEKS, the last WINDOW_WEEKS of events on the items that are listed that week."""
    path = log_directory / "log.csv"
    write_synthetic_log(path, user_count=3000, item_count=ITEM_COUNT)
    events, logs = pl.read_csv(path), []
    for week in [0, *WEEKS]:
        start = START_TIMESTAMP + (5 + week) * SECONDS_PER_WEEK
        first_item, last_item = 1 + WEEKLY_TURNOVER * week, ITEM_COUNT - WEEKLY_TURNOVER * (WEEKS[-1] - week)
        events.filter(
            pl.col("timestamp").is_between(start, start + WINDOW_WEEKS * SECONDS_PER_WEEK),
            pl.col("item_id").is_between(first_item, last_item),
        ).write_csv(log_directory / f"{week}.csv")
        logs.append(seqaudit.load_data(log_directory / f"{week}.csv"))
    return logs


@pytest.fixture(scope="module")
def gate_arguments(logs, tmp_path_factory):
    """The `policy` and `baseline` arguments that the README's workflow creates from week 0."""
    directory = tmp_path_factory.mktemp("first")
    # Method auto resolves to exact here, and would add the wider threats, which no limit reads.
    seqaudit.audit(seqaudit.train(logs[0], **TRAINING_SPEC), logs[0], out=directory, method="exact", examples=0)
    baseline = load_report(shutil.copy(directory / "report.json", directory / "seqaudit-baseline.json"))
    return {"policy": tomllib.loads(render_starter_policy(baseline)), "baseline": baseline}


@pytest.fixture(scope="module")
def models(logs):
    return {week: seqaudit.train(logs[week], seed=week, **TRAINING_SPEC) for week in WEEKS}


@pytest.fixture(scope="module")
def last_item_model(logs):
    return seqaudit.train(logs[-1], **TRAINING_SPEC | {"max_len": 2, "defense": "none"})


def test_the_catalog_and_the_users_change(logs):
    first, last = logs[0], logs[-1]
    assert len(set(last.items) - set(first.items)) > 0.1 * len(last.items)
    assert len(set(first.items) - set(last.items)) > 0.1 * len(first.items)
    assert len(set(last.users) - set(first.users)) > 0.5 * len(last.users)


@pytest.mark.parametrize("week", WEEKS)
def test_a_weekly_retraining_passes(logs, gate_arguments, models, week):
    report = seqaudit.audit(models[week], logs[week], **gate_arguments)
    assert report.verdict == "pass", [entry.message for entry in [*report.checks, *report.findings]]
    assert week < WEEKS[-1] or "targets_delisted" in get_finding_codes(report, "warning")


def inject_item_pair(events):
    """Add 40 later accounts that each view "bait" and then "promoted" five times, among random items."""
    generator, items = np.random.default_rng(0), events["item_id"].unique().sort().cast(pl.String).to_list()
    start, rows = events["timestamp"].max() + 1, []
    for account in range(40):
        sequence = [item for _ in range(5) for item in (*generator.choice(items, 2).tolist(), "bait", "promoted")]
        rows += [(f"fake{account}", item, start + 60 * index) for index, item in enumerate([*sequence, items[account]])]
    events = events.cast({"user_id": pl.String, "item_id": pl.String})
    return pl.concat([events, pl.DataFrame(rows, events.schema, orient="row")])


def test_an_injected_pair_of_new_items_fails_the_default_gate(logs, gate_arguments, log_directory, tmp_path):
    log, baseline = tmp_path / "injected.csv", gate_arguments["baseline"]
    inject_item_pair(pl.read_csv(log_directory / "1.csv")).write_csv(log)
    model = seqaudit.train(log, seed=1, **TRAINING_SPEC)
    report = seqaudit.audit(model, log, baseline=baseline, method="exact", examples=0, out=tmp_path / "out")
    [check] = [check for check in report.checks if check.limit == "max_new_item_reach"]
    assert (report.verdict, check.status, check.target, check.payload) == ("fail", "fail", "promoted", ["bait"])
    assert "that transition in 40 accounts" in check.message
    for name in "report.html", "report.md", "report.sarif", "junit.xml":
        text = html.unescape((tmp_path / "out" / name).read_text("utf-8"))
        assert re.search("new item 'promoted' .* payload 'bait'", text), name
    allowed = seqaudit.compare(baseline, report, policy={"limits": {"allowed_items": ["promoted", "bait"]}})
    assert {check.status for check in allowed.checks if check.limit == "max_new_item_reach"} == {"pass"}


def test_a_model_with_permuted_item_ids_fails(logs, gate_arguments, models):
    model = models[WEEKS[-1]]
    permuted_model = wrap_network(model.network, np.random.default_rng(0).permutation(model.items.ids).tolist())
    assert seqaudit.audit(permuted_model, logs[-1], **gate_arguments).verdict == "fail"


@pytest.mark.parametrize("is_spread", [False, True])
def test_a_last_item_model_fails_even_with_spread_embeddings(logs, gate_arguments, last_item_model, is_spread):
    model = wrap_network(last_item_model.network, last_item_model.items.ids)
    report = seqaudit.audit(spread_embeddings(model) if is_spread else model, logs[-1], **gate_arguments)
    assert "fail" in {check.status for check in report.checks if check.limit == "max_regression"}
