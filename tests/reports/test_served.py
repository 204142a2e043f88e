"""Reports over HTTP, and the web console in a browser.

Each browser test runs its steps at desktop and phone width in `iterate_widths`. A step that starts a job or parses a
checkpoint runs once, between two such loops.
"""

import json
import re
import secrets
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import httpx
import polars
import pytest
from playwright.sync_api import expect
from sqlalchemy import inspect

from app.local_service import run_local_service
from models_store.records import Dataset, Job, Model
from models_store.settings import StoreSettings
from models_store.store import Store
from seqaudit.core.records import Example
from seqaudit.operations.audit.output import attach_pairing
from seqaudit.operations.audit.result import Report
from seqaudit.operations.audit.view import AuditView
from seqaudit.reports.folder import RENDERINGS
from tests.reports.browser import assert_tables_fit, iterate_widths
from tests.reports.support import ITEM_COUNT, MARKUP_INJECTION, make_item_id
from tests.service.support import (
    SLOW_AUDIT,
    connect_with_new_key,
    find_worker,
    get_job,
    get_problem_detail,
    get_report,
    wait_until,
)
from tests.shared import get_shared_path

expect.set_options(timeout=120_000)

AUDIT_SPEC = {"method": "search", "users": 40, "targets": 1, "min_similarity": 0.3, "examples": 2}
LIMITS = {"max_ndcg_drop": 0.01, "min_clean_ndcg": 0.01}
MODEL_LABEL, LOG_LABEL = "<i>Ranker</i> & co", "<u>January</u> views"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("service")


@pytest.fixture(scope="module")
def start_service(data_directory):
    """A function that starts a service on `data_directory`, which runs until the end of the module."""
    with ExitStack() as stack:
        yield lambda *flags, **settings: stack.enter_context(run_local_service(data_directory, *flags, **settings))


@pytest.fixture(scope="module")
def service(start_service):
    service = start_service()
    service.wait_until_ready()
    return service


@pytest.fixture(scope="module")
def store(service, data_directory):
    return Store(StoreSettings(data_dir=data_directory))


@pytest.fixture
def tenant(service, store):
    """The service, with the key of a new tenant."""
    with connect_with_new_key(service, store) as tenant:
        yield tenant


@pytest.fixture(scope="module")
def resource_ids(service, checkpoint, log):
    rows = (f"{make_item_id(number)},{make_title(number)}\n" for number in range(1, ITEM_COUNT + 1))
    model_files = {"checkpoint": (checkpoint.name, checkpoint.read_bytes())}
    log_files = {"data": (log.name, log.read_bytes()), "titles": ("titles.csv", "item_id,title\n" + "".join(rows))}
    return {
        "model": service.post("/models", files=model_files, data={"label": MODEL_LABEL})["id"],
        "dataset": service.post("/datasets", files=log_files, data={"label": LOG_LABEL})["id"],
    }


@pytest.fixture(scope="module")
def audit_id(service, resource_ids):
    job_id = service.post("/audit", json=resource_ids | {"policy": AUDIT_SPEC | {"limits": LIMITS}})["id"]
    get_report(service, job_id)
    return job_id


@pytest.fixture(scope="module")
def page(page, service):
    """The module's page, on the console. It must request no other host."""
    hosts = set()
    page.context.on("request", lambda request: hosts.add(httpx.URL(request.url.removeprefix("blob:")).netloc))
    page.goto(str(service.client.base_url))
    yield page
    assert hosts == {service.client.base_url.netloc}


def make_title(number):
    return f"Apocalypse film{number}x {MARKUP_INJECTION}"


def get_api_key(service):
    return service.client.headers["Authorization"].removeprefix("Bearer ")


def open_console(page, service, route):
    """Show `route` with the service's key. Reload the page only if it is signed out or read-only."""
    is_rendered = page.evaluate(
        """async ([key, route]) => {
            sessionStorage["seqaudit-api-key"] = key;
            history.pushState(null, "", `#${route}`);
            if (document.querySelector("nav[hidden], .read-only")) return false;
            await (await import("./page/router.js")).renderRoute();
            return true;
        }""",
        [get_api_key(service), route],
    )
    if not is_rendered:
        page.reload()


def find_field(page, label):
    return page.get_by_label(label, exact=True)


def fill_fields(page, values):
    for label, value in values.items():
        find_field(page, label).fill(str(value))


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).first.click()


def click_link(scope, name):
    scope.get_by_role("link", name=name, exact=True).first.click()


def confirm_action(page, scope, name):
    click_button(scope, name)
    click_button(page.get_by_role("dialog"), name)


def expect_field_error(page, label, text):
    """Assert that the alert contains `text` and no CLI flag, and that the field `label` is focused and on screen."""
    alert, field = page.get_by_role("alert"), find_field(page, label)
    expect(alert).to_contain_text(text)
    assert "--" not in alert.inner_text()
    expect(field.and_(page.locator("[aria-invalid=true]:focus"))).to_be_in_viewport()


def expect_report(page):
    """Assert that the report's verdict is on screen and that its tables fit, and return the report's frame."""
    report = page.frame_locator("iframe")
    expect(report.locator(".verdict h2")).to_be_in_viewport()
    assert_tables_fit(report)
    return report


@contextmanager
def pause_worker(service):
    """Suspend the worker of the long queue, so that jobs stay unfinished within the context."""
    worker = wait_until(lambda: find_worker(service.process, "long"))
    worker.suspend()
    try:
        yield
    finally:
        worker.resume()


def copy_record(record, **fields):
    """Return a copy of `record` with a new id, and with `fields` replaced."""
    columns = {name: getattr(record, name) for name in inspect(type(record)).column_attrs.keys()}  # noqa: SIM118
    return type(record)(**columns | {"id": record.generate_id()} | fields)


def wait_for_job_view(page):
    page.wait_for_url(re.compile("#/jobs/job-"))
    return page.url.rpartition("/")[2]


def test_every_format_is_served_with_safe_headers(service, audit_id):
    report = Report.model_validate(get_report(service, audit_id))
    attach_pairing(report, service.client.get(f"/jobs/{audit_id}/files/pairing.json").content)
    lines = service.client.get(f"/jobs/{audit_id}/examples").content.splitlines()
    report.examples = [Example.model_validate_json(line) for line in lines]
    for name, rendering in RENDERINGS.items():
        response = service.client.get(f"/jobs/{audit_id}/report", params={"format": name})
        assert response.text == rendering.render(AuditView(report))
        assert response.headers["content-type"].startswith(rendering.media_type)
        assert response.headers["content-security-policy"].startswith("sandbox;")
        assert (response.headers["x-content-type-options"], response.headers["cache-control"]) == (
            "nosniff",
            "no-store",
        )
        get_problem_detail(httpx.get(response.url, trust_env=False), 401)


def test_a_report_names_the_model_and_the_log_by_label(service, resource_ids, audit_id):
    report = get_report(service, audit_id)
    assert (report["model"]["name"], report["data"]["name"]) == (MODEL_LABEL, LOG_LABEL)
    assert service.client.get(f"/models/{resource_ids['model']}").json()["name"] == "trained sasrec"


def test_an_attacks_html_report_and_unknown_page_assets_return_404(service, resource_ids):
    job_id = service.post("/attack", json={"model": resource_ids["model"], "sequence": [make_item_id(1)], "wait": 0})[
        "id"
    ]
    get_report(service, job_id)
    assert "report.html" in get_problem_detail(service.client.get(f"/jobs/{job_id}/report?format=html"), 404)
    get_problem_detail(service.client.get("/page/report.css"), 404)


def test_the_key_is_validated_and_persists_after_the_api_reference(page, service):
    if page.evaluate("sessionStorage.length"):
        click_button(page, "Sign out")
    for _ in iterate_widths(page):
        for key, message in (("wrong", "The key is not valid."), ("ключ", "only ASCII")):
            fill_fields(page, {"API key": key})
            click_button(page, "Sign in")
            expect(page.get_by_role("alert")).to_contain_text(message)
        expect(page.get_by_role("navigation")).to_be_hidden()
    fill_fields(page, {"API key": get_api_key(service)})
    click_button(page, "Sign in")
    click_link(page, "Models")
    for _ in iterate_widths(page):
        click_link(page, "Logs")
        page.route("**/docs", lambda route: route.fulfill(body="reference"), times=1)  # Swagger UI is slow to start
        click_link(page, "API reference")
        page.wait_for_url("**/docs")
        for title in ("Logs", "Models"):
            page.go_back()
            expect(page.locator("h1")).to_have_text(title)


def test_tabs_share_the_key_and_sign_out_together(page, service):
    open_console(page, service, "/models")
    with page.context.new_page() as other_tab:
        other_tab.goto(page.url)
        expect(other_tab.locator("h1")).to_have_text("Models")  # after the reload with the shared key
        for _ in iterate_widths(other_tab):
            expect(other_tab.locator("h1")).to_be_in_viewport()
            expect(other_tab.get_by_role("button", name="Sign out")).to_be_in_viewport(ratio=1)
        click_button(other_tab, "Sign out")
        expect(page.locator("h1")).to_have_text("Sign in")
    for _ in iterate_widths(page):
        expect(find_field(page, "API key")).to_be_in_viewport()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_a_log_is_corrected_named_and_deleted(page, tenant, tmp_path):
    (tmp_path / "log.csv").write_text("user,item,time\na,x,01/02/2024\na,y,02/01/2024\n")
    open_console(page, tenant, "/jobs")
    for _ in iterate_widths(page):
        click_link(page, "Upload a log")
        find_field(page, "Interactions").set_input_files(tmp_path / "log.csv")
        fill_fields(page, {"Name": MARKUP_INJECTION})
        click_button(page, "Upload")
        expect_field_error(page, "Date order", "“Date order”")
        find_field(page, "Date order").select_option("dmy")
        click_button(page, "Upload")
        expect(page.locator("tbody b")).to_have_text(MARKUP_INJECTION)
        expect(page.locator("tbody")).to_contain_text("1 user, 2 items")
        confirm_action(page, page, "Delete")
        expect(page.locator("main h2")).to_have_text("Start with a log")
        assert tenant.client.get("/datasets").json()["total"] == 0


def test_models_with_equal_names_are_distinguished_renamed_and_deleted(page, tenant, checkpoint):
    first_id = tenant.upload("/models", "checkpoint", checkpoint)
    open_console(page, tenant, "/models")
    names = page.locator("tbody b")
    for _ in iterate_widths(page):
        click_link(page, "Upload a model")
        find_field(page, "Checkpoint").set_input_files(checkpoint)
        click_button(page, "Upload")
        expect(names).to_have_count(2)
        assert len(set(names.all_inner_texts())) == 2
        click_button(page, "Rename")
        fill_fields(page, {"Name": "week 2"})
        click_button(page, "Save")
        expect(names.first).to_have_text("week 2")
        confirm_action(page, page, "Delete")
        expect(names).to_have_count(1)
        assert [model["id"] for model in tenant.client.get("/models").json()["items"]] == [first_id]


@pytest.mark.parametrize(
    ("paths", "label", "value", "expected"),
    [
        ({"Checkpoint": "paper-narm-beauty/model.pth"}, "Maximum length", 50, "maximum length 50"),
        ({"Or a Hugging Face directory": "hf-gpt2", "Item ids": "hf-gpt2/items.txt"}, "First item", 1, "gpt2"),
    ],
    ids=["narm", "hugging_face_directory"],
)
def test_a_missing_checkpoint_setting_opens_its_field(page, tenant, paths, label, value, expected):
    for _ in iterate_widths(page):
        open_console(page, tenant, "/models/new")
        for field_label, path in paths.items():
            find_field(page, field_label).set_input_files(get_shared_path(f"checkpoints/{path}"))
        click_button(page, "Upload")
        expect_field_error(page, label, f"“{label}”.")
        assert "_" not in page.get_by_role("alert").inner_text()
    fill_fields(page, {label: value})
    click_button(page, "Upload")
    for _ in iterate_widths(page):
        expect(page.locator("tbody")).to_contain_text(expected)


def test_a_parquet_directory_is_uploaded(page, tenant, tmp_path):
    for user in ("a", "b"):
        polars.DataFrame({"user": user, "item": ["x", "y"], "time": [1, 2]}).write_parquet(tmp_path / f"{user}.parquet")
    (tmp_path / "_SUCCESS").touch()
    for upload_count, _ in enumerate(iterate_widths(page), 1):
        open_console(page, tenant, "/datasets/new")
        find_field(page, "Or a directory of Parquet files").set_input_files(tmp_path)
        click_button(page, "Upload")
        expect(page.locator("tbody tr")).to_contain_text(["2 users, 2 items, 4 interactions"] * upload_count)


def test_a_double_click_starts_one_audit_which_is_cancelled_and_deleted(page, service, resource_ids):
    job_count = service.client.get("/jobs").json()["total"]
    for _ in iterate_widths(page):
        open_console(page, service, f"/new/audit?model={resource_ids['model']}")
        page.get_by_label("One payload for everyone").check()
        fill_fields(page, {"Guard depth": 1, "Minimum certified NDCG": 2})
        with page.expect_request("**/audit") as request:
            click_button(page, "Start audit")
        assert request.value.post_data_json["policy"]["universal"] is True
        expect_field_error(page, "Minimum certified NDCG", "“Minimum certified NDCG”: Input should be less")
        page.get_by_label("Adds views").check()
        fill_fields(page, {"Minimum certified NDCG": 0.99})
        with pause_worker(service):
            page.get_by_role("button", name="Start audit").dblclick()
            job_id = wait_for_job_view(page)
            confirm_action(page, page, "Cancel job")
            expect(page.locator(".heading .status")).to_have_text("Cancelled")
        assert service.client.get("/jobs").json()["total"] == job_count + 1
        assert get_job(service, job_id)["settings"] == {
            "guard_depth": 1,
            "edits": ["append"],
            "min_similarity": -1,
            "limits": {"min_certified_ndcg": 0.99},
        }

        confirm_action(page, page, "Delete")
        expect(page.locator("h1")).to_have_text("Jobs")
        assert service.client.get("/jobs").json()["total"] == job_count


def test_a_forms_draft_persists_across_a_reload(page, service, resource_ids):
    open_console(page, service, "/new/audit")
    fill_fields(page, {"Guard depth": 2, "Users": 7})  # the second field takes the focus, which saves the first
    page.reload()
    for _ in iterate_widths(page):
        expect(find_field(page, "Guard depth")).to_have_value("2")


def test_a_report_opens_on_screen_reloads_in_a_new_tab_and_downloads(page, service, audit_id):
    expected = get_report(service, audit_id)
    for _ in iterate_widths(page):
        open_console(page, service, "/jobs")
        page.locator(f"#{audit_id} a").click()
        report = expect_report(page)
        expect(page.locator("h1")).to_have_text(f"Audit of {MODEL_LABEL} on {LOG_LABEL}")
        expect(report.locator("h1")).to_be_hidden()
        expect(report.locator("header time")).to_contain_text(expected["timing"]["finished_at"][:10])
        expect(report.locator("#examples")).to_contain_text(MARKUP_INJECTION)
        notes = report.locator("#verdict li, #provenance li").all_inner_texts()
        assert len(notes) == len(set(notes)) > 0
        line_count = report.locator("#promotion td bdi").first.evaluate("""title => {
            const firstWord = new Range();
            firstWord.setStart(title.firstChild, 0);
            firstWord.setEnd(title.firstChild, "Apocalypse".length);
            return firstWord.getClientRects().length;
        }""")
        assert line_count == 1

        click_button(page, "Download")
        with page.expect_download() as download:
            click_button(page, "report.json")
        assert json.loads(download.value.path().read_bytes()) == expected
        click_button(page, "Done")

    with page.context.expect_page() as popup:
        click_link(page, "Open in a new tab")
    with popup.value as tab:
        tab.wait_for_selector("iframe")
        tab.reload()
        for _ in iterate_widths(tab):
            report = expect_report(tab)
            expect(report.get_by_role("heading", name=f"Audit of {MODEL_LABEL}")).to_be_visible()
            expect(report.locator(".verdict")).to_have_css("border-left-width", "6px")


def test_an_audit_serves_as_a_baseline(page, service, audit_id):
    open_console(page, service, f"/jobs/{audit_id}")
    for _ in iterate_widths(page):
        expect(page.get_by_role("link", name="Use as baseline")).to_be_in_viewport(ratio=1)
    click_link(page, "Use as baseline")
    for _ in iterate_widths(page):
        expect(find_field(page, "Baseline")).to_have_value(audit_id)
        expect(find_field(page, "Maximum NDCG drop")).to_have_value("0.01")
    fill_fields(page, {"Maximum NDCG drop": 1})
    click_button(page, "Start audit")
    job_id = wait_for_job_view(page)
    description = re.compile(rf"Compared with {re.escape(MODEL_LABEL)} \(SHA-256 \w{{12}}, audited \d{{4}}-")
    for _ in iterate_widths(page):
        expect(expect_report(page).locator("#baseline")).to_contain_text(description)
    assert get_job(service, job_id)["settings"].items() >= (AUDIT_SPEC | {"baseline": audit_id}).items()


def test_old_audits_are_offered_as_baselines_paged_filtered_and_plotted(page, service, store, resource_ids, audit_id):
    tenant_name = secrets.token_hex(4)
    with store.transaction() as session:
        audit = session.get_one(Job, audit_id)
        uploads = session.get_one(Model, resource_ids["model"]), session.get_one(Dataset, resource_ids["dataset"])
        jobs = [copy_record(audit, tenant=tenant_name, verdict="pass" if age % 5 else "fail") for age in range(25)]
        for age, job in enumerate(jobs):
            job.created_at -= timedelta(days=age)
        session.add_all([*jobs, *(copy_record(upload, tenant=tenant_name) for upload in uploads)])
    with connect_with_new_key(service, store, tenant_name) as writer:
        open_console(page, writer, "/new/audit")
    for _ in iterate_widths(page):
        find_field(page, "Baseline").select_option(jobs[-1].id)

    rows = page.locator("tbody tr")
    for _ in iterate_widths(page):
        click_link(page, "Jobs")
        expect(rows).to_have_count(20)
        for text in ("Failed", f"{audit.summary['metrics']['attacked_ndcg']:.3f}", "Users: 40", "NDCG drop ≤ 0.01"):
            expect(rows.first).to_contain_text(text)
        click_link(page, "Older")
        expect(rows).to_have_count(5)
        find_field(page, "Result").select_option("pass")
        expect(rows.locator(".status")).to_have_text(["Passed"] * 20)

    with connect_with_new_key(service, store, tenant_name, "read") as reader:
        open_console(page, reader, "/jobs?page=2")
    page.reload()
    for _ in iterate_widths(page):
        expect(rows.last).to_have_id(jobs[-1].id)
        for name in ("Delete", "New audit"):  # the key is read-only
            expect(page.get_by_text(name, exact=True).first).to_be_hidden()

    click_link(page, "Trends")
    for _ in iterate_widths(page):
        for title in ("Clean NDCG", "NDCG drop, 1 edit"):
            points = page.get_by_role("group", name=title, exact=True).get_by_role("link")
            expect(points).to_have_count(25)
        expect(points.first).to_have_attribute("href", f"#/jobs/{jobs[-1].id}")
        expect(points.first).to_have_accessible_name(re.compile(r"limit 1\.0%, Failed"))


def test_a_failed_job_names_and_opens_its_field(page, service, resource_ids):
    job_id = service.post("/audit", json=resource_ids | {"since": "2100-01-01"})["id"]
    for _ in iterate_widths(page):
        open_console(page, service, f"/jobs/{job_id}")
        expect(page.get_by_role("alert")).to_contain_text("No user in the log")
        click_link(page, "Edit and run again")
        expect_field_error(page, "Since", "“Since”")
        expect(find_field(page, "Since")).to_have_value("2100-01-01")


def test_a_deleted_input_is_not_replaced_by_another(page, service, resource_ids):
    open_console(page, service, "/new/audit?model=model-deleted")
    click_button(page, "Start audit")
    for _ in iterate_widths(page):
        expect(page.get_by_role("alert")).to_contain_text("There is no model 'model-deleted'")


def test_hardening_shows_progress_and_then_its_report(page, service, resource_ids):
    for _ in iterate_widths(page):
        open_console(page, service, f"/new/harden?model={resource_ids['model']}")
        page.get_by_text("More settings").click()
        fill_fields(page, {"Epochs": 1, "Users": 5, "Number of targets": 0, "Comparison users": 0})
        find_field(page, "Method").select_option("search")
    with pause_worker(service):
        click_button(page, "Start hardening")
        job_id = wait_for_job_view(page)
        for _ in iterate_widths(page):
            expect(page.get_by_role("progressbar")).to_be_in_viewport()
    for _ in iterate_widths(page):
        report = expect_report(page)
        expect(report.locator(".verdict h2")).to_have_text("Before and after")
        expect(report.locator("dl")).to_contain_text(MODEL_LABEL)
    click_link(page, "Audit the new model")
    expect(find_field(page, "Model")).to_have_value(get_job(service, job_id)["model"])
    expect(find_field(page, "Model").locator(":checked")).to_have_text(f"{MODEL_LABEL} (hardened)")
    click_link(page, "Jobs")
    accuracy = get_report(service, job_id)["accuracy"]["full"]
    for _ in iterate_widths(page):
        row = page.locator(f"#{job_id}")
        expect(row).to_contain_text(re.compile(r"Hardening of.*Attacked NDCG [\d.]+ → "))
        expect(row).to_contain_text(f"Clean NDCG {accuracy['before']:.3f} → {accuracy['after']:.3f}")


def test_a_history_is_built_from_the_log_and_from_titles(page, service, resource_ids):
    history = service.client.get(f"/datasets/{resource_ids['dataset']}/history").json()
    sequence = [*(item["id"] for item in history["sequence"][1:]), make_item_id(9)]
    body = {"model": resource_ids["model"], "sequence": sequence, "edits": ["append"], "min_similarity": -1}
    expected = service.post("/attack", json=body)
    for _ in iterate_widths(page):
        open_console(page, service, "/attack")
        find_field(page, "Model").select_option(resource_ids["model"])
        fill_fields(page, {"User id": history["user"]})
        click_button(page, "Take from the log")
        click_button(page, f"Remove {history['sequence'][0]['title']}")
        fill_fields(page, {"Find an item": "FILM9X apocalypse"})
        click_button(page, "Add")
        expect(page.locator(".preview li").last).to_contain_text(make_title(9))
        page.get_by_label("Adds views").check()
        click_button(page, "Attack")

        result = page.locator("#attack-result")
        expect(result.locator("h2")).to_be_in_viewport()
        expect(result.locator("h2")).to_contain_text(f"from rank 1 to rank {expected['attacked_rank']}")
        expect(result.locator("ins .id")).to_have_text(expected["edits"][0]["new"])
        expect(result.locator("ins")).to_contain_text(MARKUP_INJECTION)
        expect(result.locator("ol").last.locator(".id")).to_have_text(expected["top_after"])
        entered_ids = [item for item in expected["top_after"] if item not in expected["top_before"]]
        assert entered_ids
        expect(result.locator("li:has(.new) .id")).to_have_text(entered_ids)

        fill_fields(page, {"History": json.dumps(sequence), "Item to promote": "absent"})
        click_button(page, "Attack")
        expect(page.get_by_role("alert")).to_contain_text("absent")
        expect(result).to_be_empty()


def test_a_row_is_updated_after_a_restart_and_an_offline_period(page, service, start_service, resource_ids):
    """This test is last, because the restarted workers have empty caches. `service.client` remains valid."""
    job_id = service.post("/audit", json=resource_ids | SLOW_AUDIT)["id"]
    open_console(page, service, "/jobs")
    row, banner = page.locator(f"#{job_id}"), page.locator("#connection")
    expect(row.locator("progress[value]")).to_be_visible()

    service.process.terminate()
    service.process.wait()
    for _ in iterate_widths(page):
        expect(banner).to_be_in_viewport()
        expect(banner).to_contain_text("cannot be reached")
        expect(row.locator("progress[value]")).to_be_in_viewport()
    page.route("**/jobs?*", lambda route: route.fulfill(status=502))  # as from a reverse proxy
    expect(banner).to_contain_text("status 502")
    page.unroute("**/jobs?*")
    start_service("--port", str(service.client.base_url.port), api_key=get_api_key(service))
    expect(banner).to_be_hidden()

    page.context.set_offline(True)
    expect(banner).to_be_visible()
    service.post(f"/jobs/{job_id}/cancel")
    for _ in iterate_widths(page):
        expect(banner).to_be_in_viewport()
    page.context.set_offline(False)
    for _ in iterate_widths(page):
        expect(row.locator(".status")).to_have_text("Cancelled")
        expect(banner).to_be_hidden()
