"""The function as it stands: the baseline of its kernels."""

from typing import Any

import tvm
from tvm import s_tir, tirx

from metasched.errors import BuildError, summary
from metasched.kinds.function.accesses import find_all
from metasched.kinds.function.spaces.in_place import hide_own_reads
from metasched.kinds.function.spaces.space import FunctionSpace
from metasched.kinds.function.wrapping import function_module
from metasched.records import Decisions
from metasched.target import Target
from metasched.workload import Function

_THREADS = 256


class Unscheduled(FunctionSpace):
    """A GPU needs threads, so there each block is a launch with one thread for each element."""

    name = "unscheduled"

    def replay(self, workload: Function, target: Target, decisions: Decisions) -> Any:
        sch = s_tir.Schedule(function_module(workload), error_render_level="fast")
        if target.kind == "cuda":
            # TVM's own DefaultGPUSchedule fails on any function of several blocks.
            try:
                hide_own_reads(sch)
                for realize in find_all(sch.mod["main"].body.block.body, s_tir.SBlockRealize):
                    _bind_to_threads(sch, realize)
            except (RuntimeError, ValueError) as error:
                raise BuildError(f"its loops cannot be bound to threads: {summary(error, 200)}") from error
        return sch


def _bind_to_threads(sch: Any, realize: Any) -> None:
    axes = zip(realize.block.iter_vars, realize.iter_values, strict=True)
    in_order = set(
        find_all([value for axis, value in axes if axis.iter_type != tirx.IterVar.DataPar], tvm.ir.Var)
    )
    block = sch.get_sblock(realize.block.name_hint)
    loops = list(sch.get_loops(block))
    serial = [loop for loop in loops if sch.get(loop).loop_var in in_order]
    if spatial := [loop for loop in loops if loop not in serial]:
        sch.reorder(*spatial, *serial)
    else:
        spatial = [sch.add_unit_loop(loops[0] if loops else block)]
    blocks, threads = sch.split(sch.fuse(*spatial), [None, _THREADS])
    sch.bind(blocks, "blockIdx.x")
    sch.bind(threads, "threadIdx.x")
