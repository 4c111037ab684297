"""Chromium, and what the tests of the saved and the live page share."""

import shutil

import pytest
from postgres import unavailable

from metasched import Matmul

# Chromium otherwise calls its makers at every start.
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
HOSTILE = '=1+1"</script><img src=x onerror=alert(1)><!--$data&lt;'
SOURCE = {"language": "CUDA C++", "text": "line\n" * 200}
LARGE, SKINNY = Matmul(4096, 4096, 4096, dtype="bf16"), Matmul(1, 4096, 4096, dtype="f16", layout="nt")


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("Chromium is not installed (apt-get install chromium)")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        unavailable("playwright is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page's text or a server's URL. Any error, dialog or request elsewhere fails the test."""
    faults, contexts = [], []

    def open_page(text=None, url=None, fragment="", width=1200, tolerated=None, **options):
        if text:
            (tmp_path / "page.html").write_text(text, encoding="utf-8")
        address = url or (tmp_path / "page.html").as_uri()
        contexts.append(browser.new_context(viewport={"width": width, "height": 800}, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on(
            "console",
            lambda message: (tolerated and tolerated in message.text) or faults.append(message.text),
        )
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(address) or faults.append(request.url))
        page.goto(address + fragment)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


def column(page, name):
    return page.locator(f"td.{name}").all_inner_texts()


def opened(page, text):
    page.locator(".row", has_text=text).click()
    page.locator(".details .causes").wait_for()
    return page.locator(".details")


def centres(chart, selector):
    chart.locator(selector).first.wait_for(state="attached")
    return chart.locator(selector).evaluate_all(
        "all => all.map(c => [c.cx.baseVal.value, c.cy.baseVal.value])"
    )
