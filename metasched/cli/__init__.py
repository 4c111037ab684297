"""The command line. Commands import what they need when they run, so that `--help` starts at once."""

import logging
import os
import re
import signal
import sys
from typing import Annotated

import typer

from metasched.cli import bench, bundle, db, doctor, export, plan, report, sample, serve, shapes, tune
from metasched.errors import MetaschedError
from metasched.version import VERSION
from metasched.workers.imports import collect_rarely, keep_disco_out, keep_scikit_learn_out, keep_torch_out
from metasched.workload import parse_shape

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    tune.tune,
    bench.bench,
    shapes.shapes,
    plan.plan,
    sample.sample,
    bundle.bundle,
    export.export,
    report.report,
    serve.serve,
    doctor.doctor,
):
    app.command()(command)
app.add_typer(db.app, name="db")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"metasched {VERSION}")
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find, check and store the fastest matmul kernel for a shape and a device."""


class _Interrupted(BaseException):
    """Not a KeyboardInterrupt, which Typer would turn into an exit code of its own."""


def _interrupt(number: int, _: object) -> None:
    raise _Interrupted(number)


def _refuse_negative_shapes(arguments: list[str]) -> None:
    """The parser would take `-4x4x4` for options that it does not know."""
    for argument in arguments:
        if re.fullmatch(r"-[0-9]+([xX×*,][+-]?[0-9]+){2}", argument):
            parse_shape(argument)


def main() -> None:
    keep_torch_out()
    keep_disco_out()
    keep_scikit_learn_out()
    collect_rarely()
    logging.basicConfig(format="%(levelname)s: %(message)s")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    try:
        _refuse_negative_shapes(sys.argv[1:])
        app(prog_name="metasched")
    except MetaschedError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except _Interrupted as interruption:
        print("interrupted; finished trials are stored, and the same command resumes", file=sys.stderr)
        sys.exit(128 + interruption.args[0])
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again at exit
        sys.exit(1)
