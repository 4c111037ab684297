"""Lets TVM schedule a block such as `y[i] = y[i] + x[i]`."""

from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from metasched.kinds.function.accesses import find_all


def hide_own_reads(sch: Any) -> None:
    """TVM will not run a block in parallel that reads what it writes, even where no two steps meet."""
    for block in find_all(sch.mod["main"].body, s_tir.SBlock):
        if len(block.writes) != 1 or not _one_element_a_step(block, written := block.writes[0]):
            continue
        own = [place for place, read in enumerate(block.reads) if read.source.same_as(written.source)]
        if own and all(tvm_ffi.structural_equal(block.reads[place], written) for place in own):
            sch.unsafe_hide_buffer_access(sch.get_sblock(block.name_hint), "read", own)


def _one_element_a_step(block: Any, written: Any) -> bool:
    single = all(isinstance(each.extent, tirx.IntImm) and each.extent.value == 1 for each in written.region)
    return single and all(
        axis.iter_type == tirx.IterVar.DataPar and any(each.min.same_as(axis.var) for each in written.region)
        for axis in block.iter_vars
    )
