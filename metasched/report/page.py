"""Puts the page together."""

import base64
import functools
import hashlib
import json
from datetime import UTC, datetime
from importlib.resources import files
from string import Template

from metasched.database import Database
from metasched.database.histories import all_results, revision
from metasched.report.content import Json, details_of, row_of
from metasched.report.extras import local_roofline, roof_of, sources_of
from metasched.version import VERSION

_SCRIPTS = ("dom.js", "charts.js", "details.js", "rows.js", "table.js", "live.js", "start.js")


def live_page(database: Database) -> str:
    """The table alone. The page asks its server for the rest, and for what changes."""
    now = revision(database)  # before the rows, so that a change in between is sent again and not lost
    return _render(database, {"rows": list(map(row_of, all_results(database))), "revision": now})


def whole_page(database: Database, target: str | None = None, sources: int = 50) -> str:
    """With the source of the latest `sources` winners, which may have to be built."""
    rooflines = functools.cache(
        local_roofline
    )  # measured before any compiler runs, which would lower a CPU's
    rows, details, winners = [], {}, {}
    for results in all_results(database, target, histories=True):
        workload, device = results.summary.workload, results.summary.target
        rows.append(row := row_of(results))
        details[row["key"]] = details_of(results) | {"roof": roof_of(workload, device, rooflines(device))}
        if results.best:
            winners[row["key"]] = results.best
    latest = sorted(winners, key=lambda key: -winners[key].id)[:sources]
    built = dict(zip(latest, sources_of([winners[key] for key in latest]), strict=True))
    for key in winners:
        details[key]["source"] = built.get(key, {"absent": f"this page was made with --sources {sources}"})
    return _render(database, {"rows": rows, "details": details, "only": target and str(target)})


def _asset(name: str) -> str:
    return files("metasched.report").joinpath(name).read_text(encoding="utf-8")


def _allowed(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _render(database: Database, content: Json) -> str:
    data = {
        # A report gets passed on, so it names no folder, user or host.
        "database": database.name.rpartition("/")[2].removeprefix(":memory:"),
        "made": datetime.now(UTC).isoformat(timespec="seconds"),
        **content,
    }
    style, script = _asset("report.css"), "\n".join(['"use strict";', *map(_asset, _SCRIPTS)])
    # The browser then runs nothing but our script, and a saved page can send nothing anywhere.
    policy = f"default-src 'none'; style-src {_allowed(style)}; script-src {_allowed(script)}; img-src data:"
    return Template(_asset("report.html")).substitute(
        version=VERSION,
        policy=policy
        + "; base-uri 'none'; form-action 'none'"
        + "; connect-src 'self'" * ("revision" in data),
        style=style,
        script=script,
        # Without `<`, no text can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )
