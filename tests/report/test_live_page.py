"""The live page of a server, as Chromium shows it."""

import re

import pytest
from browsing import HOSTILE, LARGE, SKINNY, SOURCE, centres, column, opened
from made_up import H100, store
from servers import Server, until

from metasched import Database, Matmul
from metasched.database.job_queue import JobQueue
from metasched.database.job_records import Device

pytest_plugins = ["browsing"]


def top_of(locator):
    return pytest.approx(locator.bounding_box()["y"], abs=1.5)  # scrolling is by whole pixels


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """A server without a device, and its database, in which the tests play the jobs' part."""
    path = str(tmp_path_factory.mktemp("live") / "tuning.db")
    with Database(path) as database, Server(path, "--target", "none") as server:
        yield server, database


def visit_live(visit, server, **options):
    """With a clock that `shown` can wind on."""
    page = visit(url=server.url, **options)
    page.clock.install()
    page.reload()
    page.locator("#activity").wait_for()
    return page


def shown(page, selector, text):
    """Waits for it, with the page's clock running fast."""
    found = page.locator(selector, has_text=text)
    until(lambda: page.clock.run_for(2000) or found.count())
    return found


def test_jobs_and_devices_as_they_change(visit, live):
    """The first to use the server, while its database is empty."""
    server, database = live
    queue = JobQueue(database)
    page = visit_live(visit, server)
    assert "Nothing is tuned yet" in page.inner_text("main")
    queue.offer(device := Device("elsewhere", "slot", "gpu-box", "cuda:0", H100))
    first, second = (server.client.submit(each, trials=8)["id"] for each in (SKINNY, [LARGE, SKINNY]))
    shown(page, ".job.queued", f"{LARGE} and 1 more")
    assert "idle" in page.inner_text(".device") and "Nothing is tuned yet" not in page.inner_text("main")

    lease = queue.claim(first, H100, [device.key], 600)
    progress = {"workload": SKINNY.describe(), "phase": "measuring", "trials": 2, "failures": 1}
    queue.renew(lease, 600, 3, progress | {"best_seconds": 2e-5})
    job = shown(page, ".job.running", "measuring · 2 of 8 trials · 1 failed · best screened 20.00 µs")
    assert job.locator("i").evaluate("bar => bar.style.width") == "25%"
    assert f"job {first}" in page.inner_text(".device")

    store(database, SKINNY, [2e-5, "crash"], vendor=1e-5)
    queue.finish(lease, [], None)
    queue.finish(queue.claim(second, H100, [device.key], 600), None, HOSTILE)
    assert HOSTILE in shown(page, ".job.failed", f"Job {second}").inner_text()
    assert column(page, "speedup") == ["0.50×"] and page.inner_text("#queue") == "1 done · 1 failed"

    database.prune(1)
    shown(page, "#tiles", "none failed")


def test_updates_keep_the_reader_s_place(visit, live):
    server, database = live
    for m in range(11, 31):
        store(database, Matmul(m, 8, 8), [1e-6], vendor=m * 1e-6)
    page, asked = visit_live(visit, server), []
    page.on("request", lambda request: "changes" in request.url or asked.append(request.url))
    page.route("**/extras*", lambda route: route.fulfill(json={"roof": {"absent": "-"}, "source": SOURCE}))
    details, line = opened(page, "20.00×"), page.locator(".row", has_text="20×8×8")
    details.locator("summary").click()
    page.type("#search", "f32")
    details.locator("pre").evaluate("pre => { pre.scrollTop = 100; }")
    line.evaluate("line => { line.scrollIntoView(); scrollBy(0, -100); }")
    before = line.bounding_box()["y"]

    for m in range(31, 73):  # they sort above it, and push it to the second page
        store(database, Matmul(m, 8, 8), [1e-6], vendor=m * 1e-6)
    shown(page, "#count", "of 62 workloads")
    assert (top_of(line), page.input_value("#search"), len(asked)) == (before, "f32", 2)
    assert details.locator("pre").evaluate("pre => pre.scrollTop") == 100

    store(database, Matmul(20, 8, 8), [5e-7], vendor=1.025e-5, text="later")
    shown(page, "section.winner", "later")
    assert "20.50×" in line.inner_text() and top_of(line) == before


def test_a_row_is_as_new_as_its_details_and_a_failure_blanks_nothing(visit, live):
    server, database = live
    store(database, workload := Matmul(7, 7, 7), [2e-6], vendor=2e-6)
    page = visit_live(visit, server, tolerated="Failed to load resource")
    page.fill("#search", "7x7x7")
    page.route(re.compile("changes|extras"), lambda route: route.abort())
    shown(page, "#outage", "the server does not answer")
    store(database, workload, [1e-6], vendor=3e-6, text="later")
    details = opened(page, "1.00×")
    assert column(page, "speedup") == ["3.00×"] and "later" in details.locator("section.winner").inner_text()
    details.get_by_text("cannot be loaded").first.wait_for()
    assert centres(details, ".search circle") and details.locator(".race").is_visible()

    page.unroute_all()
    page.route("**/extras*", lambda route: route.fulfill(json={"roof": {"absent": "-"}, "source": SOURCE}))
    details.get_by_text("Try again").first.click()
    details.locator("summary").wait_for()
    until(lambda: page.clock.run_for(2000) or page.is_hidden("#outage"))
