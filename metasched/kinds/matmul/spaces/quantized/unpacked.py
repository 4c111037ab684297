"""Packed weights at large M: one kernel unpacks them into the workspace, and a dense one multiplies."""

import functools
from dataclasses import fields, replace
from typing import Any

import tvm_ffi
from tvm import tirx

from metasched.codegen.unpacking import unpacking_kernel
from metasched.integers import round_up
from metasched.kinds.matmul.spaces.async_copy import AsyncMma
from metasched.kinds.matmul.spaces.hopper import Hopper
from metasched.kinds.matmul.spaces.invariance import OTHER_ORDER, order_is_fixed
from metasched.records import Decisions
from metasched.runtime.artifact import WORKSPACE
from metasched.spaces.base import Program, Sketch, Space
from metasched.target import Target
from metasched.workload import DTYPES, Matmul, Operand, Step
from metasched.workload.epilogue import TENSOR_SCALES
from metasched.workload.formats import TILE_ROWS, Packing, format_of

_ROW_SCALES = "scale_b"


class _RowScaled(Matmul):
    """A dense product whose epilogue starts with the rows' scales, so that they round no weight."""

    @functools.cached_property
    def steps(self) -> tuple[Step, ...]:
        return (*(step for step in TENSOR_SCALES if step.operand == _ROW_SCALES), *super().steps)

    @functools.cached_property
    def operands(self) -> dict[str, Operand]:
        return super().operands | {_ROW_SCALES: Operand.dense(_ROW_SCALES, DTYPES["float32"], (self.n,))}


def _packing(workload: Matmul) -> Packing:
    return Packing(format_of(workload.weights), workload.n, workload.k)


@functools.lru_cache(maxsize=64)
def _dense(workload: Matmul) -> Matmul:
    form = _packing(workload).format
    given = {item.name: getattr(workload, item.name) for item in fields(workload)}
    # The kernel before the dense one writes its weights, so they are not constant.
    changed: dict[str, Any] = {"weights": None, "constant": False, "ldb": round_up(workload.k, form.step)}
    return (_RowScaled if form.row_scales else Matmul)(**given | changed)


def _with_arguments(function: Any, names: dict[str, str]) -> Any:
    """The same kernel, with some addresses bound to other buffers."""
    renamed = {each: tirx.Var(names[each.name], "uint64") for each in function.params if each.name in names}
    body = tvm_ffi.structural_map(function.body, (tirx.Var, lambda each: renamed.get(each, each)))
    return tirx.PrimFunc([renamed.get(each, each) for each in function.params], body, attrs=function.attrs)


class _Unpacked(Space):
    """Has the decisions of its `dense` space."""

    quantized = True
    dense: Space

    def _applies(self, workload: Matmul, target: Target) -> bool:
        if not workload.weights or workload.rounds_activations or order_is_fixed(workload):
            return False
        if workload.gate and _packing(workload).format.row_scales:
            return False  # the epilogue would apply them after the gate
        return self.dense.share(_dense(workload), target) > 0

    def sketches(self, workload: Matmul, target: Target) -> list[Sketch]:
        return self.dense.sketches(_dense(workload), target)

    def reject(self, workload: Matmul, target: Target, decisions: Decisions) -> str | None:
        if order_is_fixed(workload):
            return OTHER_ORDER
        return self.dense.reject(_dense(workload), target, {**self.dense.defaults, **decisions})

    def features(self, workload: Matmul, target: Target, decisions: Decisions) -> dict[str, float]:
        return self.dense.features(_dense(workload), target, {**self.dense.defaults, **decisions})

    def lower(self, workload: Matmul, target: Target, decisions: Decisions, name: str) -> Program:
        program = self.dense.lower(_dense(workload), target, {**self.dense.defaults, **decisions}, name)
        packing, used = _packing(workload), round_up(program.workspace_bytes, 256)
        rows, offsets = packing.tiles * TILE_ROWS, {}
        for weight in workload.weight_names:
            offsets[weight], used = used, used + 2 * rows * packing.steps * packing.format.step
        places = {each: f"{WORKSPACE}_{at}" for each, at in (offsets | {_ROW_SCALES: used}).items()}
        functions = {
            f"{name}_unpack_{weight}": unpacking_kernel(
                packing, workload.in_type, (weight, places[weight], places[_ROW_SCALES]), decisions["pdl"]
            )
            for weight in offsets
        }
        functions |= {each: _with_arguments(function, places) for each, function in program.functions.items()}
        maps = {
            key: replace(each, buffer=WORKSPACE, offset=offsets[each.buffer])
            if each.buffer in offsets
            else each
            for key, each in program.tensor_maps.items()
        }
        return Program(functions, "tirx", maps, used + 4 * rows)


class HopperUnpacked(_Unpacked):
    name = "hopper_unpacked"
    dense = Hopper()
    fuses = Hopper.fuses

    def share(self, workload: Matmul, target: Target) -> float:
        """Small, because unpacking takes as long as multiplying by some hundreds of rows."""
        return 0.1 * (workload.m > 512 and self._applies(workload, target))


class MmaUnpacked(_Unpacked):
    name = "mma_unpacked"
    dense = AsyncMma()
    fuses = ("norm",)

    def share(self, workload: Matmul, target: Target) -> float:
        """`decode` decodes the weights again for every 64 rows at most."""
        if target.arch == "sm_90a" or workload.m <= 64 or not self._applies(workload, target):
            return 0
        return 2.0 if workload.m >= 256 else 0.5
