import logging
from dataclasses import replace

import numpy as np
import pytest
import tir_functions as tir
import tvm
from stock_tuning import LLVM, split_rows, tune_tir
from tvm import relax, te, topi
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target as TvmTarget

import metasched
from metasched import Database, Matmul, NotTunedError, Status, Target
from metasched.compiler.builder import Builder
from metasched.kinds.function.spaces.space import tvm_target
from metasched.measure.runner import Runner
from metasched.meta_schedule import SQLDatabase
from metasched.records import Measurement
from metasched.spaces.base import trace_to_json
from metasched.target import generic_gpu
from metasched.workload import as_workload

HOPPER = TvmTarget({"kind": "cuda", "arch": "sm_90"})


def module_of(function):
    return ms.tune_context._normalize_mod(function)


def commit(adapter, function, device, target, seconds, seed=0):
    """A record of a kernel that the rules give for `device`."""
    (candidate,) = metasched.sample(function, device, 1, strategy="replay-trace", seed=seed)
    workload = adapter.commit_workload(module_of(function))
    adapter.commit_tuning_record(
        ms.database.TuningRecord(candidate.schedule.trace, workload, [seconds], target)
    )
    return candidate


def seconds_of(record):
    return record and float(record.run_secs[0].value)


def test_tune_tir_stores_unverified_records_and_evolves_from_them(db, tmp_path, cpu):
    function, adapter = tir.matmul(), SQLDatabase(db)
    assert not adapter.has_workload(module_of(function))
    tune_tir(
        function,
        tmp_path,
        adapter,
        4,
        ms.search_strategy.EvolutionarySearch(population_size=8, init_min_unmeasured=4, genetic_num_iters=1),
    )

    trials = adapter.database.trials(as_workload(function), cpu)
    assert [each.verdict for each in trials] == ["unverified"] * 4
    # Later ones are mutants of whichever ran fastest, and may lie outside the rules' space.
    assert [each.space for each in trials[:2]] == ["rules"] * 2
    assert adapter.database.best(as_workload(function), cpu) is None
    with pytest.raises(NotTunedError):
        metasched.load(function, cpu, db)

    again = SQLDatabase(db, LLVM)
    top = again.get_top_k(again.commit_workload(module_of(function)), 3)
    assert list(map(seconds_of, top)) == pytest.approx(sorted(each.seconds for each in trials)[:3])
    assert again.has_workload(module_of(function)) and len(again) == len(again.get_all_tuning_records()) == 4
    assert SQLDatabase(db, verified_only=True).query_schedule(module_of(function), LLVM, "main") is None

    schedule = ms.tir_integration.compile_tir(again, function, LLVM)
    assert trace_to_json(schedule.trace) == min(trials, key=lambda each: each.seconds).trace
    a, c = np.arange(256, dtype="float32").reshape(16, 16), tvm.runtime.empty((16, 16))
    tvm.compile(schedule.mod, LLVM)(tvm.runtime.tensor(a), tvm.runtime.tensor(a), c)
    np.testing.assert_array_equal(c.numpy(), a @ a)


@pytest.mark.parametrize(
    ("function", "space"), [(tir.row_sum(), split_rows), (tir.matmul(free_layout=True), None)]
)
def test_a_trace_from_another_space_is_rebuilt_from_its_record(db, tmp_path, cpu, function, space):
    adapter = tune_tir(function, tmp_path, SQLDatabase(db), 1, space=space)
    (record,) = adapter.database.trials()
    assert record.space == "recorded"
    runner = Runner(cpu)
    runner.prepare(record.workload)
    assert runner.screen(Builder().build(record.workload, cpu, record.space, record.decisions)).status == "ok"
    with pytest.raises(metasched.BuildError, match="hold no trace"):
        Builder().build(record.workload, cpu, record.space, {**record.decisions, "w0": 1})


def test_relax_applies_records_of_both_tuners(db, tmp_path, cpu):
    x, w = (relax.Var(name, relax.TensorType((16, 16), "float32")) for name in "xw")
    builder = relax.BlockBuilder()
    with builder.function("main", [x, w]):
        builder.emit_func_output(relax.op.nn.relu(relax.op.sum(relax.op.matmul(x, w), axis=1)))
    module = relax.transform.AnnotateTIROpPattern()(relax.transform.LegalizeOps()(builder.get()))

    tasks = {task.task_name: task for task in ms.relax_integration.extract_tasks(module, LLVM)}
    tune_tir(tasks["matmul"].dispatched[0], tmp_path, SQLDatabase(db), 2)
    # Under another name than Relax's.
    metasched.tune(module["sum"].with_attr("global_symbol", "mine"), cpu, "replay-trace", 1, db=db)

    def applied(adapter, target):
        with target, adapter:
            result = relax.transform.MetaScheduleApplyDatabase()(module)
        return result, {name for name in tasks if result[name].attrs.get("tirx.is_scheduled")}

    assert applied(SQLDatabase(db), HOPPER)[1] == set()
    assert applied(SQLDatabase(db, verified_only=True), LLVM)[1] == {"sum"}
    result, scheduled = applied(SQLDatabase(db), LLVM)
    assert scheduled == {"matmul", "sum"}
    best = Database(db).best_records()[0]
    expected = metasched.spaces.SPACES["rules"].replay(best.workload, cpu, best.decisions)
    tvm.ir.assert_structural_equal(result["sum"].body, expected.mod["main"].body, map_free_vars=True)

    a = np.arange(256, dtype="float32").reshape(16, 16) % 7 - 3
    machine = relax.VirtualMachine(tvm.compile(result, LLVM), tvm.cpu())
    found = machine["main"](tvm.runtime.tensor(a), tvm.runtime.tensor(a)).numpy()
    np.testing.assert_array_equal(found, np.maximum((a @ a).sum(1), 0))


def test_each_target_gets_its_own_records(db, cpu):
    function, adapter = tir.row_sum(), SQLDatabase(db)
    more_threads = replace(cpu, cores=cpu.cores + 1)
    other_cpu = TvmTarget({"kind": "llvm", "mcpu": "nehalem", "mtriple": "x86_64-linux-gnu", "num-cores": 4})
    commit(adapter, function, cpu, LLVM, 4.0)
    commit(adapter, function, more_threads, tvm_target(more_threads), 3.0)
    commit(adapter, function, cpu, other_cpu, 2.0)
    h200 = Target("cuda", "NVIDIA H200", "sm_90a", 132)
    commit(SQLDatabase(db, h200), function, generic_gpu("sm_90a"), HOPPER, 1.0)
    assert adapter.database.trials(target="H200")[0].seconds == 1.0

    ampere = TvmTarget({"kind": "cuda", "arch": "sm_80"})
    targets = [LLVM, TvmTarget("llvm"), tvm_target(more_threads), other_cpu, HOPPER, ampere, TvmTarget("c")]
    found = [adapter.query_tuning_record(module_of(function), target, "main") for target in targets]
    assert list(map(seconds_of, found)) == [4.0, 4.0, 3.0, 2.0, 1.0, None, None]
    workload = adapter.commit_workload(module_of(function))
    assert list(map(seconds_of, SQLDatabase(db, "cpu").get_top_k(workload, 9))) == [4.0]
    with other_cpu:
        assert list(map(seconds_of, SQLDatabase(db).get_top_k(workload, 9))) == [2.0]


def test_a_verified_kernel_goes_before_a_faster_claim(db, cpu):
    function, adapter = tir.row_sum(), SQLDatabase(db)
    for seed, seconds in enumerate([1.0, 2.0, 3.0]):
        commit(adapter, function, cpu, LLVM, seconds, seed)
    wrong, _, slow = adapter.database.trials()

    def answer():
        return seconds_of(adapter.query_tuning_record(module_of(function), LLVM, "main"))

    assert answer() == 1.0
    adapter.database.confirm(wrong.id, Measurement(Status.WRONG_RESULT, error="all zeros"))
    assert answer() == 2.0
    adapter.database.confirm(slow.id, Measurement(Status.OK, 5.0))
    assert answer() == 5.0


def test_a_failure_elsewhere_does_not_bar_the_kernel(db, cpu):
    adapter = SQLDatabase(db)
    adapter.database.add_trial(
        Matmul(1, 1, 1), cpu, "cpu_dot", {}, Measurement(Status.OK, 1), trace="", strategy=""
    )
    failed = commit(adapter, tir.row_sum(), cpu, LLVM, 1e10)
    assert adapter.query_tuning_record(module_of(tir.row_sum()), LLVM, "main") is None
    assert failed.key not in adapter.database.kernel_keys(as_workload(tir.row_sum()), cpu)
    assert len(adapter) == 1 and list(map(seconds_of, adapter.get_all_tuning_records())) == [1e10]


def test_a_function_that_cannot_be_stored_warns_once(db, caplog):
    module, adapter = module_of(tir.from_te(topi.exp, (te.var("n"),))), SQLDatabase(db)
    record = ms.database.TuningRecord(tvm.s_tir.Trace([], {}), adapter.commit_workload(module), [1.0], LLVM)
    with caplog.at_level(logging.WARNING, "metasched"):
        adapter.commit_tuning_record(record)
        adapter.commit_tuning_record(record)
    assert ["is dynamic" in message for message in caplog.messages] == [True]
    assert not adapter.has_workload(module) and adapter.query_schedule(module, LLVM, "main") is None
