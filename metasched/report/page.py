"""Puts the page together."""

import base64
import hashlib
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files
from string import Template

from metasched.database import Database
from metasched.report.content import Entry, Json, details_of, entries_of
from metasched.report.extras import local_roofline, roof_of, sources_of
from metasched.version import VERSION

_SCRIPTS = ("dom.js", "charts.js", "details.js", "table.js")


def live_page(database: Database) -> str:
    """The table alone. The page asks its server for the rest."""
    return _render(database, entries_of(database), None)


def whole_page(database: Database, target: str | None = None, sources: int = 50) -> str:
    """With the source of the latest `sources` winners, which may have to be built."""
    entries = entries_of(database, target)
    # Before any compiler runs, which would lower a CPU's.
    rooflines = {device: local_roofline(device) for device in {entry.summary.target for entry in entries}}
    latest = sorted((entry.best for entry in entries if entry.best), key=lambda best: -best.id)[:sources]
    built = {best.id: source for best, source in zip(latest, sources_of(latest), strict=True)}
    left_out = {"absent": f"this page was made with --sources {sources}"}
    details = {}
    for entry in entries:
        workload, device, best = entry.summary.workload, entry.summary.target, entry.best
        details[entry.key] = details_of(database, workload, device, best) | {
            "source": best and built.get(best.id, left_out),
            "roof": roof_of(workload, device, rooflines[device]),
        }
    return _render(database, entries, details)


def _asset(name: str) -> str:
    return files("metasched.report").joinpath(name).read_text(encoding="utf-8")


def _allowed(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _render(database: Database, entries: Sequence[Entry], details: dict[str, Json] | None) -> str:
    data = {
        # A report gets passed on, so it names no folder, user or host.
        "database": database.name.rpartition("/")[2].removeprefix(":memory:"),
        "made": datetime.now(UTC).isoformat(timespec="seconds"),
        "rows": [entry.row() for entry in entries],
        "details": details,
    }
    style, script = _asset("report.css"), "\n".join(['"use strict";', *map(_asset, _SCRIPTS)])
    # The browser then runs nothing but our script, and a saved page can send nothing anywhere.
    policy = f"default-src 'none'; style-src {_allowed(style)}; script-src {_allowed(script)}; img-src data:"
    return Template(_asset("report.html")).substitute(
        version=VERSION,
        policy=policy + "; base-uri 'none'; form-action 'none'" + "; connect-src 'self'" * (details is None),
        style=style,
        script=script,
        # Without `<`, no text can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )
