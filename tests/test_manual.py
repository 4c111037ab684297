"""The manual's commands and snippets run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
from folders import ROOT, SUPPORT
from servers import Server

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


WITH_SNIPPETS = [page for page in PAGES if re.search("```(python|sh)", page.read_text())]


@pytest.mark.parametrize("page", WITH_SNIPPETS, ids=lambda page: page.name)
def test_snippets(page, tmp_path):
    text, db = page.read_text(), str(tmp_path / "tuning.db")
    with ExitStack() as stack:
        servers = [stack.enter_context(Server(db, "--target", "cpu")).url] if "Client(" in text else []
        done = subprocess.run(
            [sys.executable, SUPPORT / "run_page.py", page, *servers],
            cwd=tmp_path,
            env=os.environ | {"METASCHED_DB": db},
            capture_output=True,
            text=True,
            timeout=400,
        )
    assert done.returncode == 0, done.stdout[-1500:] + done.stderr[-3000:]


def anchors(page):
    titles = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        assert (target := page.parent / path if path else page).exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for path in re.findall(
        r"\b(?:benchmarks|examples|metasched|database|tests)/[\w/]+\.(?:py|csv|json\.gz)", text
    ):
        assert (ROOT / path).exists(), path
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
