from contextlib import contextmanager

WIDTHS = (1280, 390)  # desktop and phone


@contextmanager
def open_page(browser):
    """Yield a page, and fail at the end on a script error, a dialog or a Content Security Policy violation."""
    # Without a GPU, an animation uses CPU time for as long as a test waits.
    with browser.new_context(reduced_motion="reduce") as context:
        errors = []
        context.set_default_timeout(120_000)
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        context.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        yield context.new_page()
    assert not errors


def iterate_widths(page):
    """Resize the viewport to each of WIDTHS and yield it. After each iteration, assert that the page fits."""
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 800})
        yield width
        assert page.evaluate("document.documentElement.scrollWidth") == width


def assert_tables_fit(report):
    """Assert that no table in `report`, a page or a frame locator, scrolls horizontally."""
    overflows = report.locator(".scroll").evaluate_all("tables => tables.map(t => t.scrollWidth - t.clientWidth)")
    assert set(overflows) == {0}
