import json
import threading
from dataclasses import replace

import pytest
import tvm
import tvm_ffi
from tvm import s_tir

from metasched import InputError, LifecycleError, Matmul, Status
from metasched.records import Measurement
from metasched.spaces import Sketch, Space, matmul_module
from metasched.spaces.base import read_decisions, trace_to_json
from metasched.strategies import STRATEGIES, ReplayTrace, TuneContext
from metasched.target import generic_gpu
from metasched.tuning.options import STRATEGY_NAMES

WORKLOAD = Matmul(96, 80, 72)
HOPPER = generic_gpu("sm_90a")


class Dice(Space):
    """Twelve kernels, of which one is drawn a million times less often."""

    name = "dice"

    def share(self, workload, target):
        return 1

    def sketches(self, workload, target):
        return [
            Sketch({"die": die}, {"pips": {1: 1e-6 if die else 1, **dict.fromkeys(range(2, 7), 1)}})
            for die in (0, 1)
        ]

    def lower(self, workload, target, decisions, name):
        raise NotImplementedError


def started(context, max_trials, trials_per_iter, **options):
    strategy = ReplayTrace()
    strategy.initialize(context)
    strategy.pre_tuning(max_trials, trials_per_iter, **options)
    return strategy


def notify(strategy, candidates):
    strategy.notify_runner_results(candidates, [Measurement(Status.OK, 1.0)] * len(candidates))


def keys(strategy):
    found = []
    while (batch := strategy.generate_measure_candidates()) is not None:
        notify(strategy, batch)
        found += [candidate.key for candidate in batch]
    return found


@pytest.fixture(scope="module")
def context(cpu):
    return TuneContext.create(WORKLOAD, cpu)


@pytest.fixture(scope="module")
def dice(cpu):
    return TuneContext.create(WORKLOAD, cpu, [Dice()])


def test_only_results_advance_the_window(context):
    strategy, windows = started(context, 7, 3), []
    while (batch := strategy.generate_measure_candidates()) is not None:
        assert strategy.generate_measure_candidates() == batch
        windows.append((strategy.window, len(batch)))
        notify(strategy, batch)
    assert windows == [(range(3), 3), (range(3, 6), 3), (range(6, 7), 1)]


def test_calls_out_of_order(context):
    strategy = ReplayTrace()

    def refuses(call, message):
        with pytest.raises(LifecycleError, match=message):
            call()

    refuses(lambda: strategy.pre_tuning(4, 2), "before initialize")
    strategy.initialize(context)
    for call in (strategy.generate_measure_candidates, strategy.post_tuning, lambda: notify(strategy, [])):
        refuses(call, "before pre_tuning")
    strategy.pre_tuning(4, 2)
    refuses(lambda: strategy.pre_tuning(4, 2), "twice")
    refuses(lambda: strategy.initialize(context), "during a search")
    refuses(lambda: notify(strategy, []), "before generate")
    batch = strategy.generate_measure_candidates()
    with pytest.raises(InputError, match="0 results were given for 2"):
        strategy.notify_runner_results(batch, [])
    notify(strategy, batch)
    refuses(lambda: notify(strategy, batch), "before generate")
    strategy.post_tuning()
    refuses(strategy.generate_measure_candidates, "after post_tuning")


def test_clone_keeps_settings_and_no_state(context):
    strategy = ReplayTrace(max_fail_count=7)
    strategy.initialize(context)
    strategy.pre_tuning(4, 2)
    clone = strategy.clone()
    assert clone.max_fail_count == 7
    with pytest.raises(LifecycleError, match="before initialize"):
        clone.pre_tuning(4, 2)


@pytest.mark.parametrize("which", ["context", "dice"])
def test_a_seed_gives_the_same_candidates_however_they_are_drawn(which, request):
    context = request.getfixturevalue(which)
    expected = keys(started(context, 10, 10))
    assert len(set(expected)) == 10
    for threads, batch in ((2, 10), (5, 3), (16, 1)):
        assert keys(started(replace(context, threads=threads), 10, batch)) == expected
    assert keys(started(context, 6, 4, known=expected[:4], first_slot=4)) == expected[4:]
    assert keys(started(replace(context, seed=1), 10, 10)) != expected


def test_a_small_space_is_used_up_and_stored_kernels_are_skipped(dice):
    everything = keys(started(dice, 100, 5))
    assert len(everything) == len(set(everything)) == 12
    assert set(keys(started(dice, 100, 5, known=everything[:9]))) == set(everything[9:])


def test_slots_retry_up_to_the_limit_and_then_stay_empty(context):
    calls = []

    def refuse(candidate):
        calls.append(candidate)
        if len(calls) % 2:
            raise RuntimeError("as TVM's postprocessors do")
        return False

    strategy = ReplayTrace(max_fail_count=3)
    strategy.initialize(replace(context, postprocessors=[refuse]))
    strategy.pre_tuning(4, 4)
    assert strategy.generate_measure_candidates() == []
    assert len(calls) == 4 * 3


def test_postprocessors_filter_in_worker_threads(dice):
    threads, both = set(), threading.Barrier(2, timeout=60)

    def even(candidate):
        if threading.current_thread() not in {threading.main_thread(), *threads}:
            threads.add(threading.current_thread())
            both.wait()
        return candidate.decisions["pips"] % 2 == 0

    batch = started(replace(dice, threads=2, postprocessors=[even]), 12, 12).generate_measure_candidates()
    assert sorted(candidate.decisions["pips"] for candidate in batch) == [2, 2, 4, 4, 6, 6]
    assert len(threads) == 2


@pytest.mark.parametrize("space", ["cpu_packed", "cuda_cores", "hopper"])
def test_trace_decisions_and_rebuilt_kernel_agree(space, cpu):
    workload, target = Matmul(100, 72, 88, dtype="f16"), cpu if space == "cpu_packed" else HOPPER
    pristine = tvm.ir.save_json(matmul_module(workload))
    for candidate in started(
        TuneContext.create(workload, target, [space], 2), 6, 6
    ).generate_measure_candidates():
        replayed = s_tir.Schedule(matmul_module(workload))
        s_tir.Trace.apply_json_to_schedule(json.loads(trace_to_json(candidate.schedule.trace)), replayed)
        assert read_decisions(replayed) == candidate.decisions
        rebuilt = candidate.space.scheduled(workload, target, candidate.decisions)
        assert tvm_ffi.structural_equal(
            rebuilt.body.block.body, replayed.mod["main"].body.block.body, map_free_vars=True
        )
    assert tvm.ir.save_json(matmul_module(workload)) == pristine


def test_the_names_that_options_check_are_the_strategies():
    assert list(STRATEGIES) == list(STRATEGY_NAMES)
