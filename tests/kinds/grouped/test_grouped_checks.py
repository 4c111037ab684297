"""Faults that must lose, baselines that must pass, and searches of the real spaces."""

import itertools
from contextlib import closing, nullcontext

import ml_dtypes
import numpy as np
import pytest
from host_gpu import host_gpu

import metasched
from metasched import Experts, GroupedMatmul, Status, Tuner
from metasched.baselines import baselines_of
from metasched.baselines.numpy_matmul import array_at
from metasched.kinds.grouped import library
from metasched.kinds.grouped.spaces.cpu import CpuGroupedDot
from metasched.measure.harness import open_harness
from metasched.records import Timing

LAYER, GROUPED = Experts(24, 512, 40, 4, 2, "bf16"), GroupedMatmul(70, 8, 512, 4)
ROUNDED = Experts(16, 256, 128, 2, 2, "bf16", weights="fp8:b128", scaling="block")


class Planted:
    """Plain NumPy, one row at a time, with at most one fault."""

    name, workspace_bytes = "planted", 0

    def __init__(self, workload, fault):
        self.workload, self.fault, self.routings = workload, fault, set()

    def bind(self, addresses, stream=0):
        arrays = {
            name: array_at(addresses[name], each).reshape(each.shape)
            for name, each in self.workload.operands.items()
        }
        return lambda: (self.layer if self.workload is LAYER else self.grouped)(**arrays)

    def product(self, matrix, row):
        terms = matrix.astype(np.float32) * row.astype(np.float32)
        if self.fault == "narrow sums":
            return np.add.accumulate(terms.astype(ml_dtypes.bfloat16), axis=1)[:, -1].astype(np.float32)
        return terms[:, : -1 if self.fault == "last k" else None].sum(axis=1)

    def skips(self, place, count):
        return {"row 65": place == 64 and count == 65, "long runs": place >= 40}.get(self.fault)

    def layer(self, x, gate_up, down, ids, routing_weights, y):
        self.routings.add(ids.tobytes())
        ids = {"clamped ids": ids.clip(0, 3), "32-bit ids": ids.astype(np.int32)}.get(self.fault, ids)
        total = np.zeros(y.shape)
        for expert in range(4):
            for place, (token, choice) in enumerate(routed := np.argwhere(ids == expert)):
                gate, up = self.product(gate_up[expert], x[token]).reshape(2, -1)
                gate, up = (up, gate) if self.fault == "swapped halves" else (gate, up)
                hidden = (gate / (1 + np.exp(-gate)) * up).astype(x.dtype)  # as tensor cores would need
                share = routing_weights[token, 0 if self.fault == "first weight" else choice]
                total[token] += (
                    0 if self.skips(place, len(routed)) else share * self.product(down[expert], hidden)
                )
        written = ((ids >= 0) & (ids < 4)).any(axis=1) | (self.fault != "unrouted tokens unwritten")
        y[written] = total[written]

    def grouped(self, a, b, ends, c):
        self.routings.add(ends.tobytes())
        c[ends[-1] if self.fault == "unrouted rows unwritten" else len(c) :] = np.nan
        c[: ends[-1] if self.fault == "unrouted rows unwritten" else None] = 0
        first, group = 0, 0
        for end in ends.clip(0, len(c)):
            for row in range(first, end):
                c[row] = 0 if self.skips(row - first, end - first) else self.product(b[group], a[row])
            group += end > first or self.fault != "empty groups uncounted"
            first = end if self.fault == "trusts the order" else max(first, end)
        if self.fault == "trusts the last end" and ends.max() > len(c):
            np.lib.stride_tricks.as_strided(c, (len(c) + 1, 1), c.strides)[-1] = 0
        if self.fault == "unsteady" and len(self.routings) > 1:
            c[...] = np.nextafter(c, np.float32(0))


@pytest.fixture(scope="module", params=["cpu", "host gpu"])
def device(request, cpu, tmp_path_factory):
    with (
        nullcontext(cpu) if request.param == "cpu" else host_gpu(tmp_path_factory.mktemp("kernels")) as found
    ):
        yield found


@pytest.fixture(scope="module")
def harnesses(device):
    with closing(open_harness(LAYER, device)) as layer, closing(open_harness(GROUPED, device)) as grouped:
        yield {LAYER: layer, GROUPED: grouped}


def first_fault(harness, executable):
    return next(filter(None, (harness.check(executable, case).fault for case in harness.cases)), None)


@pytest.mark.parametrize(
    ("workload", "fault", "caught_by"),
    [
        *itertools.product([LAYER, GROUPED], ["last k"], ["uniform routing"]),
        *itertools.product([LAYER, GROUPED], ["narrow sums"], ["wrong element"]),
        *itertools.product([LAYER, GROUPED], ["long runs"], ["every row in the last group"]),
        (LAYER, "swapped halves", "uniform routing"),
        (LAYER, "first weight", "uniform routing"),
        (LAYER, "clamped ids", "no row in any group"),
        (LAYER, "32-bit ids", "ids outside the experts"),
        (LAYER, "unrouted tokens unwritten", "no row in any group"),
        (GROUPED, "row 65", "groups of 65 rows"),
        (GROUPED, "empty groups uncounted", "last group"),
        (GROUPED, "unrouted rows unwritten", "no row in any group"),
        (GROUPED, "trusts the order", "ends that fall"),
        (GROUPED, "trusts the last end", "bytes outside the output"),
    ],
    ids=lambda value: getattr(value, "kind", value),
)
def test_planted_faults_are_caught(harnesses, workload, fault, caught_by):
    assert caught_by in first_fault(harnesses[workload], Planted(workload, fault))


@pytest.mark.parametrize("workload", [LAYER, GROUPED], ids=str)
def test_a_sound_kernel_passes_and_is_timed_on_many_routings(harnesses, workload):
    harness, sound = harnesses[workload], Planted(workload, None)
    assert first_fault(harness, sound) is None
    sound.routings.clear()
    timer = harness.timer(sound, 1e-6, Timing.IN_CONTEXT)
    assert all(timer.sample() > 0 for _ in range(3)) and len(sound.routings) == 4
    assert "4 routings" in timer.method and harness.check_after_timing().fault is None


def test_bits_that_change_are_a_fault(harnesses):
    harness, unsteady = harnesses[GROUPED], Planted(GROUPED, "unsteady")
    assert harness.check(unsteady, harness.cases[-1]).fault is None
    unsteady.routings.add(b"")
    harness.timer(unsteady, 1e-6, Timing.BACK_TO_BACK)
    assert "other bits" in harness.check_after_timing().fault


@pytest.mark.parametrize(
    "workload",
    [
        *(GroupedMatmul(range(1, 12), 9, 20, 3, layout=layout) for layout in ("nt", "nn", "tn")),
        *(Experts(5, 16, 8, 3, 2, activation=name) for name in ("silu", "gelu", "gelu_tanh")),
        Experts(range(1, 6), 16, 8, 3, 2, activation="gpt-oss", layout="nn", interleaved=True, bias=True),
        Experts(3, 32, 32, 3, 2, "bf16", weights="nvfp4"),
        ROUNDED,
        GroupedMatmul(5, 130, 140, 2, "fp8", scaling="block"),
    ],
    ids=str,
)
def test_the_libraries_agree_with_the_reference(workload, cpu):
    baselines = baselines_of(workload)
    with closing(open_harness(workload, cpu)) as harness:
        for call in filter(None, [*baselines.default_calls(workload, cpu), baselines.pytorch_call(workload)]):
            assert first_fault(harness, baselines.load(call, workload, cpu)) is None, call


@pytest.mark.parametrize("skipped", [ROUNDED.hidden, ROUNDED.inner])
def test_activations_must_be_rounded_before_both_products(skipped, device, monkeypatch):
    rounded = library.rounded_activations
    monkeypatch.setattr(
        library, "rounded_activations", lambda x, how: x if x.shape[1] == skipped else rounded(x, how)
    )
    # The second rounding is the harder one to tell from noise, and takes many elements.
    with closing(open_harness(workload := ROUNDED.at(64), device)) as harness:
        assert "wrong element" in first_fault(
            harness, library.EachGroup("", workload, library.NumpyLibrary())
        )


def test_a_range_is_searched_by_both_strategies_and_loaded_from_its_buckets(cpu, db):
    whole = Experts(range(2, 25), 16, 8, 4, 2, routing="skew:1")
    first, second = metasched.buckets(whole)
    assert {each.space.name for each in metasched.sample(first, cpu, 4)} == {CpuGroupedDot.name}
    with Tuner(cpu, db) as tuner:
        assert tuner.tune(first, "replay-trace", trials=1).speedups_by_m.keys() >= {2, 8, 16}
        tuner.tune(second, "evolutionary", trials=2)
        assert [each.status for each in tuner.database.trials(second)] == [Status.OK] * 2
    kernel = metasched.load(whole, cpu, db, vendor=False)
    with closing(open_harness(whole, cpu)) as harness:
        assert first_fault(harness, kernel.executable) is None
