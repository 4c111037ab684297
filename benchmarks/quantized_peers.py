"""Tunes the rows of suite_quantized.csv, and races each against other libraries' kernels for it.

python benchmarks/quantized_peers.py [--group "w4 decode" --group row ...] [--m 1 16] [--trials 64] [--db DB]

The peers are Humming for packed weights, and DeepGEMM and PyTorch's `_scaled_mm` for fp8. Each runs at the
best of its settings, on scales that already lie as it wants them. All sum in float32. Calls are timed in
context, over copies of the weights that together exceed the L2, and every result is checked.
"""

import argparse
import copy
import csv
import multiprocessing
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import torch
from in_context import ROTATED_BYTES, medians, samplers

import metasched
from metasched import Matmul, PackedWeight
from metasched.hardware import usable_cpus

# For each group: the peers of which the fastest counts, and the geometric mean and worst ratio to reach.
TARGETS = {
    "w4 decode": (["Humming"], 1.5, 1.2),
    "w4 batch": (["Humming"], 1.1, 0.95),
    "w4 prefill": (["Humming"], 1.0, 0.95),
    "formats": (["Humming"], 1.15, 0.9),
    "block small": (["DeepGEMM", "PyTorch"], 1.15, 0.95),
    "block large": (["DeepGEMM"], 0.98, 0.95),
    "row": (["PyTorch"], 1.2, 0.97),
}
HUMMING_FORMATS = {
    **{
        f"int4:g{size}": {"dtype": "uint4", "group_size": size, "has_zero_point": True}
        for size in (32, 64, 128)
    },
    "int8": {"dtype": "int8"},
    "fp8": {"dtype": "float8e4m3"},
    "fp8:b128": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}
BAND = 256  # rows of weights that are quantised, and then repeated, since that work is done on the host
FP8 = torch.float8_e4m3fn


def suite(groups, ms):
    with Path(__file__).with_name("suite_quantized.csv").open() as file:
        for row in csv.DictReader(file):
            group, sizes = row.pop("group"), [int(row.pop(name)) for name in "mnk"]
            if group in groups and sizes[0] in (ms or sizes[:1]):
                yield group, Matmul(*sizes, **{name: value for name, value in row.items() if value})


def draw(*shape, dtype):
    return torch.randn(*shape, device="cuda").to(dtype)


@cache
def quantized_band(name, k):
    packed = metasched.quantize(draw(BAND, k, dtype=torch.float32), name)
    return packed.data, packed.dequantize()


class PackedRow:
    """A contender is a function of the number of a copy of the weights."""

    peer_error = 0.2  # Humming rounds the weights again

    def __init__(self, workload, copies):
        n, k, dtype = workload.n, workload.k, getattr(torch, workload.dtype)
        data, values = (each.repeat(-(-n // BAND), 1) for each in quantized_band(workload.weights, k))
        self.workload, self.copies, self.x = workload, copies, draw(workload.m, k, dtype=dtype)
        self.data, self.values = data[: workload.operands["b"].rows], values[:n]
        self.expected = self.x.float() @ self.values.T
        self.out = self.expected.to(dtype)

    def ours(self, kernel):
        form, shape = self.workload.weights, self.values.shape
        weights = [PackedWeight(form, shape, self.data.clone()) for _ in range(self.copies)]
        return lambda index: kernel(self.x, weights[index], out=self.out)

    def peers(self):
        n, k = self.values.shape
        for padding in {(256, 128), (256, 128) if n % 256 == k % 128 == 0 else (1, 1)}:
            for pdl in (False, True):
                yield "Humming", partial(self._humming, padding, pdl)

    def _humming(self, padding, pdl):
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        form = dict(HUMMING_FORMATS[self.workload.weights])
        layer = HummingLayer(*self.values.shape, form, None, *padding, torch_dtype=self.x.dtype).cuda()
        layer.load_from_unquantized(self.values.to(self.x.dtype))
        layer.transform()
        # It would choose this kernel by itself, but only after compiling those for every other M.
        chosen = get_heuristics_config(layer.humming_config, shape_m=len(self.x)) | {"use_pdl": pdl}
        layers = [copy.copy(layer) for _ in range(self.copies)]
        for each in layers:
            each._parameters = copy.deepcopy(layer._parameters)
        return lambda index: layers[index](self.x, self.out, tuning_config=chosen)


class ScaledRow:
    peer_error = 0.01

    def __init__(self, workload, copies):
        self.by_block, self.x = workload.scaling == "block", draw(workload.m, workload.k, dtype=FP8)
        first = draw(workload.n, workload.k, dtype=FP8)
        # Each contender gets copies of its own. Loads marked evict-first would never push out another's.
        self.copied = lambda: [first.clone() for _ in range(copies)]
        self.of_x, self.of_w = (
            torch.rand(workload.operands[name].shape, device="cuda") for name in ("scale_a", "scale_b")
        )
        spread = self.of_x, self.of_w[:, None]
        if self.by_block:
            spread = [
                each.repeat_interleave(128, 1) for each in (self.of_x, self.of_w.repeat_interleave(128, 0))
            ]
        self.expected = (self.x.float() * spread[0]) @ (first.float() * spread[1]).T
        self.out = self.expected.bfloat16()

    def ours(self, kernel):
        weights = self.copied()
        scales = {"scale_a": self.of_x, "scale_b": self.of_w}
        return lambda index: kernel(self.x, weights[index], out=self.out, **scales)

    def peers(self):
        yield "PyTorch", self._pytorch
        for pdl in (False, True) if self.by_block else ():
            yield "DeepGEMM", partial(self._deep_gemm, pdl)

    def _pytorch(self):
        weights = self.copied()
        scales = (self.of_x.T.contiguous().T, self.of_w.T) if self.by_block else (self.of_x, self.of_w[None])
        return lambda index: torch._scaled_mm(self.x, weights[index].T, *scales, out_dtype=torch.bfloat16)

    def _deep_gemm(self, pdl):
        import deep_gemm

        left, weights = (self.x, self.of_x.T.contiguous().T), self.copied()

        def call(index):
            deep_gemm.set_pdl(pdl)
            deep_gemm.fp8_gemm_nt(left, (weights[index], self.of_w), self.out, compiled_dims="nk")
            return self.out

        return call


def row_of(workload, copies):
    return (PackedRow if workload.weights else ScaledRow)(workload, copies)


def checked(row, call, tolerance):
    row.out.fill_(float("nan"))
    error = float((call(0).float() - row.expected).norm() / row.expected.norm())
    assert error < tolerance, f"the result is off by {error:.2g}"
    return call


def working_peers(row):
    """A peer may refuse a shape at some of its settings."""
    for name, make in row.peers():
        try:
            yield name, checked(row, make(), row.peer_error)
        except Exception as error:
            print(f"  {name} is left out at one setting: {error!r:.300}", flush=True)


def compile_peers(workload):
    """They compile at their first call, and keep the result on disk."""
    list(working_peers(row_of(workload, 1)))


def peers_seconds(workload, kernels):
    """The kernels' times, and each peer's best."""
    row = row_of(workload, copies := max(2, -(-ROTATED_BYTES // workload.operands["b"].span_bytes)))
    ours, peers = [checked(row, row.ours(each), 0.01) for each in kernels], list(working_peers(row))
    calls, sets = ours + [call for _, call in peers], [(index,) for index in range(copies)]
    times = medians(samplers(calls, sets, "cuda", launches=16), rounds=15)
    best = {}
    for (name, _), seconds in zip(peers, times[len(ours) :], strict=True):
        best[name] = min(seconds, best.get(name, seconds))
    return times[: len(ours)], best


def main(options):
    start, rows, ratios = (
        time.monotonic(),
        list(suite(options.group or TARGETS, options.m)),
        defaultdict(list),
    )
    compiled = [workload for _, workload in rows if workload.scaling != "row"]
    with ProcessPoolExecutor(min(usable_cpus(), 12), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_peers, compiled))
    print(
        f"{torch.cuda.get_device_name()}; the peers compiled in {time.monotonic() - start:.0f} s", flush=True
    )
    with metasched.Tuner("cuda", options.db) as tuner:
        for group, workload in rows:
            best = tuner.tune(workload, trials=options.trials, time=options.time).best
            kernel = metasched.load(workload, "cuda", tuner.database, vendor=False)
            (ours,), peers = peers_seconds(workload, [kernel])
            counted = [peers[name] for name in TARGETS[group][0] if name in peers]
            ratios[group] += [min(counted) / ours] if counted else []
            times = (f"{name} {each * 1e6:.1f} us" for name, each in {best.space: ours, **peers}.items())
            ratio = f"{ratios[group][-1]:.3f}x" if counted else "no peer ran"
            print(group, workload, ratio, *times, sep=" | ", flush=True)
    print(
        f"\ngroup | rows | geometric mean (target) | worst (target); {time.monotonic() - start:.0f} s in all"
    )
    for group, found in ratios.items():
        _, mean, worst = TARGETS[group]
        figures = found and f"{statistics.geometric_mean(found):.3f} ({mean}) | {min(found):.3f} ({worst})"
        print(group, len(found), figures or "no peer ran", sep=" | ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--group", action="append", choices=TARGETS, help="all, unless some are named")
    parser.add_argument("--m", type=int, nargs="+", help="only the rows with these M")
    parser.add_argument("--trials", type=int, default=64, help="for each row, stored ones included")
    parser.add_argument("--time", default="8s", help="the longest search for one row")
    parser.add_argument("--db", default="quantized.db")
    main(parser.parse_args())
