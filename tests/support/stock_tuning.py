"""Real runs of TVM's MetaSchedule that start at once: no tensor intrinsics, and no worker processes."""

import logging
import sys
import types

import numpy as np
import pytest
import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from metasched.hardware import host_cpu
from metasched.kinds.function.spaces.space import tvm_target

LLVM = tvm_target(host_cpu())


@derived_object
class _Builder(ms.builder.PyBuilder):
    def __init__(self, built):
        self.built = built

    def build(self, inputs):
        first = len(self.built)
        plain = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)
        self.built += [tvm.tirx.build(plain(each.mod), each.target) for each in inputs]
        return [ms.builder.BuilderResult(str(number), None) for number in range(first, len(self.built))]


@derived_object
class _Done(ms.runner.PyRunnerFuture):
    def __init__(self, seconds):
        self.seconds = seconds

    def done(self):
        return True

    def result(self):
        return ms.runner.RunnerResult([self.seconds], None)


@derived_object
class _Runner(ms.runner.PyRunner):
    def __init__(self, built):
        self.built = built

    def run(self, inputs):
        return [_Done(self.time(self.built[int(each.artifact_path)], each.args_info)) for each in inputs]

    def time(self, module, arguments):
        tensors = [tvm.runtime.tensor(np.zeros(tuple(each.shape), str(each.dtype))) for each in arguments]
        return module.time_evaluator(module.entry_name, tvm.cpu(), number=3)(*tensors).mean


def tune_tir(function, folder, database, trials, strategy="replay-trace", space=None):
    built = []
    with pytest.MonkeyPatch.context() as patch:
        # TVM imports them for 20 s whenever it tunes, though the generic rules use none.
        patch.setitem(sys.modules, "tvm.s_tir.tensor_intrin", types.ModuleType("stub"))
        # Its set-up of log files fails on the handlers that pytest adds.
        patch.setattr(ms.tir_integration, "get_loggers_from_work_dir", lambda *_: [logging.getLogger("tvm")])
        return ms.tune_tir(
            function,
            LLVM,
            str(folder),
            trials,
            num_trials_per_iter=2,
            builder=_Builder(built),
            runner=_Runner(built),
            database=database,
            cost_model="random",
            measure_callbacks=[ms.measure_callback.AddToDatabase()],
            space=space or ms.space_generator.PostOrderApply(None, "llvm", "llvm", "llvm"),
            strategy=strategy,
            num_tuning_cores=1,
            seed=1,
        )


def split_rows(sch):
    """A design space that no rule generates."""
    rows = sch.get_loops(sch.get_child_blocks(sch.get_sblock("root"))[0])[0]
    sch.split(rows, sch.sample_perfect_tile(rows, 2))
