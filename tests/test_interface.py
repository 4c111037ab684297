"""Pins the public API and the command line to data/interface.txt.

A line that goes missing breaks users' programs. After an addition: python tests/test_interface.py
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import typer.main

from metasched.cli import app

PINNED = Path(__file__).parent / "data/interface.txt"
MODULES = ("", ".meta_schedule", ".report", ".service.client", ".spaces", ".strategies", ".torch")


def parameters(name, function):
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        position = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f" at {place}"
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{name}({each.name}{position}{default})"


def members(name, value):
    if not inspect.isclass(value):
        yield from parameters(name, value) if inspect.isfunction(value) else [name]
        return
    yield name
    ours = [each for each in value.__mro__ if each.__module__.startswith("metasched")]
    for attribute in {key for each in ours for key in vars(each) if key == "__init__" or key[0] != "_"}:
        yield from members(f"{name}.{attribute}", inspect.unwrap(getattr(value, attribute)))
    if dataclasses.is_dataclass(value):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))


def python_interface():
    for module in map(importlib.import_module, (f"metasched{name}" for name in MODULES)):
        for name in module.__all__:
            value = getattr(module, name)
            pinned_elsewhere = module.__name__ != "metasched" and hasattr(
                importlib.import_module("metasched"), name
            )
            yield from (
                [f"{module.__name__}.{name}"]
                if pinned_elsewhere
                else members(f"{module.__name__}.{name}", value)
            )


def command_line(name, command):
    yield name
    for each in command.params:
        yield from (f"{name} {option} = {each.default!r}" for option in each.opts)
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from command_line(f"{name} {word}", subcommand)


def interface():
    return {*python_interface(), *command_line("$ metasched", typer.main.get_command(app))}


def test_the_interface_is_as_pinned():
    pinned, found = set(PINNED.read_text().splitlines()), interface()
    assert pinned - found == set(), "users' programs would break"
    assert found - pinned == set(), "pin the additions"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(interface())))
