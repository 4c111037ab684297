"""Between MetaSchedule's tuning records and ours."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import tvm
import tvm_ffi
from tvm.s_tir import meta_schedule as ms

from metasched.errors import BuildError, InputError
from metasched.kinds.function.spaces import Recorded, Rules
from metasched.kinds.function.spaces.recorded import apply_trace
from metasched.kinds.function.wrapping import function_module
from metasched.meta_schedule.trials import FAILED_SECONDS, ForeignTrial
from metasched.records import Decisions, Measurement, Record, Status
from metasched.spaces.base import trace_to_json
from metasched.target import Target
from metasched.workload import Function
from metasched.workload.function import Use


def foreign_trial(
    workload: Function, target: Target, trace_json: str, times: Sequence[float]
) -> ForeignTrial:
    """Raises `BuildError` if the trace does not fit the function."""
    sch = apply_trace(function_module(workload), trace_json)
    trace = trace_to_json(sch.trace)
    if not times or not all(0 < seconds < FAILED_SECONDS for seconds in times):
        # Its builder often runs out of time, so a failure there must not take the kernel's place here.
        failure = Measurement(Status.RUN_ERROR, error="MetaSchedule did not build, run or time it")
        decisions = {**Recorded.decisions(trace), "failed": 1}
        return ForeignTrial(workload, target, Recorded.name, decisions, failure, trace)
    method = f"MetaSchedule's runner: mean of {len(times)}"
    measurement = Measurement(Status.OK, statistics.fmean(times), method=method)
    if (ours := _as_one_of_ours(workload, target, sch)) is not None:
        return ForeignTrial(workload, target, Rules.name, ours, measurement, trace)
    return ForeignTrial(workload, target, Recorded.name, Recorded.decisions(trace), measurement, trace)


def _as_one_of_ours(workload: Function, target: Target, sch: Any) -> Decisions | None:
    """The decisions that give this very kernel, so that it is one kernel whichever tuner tries it."""
    rules = Rules()
    with suppress(InputError):
        for design in rules.designs(workload, target):
            # Reading another sketch's decisions off the trace fails in many ways.
            with suppress(BuildError, IndexError, TypeError, ValueError):
                decisions = design.decisions_of(sch)
                if tvm_ffi.structural_equal(rules.replay(workload, target, decisions).mod, sch.mod):
                    return decisions
    return None


def tuning_record(record: Record, target: Any, like: Any = None) -> Any:
    """With the attributes of the module `like`, or TVM would take it for the record of another function."""
    workload = cast(Function, record.workload)
    module = function_module(workload)
    trace = apply_trace(module, record.trace).trace
    if like is not None:
        (theirs,), ours = like.functions.values(), module["main"]
        function = tvm.tirx.PrimFunc(ours.params, ours.body, theirs.ret_type, theirs.attrs)
        module = tvm.IRModule({"main": function}, attrs=like.attrs)
    buffers = [each for each in workload.parameters if each.use is not Use.SCALAR]
    arguments = [ms.arg_info.TensorInfo(each.dtype, each.shape) for each in buffers]
    seconds = record.seconds if record.status is Status.OK and record.seconds else FAILED_SECONDS
    return ms.database.TuningRecord(trace, ms.database.Workload(module), [seconds], target, arguments)
