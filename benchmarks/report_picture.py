"""Remakes docs/report.png from any database, in Chromium through playwright."""

import argparse
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from metasched import Database
from metasched.report import whole_page

# Chromium otherwise calls its makers at every start.
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("db")
    parser.add_argument("-o", "--output", type=Path, default=Path(__file__).parent.parent / "docs/report.png")
    parser.add_argument(
        "--open", metavar="TEXT", help="open the first row with this text; by default the third"
    )
    parser.add_argument("--height", type=int, default=1120, help="the most pixels to keep")
    parser.add_argument("--width", type=int, default=1240)
    parser.add_argument("--dark", action="store_true")
    options = parser.parse_args()
    if not Database.exists(options.db):
        parser.error(f"there is no database at {options.db}")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        parser.error("chromium is not on the PATH")

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        with Database(options.db) as database:
            (file := Path(folder, "report.html")).write_text(whole_page(database), encoding="utf-8")
        page = playwright.chromium.launch(executable_path=chromium, args=OFFLINE).new_page(
            viewport={"width": options.width, "height": 200},
            color_scheme="dark" if options.dark else "light",
        )
        page.goto(file.as_uri())
        rows = page.locator(".row", has_text=options.open and options.open.replace("x", "×"))
        if not rows.count():
            parser.error("the first page of the report has no such row")
        rows.nth(0 if options.open else min(2, rows.count() - 1)).click()
        page.mouse.move(0, 0)
        clip = {"x": 0, "y": 0, "width": options.width, "height": options.height}
        page.screenshot(path=options.output, full_page=True, clip=clip)


if __name__ == "__main__":
    main()
