"""The space that TVM's schedule rules generate for a function, with TVM's postprocessors."""

import functools
import math
import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from metasched.errors import BuildError, InputError, summary
from metasched.kinds.function.spaces.in_place import hide_own_reads
from metasched.kinds.function.spaces.sampled import Sampled, name_samples, read_samples
from metasched.kinds.function.spaces.space import FunctionSpace, tvm_target
from metasched.kinds.function.wrapping import function_module
from metasched.records import Decisions
from metasched.spaces.base import UNCOUNTED, DesignSpace, Sketch
from metasched.target import Target
from metasched.workload import Function

# On a CPU, nearly every candidate passes the postprocessors unless none does.
_PROBES = 8


@dataclass(frozen=True)
class RuleDesign(DesignSpace):
    """Its sketch lists the plain choices only. Tiles and locations have too many values, or none to list."""

    samples: tuple[Sampled, ...]

    @property
    def size(self) -> int:
        return self.sketch.size if len(self.sketch.choices) == len(self.samples) else UNCOUNTED

    def decisions_of(self, sch: Any) -> Decisions:
        return dict(sorted({**self.sketch.fixed, **read_samples(self.samples, sch.trace)}.items()))

    def decided(self, decisions: Decisions) -> Any:
        chosen = {each.instruction: each.decision(decisions) for each in self.samples}
        return s_tir.Trace(self.trace.insts, chosen)

    def decided_evenly(self, chance: random.Random) -> Any:
        return s_tir.Trace(self.trace.insts, {})  # the rules favour no value


class Rules(FunctionSpace):
    name = "rules"

    def share(self, workload: Any, target: Target) -> float:
        return float(self.suits(workload))

    def designs(self, workload: Any, target: Target) -> list[DesignSpace]:
        return list(_generate(workload, target)[0])

    def sketches(self, workload: Any, target: Target) -> list[Sketch]:
        return [design.sketch for design in self.designs(workload, target)]

    def postprocess(self, sch: Any, workload: Any, target: Target) -> bool:
        return _postprocess(sch, workload, _generate(workload, target)[1])

    def replay(self, workload: Function, target: Target, decisions: Decisions) -> Any:
        designs = self.designs(workload, target)
        sch = s_tir.Schedule(function_module(workload), seed=1, error_render_level="fast")
        try:
            design = dict(enumerate(designs))[decisions["sketch"]]
            design.decided(decisions).apply_to_schedule(sch, remove_postproc=True)
            # TVM replaces a decision that does not fit, and says nothing.
            faithful = design.decisions_of(sch) == decisions
            sch.enter_postproc()
            if faithful and self.postprocess(sch, workload, target):
                return sch
        except (KeyError, RuntimeError, ValueError) as error:
            raise BuildError(f"TVM's rules cannot follow these decisions: {summary(error, 200)}") from error
        raise BuildError("TVM's rules reject these decisions")

    def features(self, workload: Any, target: Target, decisions: Decisions) -> dict[str, float]:
        """The size of each level of tiles, over all loops that are tiled alike: threads, say."""
        sizes: dict[str, float] = defaultdict(float)
        for each in _generate(workload, target)[0][decisions["sketch"]].samples:
            if each.kind == "tile":
                for level, name in enumerate(each.names):
                    sizes[f"level_{level}_of_{len(each.names)}"] += math.log2(decisions[name])
        return dict(sizes)


@functools.lru_cache(maxsize=16)
def _generate(workload: Function, target: Target) -> tuple[list[RuleDesign], list[Any]]:
    kind = "llvm" if target.kind == "cpu" else "cuda"
    # A kernel takes its weights as they are stored, so their layout is not for the search to change.
    postprocessors = [p for p in ms.Postproc.create(kind) if not isinstance(p, ms.postproc.RewriteLayout)]
    generator = ms.space_generator.PostOrderApply(
        sch_rules=list(ms.ScheduleRule.create(kind)), postprocs=postprocessors, mutator_probs={}
    )
    start = s_tir.Schedule(function_module(workload), error_render_level="fast")
    try:
        hide_own_reads(start)
        _initialize(generator, start.mod, tvm_target(target))
        traces = [
            s_tir.Trace([*start.trace.insts, *sch.trace.simplified(True).insts], {})
            for sch in generator.generate_design_space(start.mod)
        ]
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"TVM's rules cannot schedule {workload} for {target.kind}: {summary(error, 300)}"
        ) from error
    if target.kind == "cpu" and not any(_can_pass(each, workload, postprocessors) for each in traces):
        # A running sum, say, has no loop that may be parallel. The function as it stands is then the kernel.
        traces, postprocessors = [s_tir.Trace([], {})], []
    return [_design(number, trace, 1 / len(traces)) for number, trace in enumerate(traces)], postprocessors


def _postprocess(sch: Any, workload: Function, postprocessors: list[Any]) -> bool:
    if not workload.repeatable:
        hide_own_reads(sch)  # again, because inlining into a block uncovers them
    return all(postprocessor.apply(sch) for postprocessor in postprocessors)


def _can_pass(trace: Any, workload: Function, postprocessors: list[Any]) -> bool:
    for seed in random.Random(0).sample(range(1, 2**31), _PROBES):
        sch = s_tir.Schedule(function_module(workload), seed=seed, error_render_level="none")
        with suppress(RuntimeError, ValueError):
            trace.apply_to_schedule(sch, remove_postproc=True)
            sch.enter_postproc()
            if _postprocess(sch, workload, postprocessors):
                return True
    return False


def _initialize(generator: Any, module: Any, target: Any) -> None:
    """`ms.TuneContext` would first import every tensor intrinsic, which takes 20 s. These rules use none."""
    threads, seed = 1, 1
    create = tvm.get_global_func("s_tir.meta_schedule.TuneContext")
    context = create(module, target, generator, None, "main", threads, seed, lambda *_: None)
    tvm.get_global_func("s_tir.meta_schedule.TuneContextInitialize")(context)


def _design(number: int, trace: Any, weight: float) -> RuleDesign:
    samples = name_samples(trace)
    choices = {each.names[0]: dict.fromkeys(each.options, 1.0) for each in samples if each.kind == "choice"}
    return RuleDesign(Rules(), Sketch({"sketch": number}, choices), trace, weight, samples)
