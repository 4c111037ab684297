"""The report, as Chromium shows it."""

import csv
import json
import re
from dataclasses import replace
from itertools import pairwise

import pytest
from browsing import HOSTILE, LARGE, SKINNY, centres, column, opened
from made_up import H100, function_workload, store
from processes import run
from servers import Server

import metasched
from metasched import Database, Matmul, Target
from metasched.database.job_queue import JobQueue
from metasched.records import Measurement, Race, RaceEntry, Role, Status, VendorCall
from metasched.report import live_page, whole_page
from metasched.tuning.roofline import Roofline

pytest_plugins = ["browsing", "postgres"]


def fill(database):
    store(database, LARGE, [4e-4, "timeout", 5e-4, 2e-4, "crash", "timeout", 3e-4], vendor=4e-4)
    store(database, SKINNY, [2e-5], vendor=1e-5)
    store(database, Matmul(128, 64, 64), [1e-6], vendor=8e-6, target=replace(H100, model="NVIDIA Z9"))
    store(database, Matmul(64, 64, 64), ["build_error"] * 2)
    store(database, function_workload(), [3e-6], target=Target("cpu", "Some CPU", "avx2", 4, vector_bytes=32))


@pytest.fixture(scope="module")
def sample():
    with Database(":memory:") as database:
        fill(database)
        return whole_page(database, sources=0)


def saved_csv(page):
    with page.expect_download() as saving:
        page.click("#csv")
    with open(saving.value.path(), encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_totals_sorting_and_filtering(visit, sample):
    page = visit(sample)
    assert page.locator("#tiles dt + dd").all_inner_texts() == ["2.00×", "2", "5", "12"]
    assert column(page, "speedup") == ["8.00×", "2.00×", "0.50×", "no kernel", "provisional"]
    page.click("th.speedup button")
    assert column(page, "speedup")[:4] == ["0.50×", "2.00×", "8.00×", "no kernel"]
    page.click("th.seconds button")
    assert column(page, "seconds") == ["200.0 µs", "20.00 µs", "3.000 µs", "1.000 µs", "–"]  # noqa: RUF001
    page.click("th.workload button")
    assert [re.match(r"\w+", text)[0] for text in column(page, "workload")] == [
        "1",
        "64",
        "128",
        "4096",
        "softmax",
    ]

    page.fill("#search", "NT 4096x4096")
    assert column(page, "speedup") == ["0.50×"] == page.locator("#tiles .bad").all_inner_texts()
    page.fill("#search", "")
    page.select_option("#result", "failures")
    assert column(page, "failures") == ["2", "3"]
    page.select_option("#dtype", "bfloat16")
    assert column(page, "tflops") == ["687"]
    page.select_option("#target", "cuda: NVIDIA Z9 (sm_90a, 132 multiprocessors)")
    assert page.inner_text("#count") == "No workload matches."


def test_details(visit, sample):
    page = visit(sample)
    details = opened(page, "bf16")
    steps, trials = centres(details, ".search circle.ours"), centres(details, ".search circle.trial")
    assert steps == [trials[0], trials[2]] and len(trials) == 4
    assert sorted(range(4), key=lambda index: -trials[index][1]) == [2, 3, 0, 1]  # the faster, the lower
    assert all(left[0] < right[0] for left, right in pairwise(trials))
    # 687 TFLOPS, of 132 multiprocessors x 4096 operations x 1.98 GHz.
    assert "64% of the compute roof (1,070 TFLOPS and 3,350 GB/s, nominal)" in details.inner_text()
    (ours,), (theirs,) = (centres(details, f".roofline circle.{kind}") for kind in ("ours", "library"))
    roof = details.locator("path.roof").evaluate("path => path.getBBox().y")
    assert ours[0] == theirs[0] and roof < ours[1] < theirs[1]
    assert details.locator(".causes .bar span").all_inner_texts() == [
        "Timed out",
        "2 of 7",
        "Crashed",
        "1 of 7",
    ]
    assert details.locator(".chips li").all_inner_texts() == ["made-up 3"]
    assert "metasched db show 4" in details.locator(".source").inner_text()
    assert "record 4" in visit(sample, fragment=f"#{page.url.split('#')[1]}").inner_text(".details")

    assert "50% of the memory roof" in opened(page, "f16 nt").inner_text()
    assert "peaks are not listed" in opened(page, "Z9").inner_text()
    assert centres(details, ".roofline circle.ours") and not details.locator("path.roof").count()
    assert "Did not compile" in opened(page, "no kernel").inner_text()
    assert "matmuls only" in opened(page, "softmax").inner_text()


def test_words_match_whole_and_every_result_can_be_selected(visit):
    with Database(":memory:") as database:
        fill(database)
        store(database, Matmul(64, 64, 640), [1e-6])
        store(database, Matmul(164, 64, 64), [1e-6])
        page = visit(whole_page(database, sources=0))
    for words, count in {
        "64x64x64": 1,
        "f16": 1,
        "float16": 1,
        "bf": 1,
        "x640": 1,
        "640": 1,
        "softmax(": 1,
        "64x64": 5,
    }.items():
        page.fill("#search", words)
        assert len(column(page, "workload")) == count, words
    page.fill("#search", "")
    assert sorted(row["result"] for row in saved_csv(page)) == [
        "no kernel",
        *["provisional"] * 3,
        *["raced"] * 3,
    ]
    for result, count in (("provisional", 3), ("no kernel", 1)):
        page.select_option("#result", result)
        assert column(page, "speedup") == [result] * count


def test_back_and_links(visit, sample, tmp_path):
    page = visit(sample)
    opened(page, "bf16")
    link = page.url
    opened(page, "f16 nt")
    page.fill("#search", "4096")
    page.select_option("#result", "slower")
    page.goto("about:blank")
    page.go_back()
    assert (page.input_value("#search"), page.input_value("#result")) == ("4096", "slower")
    assert column(page, "speedup") == ["0.50×"] and len(saved_csv(page)) == 1

    page.goto(link)
    assert "filters hid" in page.locator("#notice:visible").inner_text()
    assert page.input_value("#search") == "" and "record 4" in page.inner_text(".details")

    with Database(":memory:") as database:
        fill(database)
        page = visit(whole_page(database, "z9", sources=0), fragment=f"#{link.split('#')[1]}")
        assert "match “z9”" in page.inner_text("#origin")
        assert "not in this report, which holds only" in page.inner_text("#notice")
        assert "target that matches “z8”" in visit(whole_page(database, "z8")).inner_text("#empty")


def test_unlike_things_are_told_apart(visit):
    ranged, cpu = Matmul(16, 64, 64, min_m=1), Target("cpu", "Some CPU", "avx2", 4, vector_bytes=32)
    with Database(":memory:") as database:
        store(database, ranged, [1e-7, "crash"], text="word " * 12)
        timed = Measurement(Status.OK, 3e-6, method="in context")
        best = database.add_trial(ranged, H100, "space", {}, timed, trace="", strategy="test")
        ours = RaceEntry(4e-6, None, 0.0, True, best.id, None, 1e-6, {1: 4e-6})
        theirs = RaceEntry(8e-6, None, 0.0, True, None, VendorCall("cuBLAS", Role.DEFAULT), 5e-7, {1: 2e-6})
        database.add_race(ranged, H100, Race((ours, theirs), "timed in context", 3, {}))
        for number in range(3):
            failure = Measurement(Status.TIMEOUT, error=f"{number} " * 300)
            database.add_trial(ranged, H100, "space", {"n": number}, failure, trace="", strategy="test")
        store(database, Matmul(8, 8, 8), [1e-6], vendor=1e-6)
        store(database, Matmul(8, 8, 8), [1e-6], target=replace(H100, cores=114))
        for target in (cpu, replace(cpu, cores=8)):
            store(database, function_workload(), [1e-6], vendor=1e-6, target=target)
        page = visit(whole_page(database, sources=0))
    assert len(set(column(page, "target"))) == 4 == page.locator("#target option").count() - 1
    assert page.inner_text("th.vendorSeconds") == "Baseline"
    assert "Unscheduled" in page.locator(".row", has_text="softmax").first.inner_text()
    assert "Vendor" not in page.locator(".row", has_text="softmax").first.inner_text()

    details = opened(page, "2.00×")
    assert (
        len(centres(details, ".search circle.trial")) == 1 and not details.locator(".search .library").count()
    )
    assert "Left out: 1 trial timed by another method" in details.locator(".search").inner_text()
    assert centres(details, ".roofline circle.ours") and not details.locator("circle.other").count()
    assert details.locator(".race th").all_inner_texts() == ["", "in context", "back to back"]
    assert details.locator(".race tr").last.inner_text().split() == ["cuBLAS", "8.000", "µs", "0.5000", "µs"]
    by_m = [line.split() for line in details.locator(".by-m tbody tr").all_inner_texts()]
    assert [(line[0], line[-1]) for line in by_m] == [("1", "0.50×"), ("16", "2.00×")]
    assert details.locator("section.winner").bounding_box()["height"] < 200  # beside long failures

    assert "over 2 timing methods" in page.inner_text("#tiles")
    page.select_option("#timing", "in context")
    assert column(page, "seconds") == ["4.000 µs\nin context"]


def test_narrow_screens_and_the_dark(visit, sample):
    brightness = {}
    for scheme, width in (("light", 320), ("dark", 830)):
        page = visit(sample, width=width, color_scheme=scheme)
        centres(opened(page, "bf16"), ".roofline circle")
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator(".panels").bounding_box()["width"] > 0.85 * width
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        brightness[scheme] = sum(map(int, re.findall(r"\d+", colour))) / 3
    assert brightness["dark"] < 50 and brightness["light"] > 200


def test_text_stays_text_in_the_page_and_in_csv(visit, any_db):
    with Database(any_db) as database:
        for model in (HOSTILE, "other"):
            target = replace(H100, model=model)
            store(database, function_workload(HOSTILE), [1e-6, "crash"], 2e-6, target=target, text=HOSTILE)
        page = visit(whole_page(database, sources=0))
    page.select_option("#target", f"cuda: {HOSTILE} (sm_90a, 132 multiprocessors)")
    details = opened(page, "2.00×")
    assert all(HOSTILE in column(page, name)[0] for name in ("workload", "target", "space"))
    assert all(
        HOSTILE in details.locator(f"section.{name}").inner_text() for name in ("winner", "race", "causes")
    )
    assert not page.locator("img").count()
    assert "of 0 raced" in page.inner_text("#tiles")  # a function has no vendor
    (row,) = saved_csv(page)
    assert (row["space"], row["workload"][:2], float(row["speedup"])) == (f"'{HOSTILE}", "'=", 2)


def test_thousands_of_workloads_and_trials(visit):
    with Database(":memory:") as database:
        store(database, LARGE, [1 / (1 + number) for number in range(200)], vendor=1.0)
        text = whole_page(database, sources=0)
    # Storing so many would take long, so the page's own data is multiplied.
    embedded = re.search(r'application/json">(.*?)</script>', text)[1]
    data = json.loads(embedded)
    (row,), (details,) = data["rows"], data["details"].values()
    assert len(details["dots"]) < 200 and details["steps"][-1] == [200, 0.005]
    data["rows"] += [
        row | {"key": str(m), "workload": f"{m}x8x8", "vendorSeconds": m / 1e4} for m in range(1, 5000)
    ]
    page = visit(text.replace(embedded, json.dumps(data)))
    assert len(centres(opened(page, "bf16"), ".roofline circle")) < 300
    page.click("#next")
    assert (page.locator(".row").count(), column(page, "workload")[0]) == (50, "4950×8×8")
    assert page.inner_text("#count").endswith("100 of 5,000 workloads")
    page.fill("#search", "4321x")
    assert column(page, "workload") == ["4321×8×8"]


def test_the_command_replaces_nothing_but_a_report(visit, db, tmp_path):
    Database(db).close()
    (output := tmp_path / "report.html").write_text(live_page(Database(":memory:")))
    assert run("report", "--db", db, cwd=tmp_path).returncode == 0
    page = visit(output.read_text())
    assert "Nothing is tuned yet" in page.inner_text("main") and page.inner_text("#origin").startswith(
        "tuning.db"
    )
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for options in (
        ["--db", db, "--target", "h100"],
        ["--db", db, "-o", db],
        ["--db", db, "-o", "absent/report.html"],
        ["--db", "absent.db"],
    ):
        done = run("report", *options, cwd=tmp_path)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_real_sources_and_peaks_live_and_saved(visit, db, cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("METASCHED_CACHE", str(tmp_path / "cache"))
    workload = Matmul(24, 32, 16)
    with Database(db) as database:
        (kernel,) = metasched.sample(workload, cpu, count=1)
        timed = Measurement(Status.OK, 1e-3)
        database.add_trial(
            workload, cpu, kernel.space.name, kernel.decisions, timed, trace="", strategy="test"
        )
        store(database, LARGE, [2e-4])
        with Server(db, "--target", "cpu", token=(token := "a-token-for-the-tests")) as server:
            page = visit(url=server.url, http_credentials={"username": "", "password": token})

            # While a job times this CPU, nothing else may work on it.
            queue = JobQueue(database)
            job = queue.submit("no server's", {"workloads": [{"workload": workload.describe()}]}, 1)[0].id
            lease = queue.claim(job, cpu, [device.key for device in queue.devices()], 600)
            opened(page, "24×32×16").get_by_text("would disturb the job").wait_for()
            assert Roofline.known(cpu) is None and "are unknown" in page.inner_text(".roofline")
            queue.finish(lease, [], None)

            page.reload()
            live = page.text_content(".source pre")
            assert workload.name in live and "GB/s, measured" in page.inner_text(".roofline")
            page.close()  # or it would go on asking the server that has stopped
        page = visit(whole_page(database))
    assert opened(page, "24×32×16").locator("pre").text_content() == live
    assert "GB/s, measured" in page.inner_text(".roofline")
    assert "'made-up' is not built in" in opened(page, "bf16").locator(".source").inner_text()

    for damage in ("", "[1]", "[0, 1]", "[NaN, 1]", "null", '["a", {}]'):
        next((tmp_path / "cache" / "peaks").iterdir()).write_text(damage)
        assert Roofline.known(cpu) is None
