import csv
import shutil

import pytest
from playwright.sync_api import sync_playwright

import seqaudit
from seqaudit.data.synthetic import write_synthetic_log
from tests.reports.browser import open_page
from tests.reports.support import FAST_SPEC, ITEM_COUNT, MARKUP_INJECTION, make_item_id

_CHROMIUM_ARGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="package")
def log(tmp_path_factory):
    """A synthetic log whose item ids contain HTML. User and item ids have prefixes that tests can search for."""
    plain_path = tmp_path_factory.mktemp("reports") / "plain.csv"
    write_synthetic_log(plain_path, user_count=500, item_count=ITEM_COUNT)
    path = plain_path.with_name("<img src=x>.csv")
    with plain_path.open() as source, path.open("w", newline="") as file:
        header, *rows = csv.reader(source)
        csv.writer(file).writerows(
            [header, *([f"person-{user}", make_item_id(item), time] for user, item, time in rows)]
        )
    return path


@pytest.fixture(scope="package")
def checkpoint(log):
    path = log.with_name("model.safetensors")
    seqaudit.train(log, out=path, epochs=8, width=16, layers=1, max_len=8, learning_rate=0.02, batch_size=64)
    return path


@pytest.fixture(scope="package")
def run_audit(checkpoint, log):
    model, data = seqaudit.load_model(checkpoint), seqaudit.load_data(log)
    titles = {make_item_id(number): f"{MARKUP_INJECTION} {number}" for number in range(1, ITEM_COUNT + 1)}
    return lambda **fields: seqaudit.audit(model, data, titles=titles, **FAST_SPEC | fields)


@pytest.fixture(scope="package")
def reports(run_audit):
    """One report for each verdict, keyed by verdict."""
    ungated = run_audit(budget=[1, 2])
    strict_policy = {"limits": {"max_ndcg_drop": 0.01, "max_target_exposure_gain": 0.001, "min_clean_ndcg": 0.01}}
    return {
        "not_gated": ungated,
        "pass": run_audit(budget=[1, 2], baseline=ungated, policy={"limits": {"max_ndcg_drop": 1.0}}),
        "fail": run_audit(policy=strict_policy),
        "inconclusive": run_audit(min_similarity=1.0, policy={"limits": {"max_ndcg_drop": 0.5}}),
    }


@pytest.fixture(scope="package")
def browser():
    """Prefer the headless shell, which uses less CPU time because it has no browser UI."""
    if not (chromium := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        pytest.skip("neither chromium-headless-shell nor chromium is on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_CHROMIUM_ARGS)


@pytest.fixture(scope="module")
def page(browser):
    """One page per module, because each page starts a renderer process."""
    with open_page(browser) as page:
        yield page
