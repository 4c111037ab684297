"""The registry of kinds of workload. It loads the parts of a kind only when they are asked for."""

import functools
import importlib
import reprlib
import sys
from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields
from typing import Any, Literal

from metasched.errors import InputError
from metasched.workload.base import Workload
from metasched.workload.experts import Experts
from metasched.workload.function import Function
from metasched.workload.grouped import GroupedMatmul
from metasched.workload.matmul import Matmul

KINDS: dict[str, type[Workload]] = {each.kind: each for each in (Matmul, Function, GroupedMatmul, Experts)}

# The modules that every package in metasched/kinds has. Whoever uses a part says what it must offer.
Part = Literal["tir", "spaces", "checks", "baselines", "features"]


def kind_part(kind: str, part: Part) -> Any:
    return importlib.import_module(f"metasched.kinds.{KINDS[kind].package or kind}.{part}")


def workload_from_description(description: Mapping[str, Any]) -> Workload:
    return KINDS.get(description.get("kind", Matmul.kind), Matmul).from_description(description)


def kind_with(names: Collection[str]) -> Any:
    """The class that users mean by these fields, where they need not name a kind."""
    if "m" not in names and any(name in names for name in ("hidden", "inner", "experts")):
        return Experts
    return GroupedMatmul if "groups" in names else Matmul


@functools.cache
def _defaults_of(kind: Any) -> dict[str, Any]:
    return {each.name: each.default for each in fields(kind)}


def field_names(kind: Any) -> Collection[str]:
    return _defaults_of(kind).keys()


def workload_with(kind: Any, values: Mapping[str, Any]) -> Workload:
    """From options or columns, which may belong to another kind or be too few."""
    known = _defaults_of(kind)
    if missing := [name for name, default in known.items() if default is MISSING and name not in values]:
        raise InputError(f"{missing[0]} is missing")
    if foreign := [name for name in values if name not in known]:
        raise InputError(f"{kind.__name__} takes no {foreign[0]}")
    workload: Workload = kind(**values)
    return workload


def as_workload(value: object) -> Workload:
    """A workload as it is; a TIR PrimFunc, or an IRModule of one, as a `Function`."""
    if isinstance(value, Workload):
        return value
    tvm = sys.modules.get("tvm")  # whoever has a PrimFunc has imported it
    if tvm is None or not isinstance(value, tvm.ir.BaseFunc | tvm.IRModule):
        raise InputError(f"a workload is a metasched.Matmul or a TIR PrimFunc, not {reprlib.repr(value)}")
    wrapped: Workload = kind_part(Function.kind, "tir").wrap(value)
    return wrapped
