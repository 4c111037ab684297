"""`metasched doctor`."""

from dataclasses import asdict

import typer

from metasched.cli import options as opt
from metasched.cli.output import print_json, print_table


def doctor(db: opt.Db = None, json: opt.Json = False) -> None:
    """Say what works on this machine, and how to mend the rest. Exits 1 if nothing could be tuned."""
    from metasched.diagnosis import diagnose

    findings = diagnose(db)
    if json:
        print_json(asdict(finding) for finding in findings)
    else:
        print_table(["check", "state", "detail"], ([f.check, f.state, f.detail] for f in findings))
    if any(finding.state == "failed" for finding in findings):
        raise typer.Exit(1)
