"""Launches a few kernels of every CUDA family once, for compute-sanitizer to watch.

compute-sanitizer --tool memcheck --target-processes application-only python benchmarks/kernel_families.py
"""

import sys

import numpy as np

import metasched
from metasched import Kernel, Matmul
from metasched.hardware import resolve_target, usable_cpus
from metasched.runtime.arrays import NumpyArrays
from metasched.workers.builder_pool import BuilderPool

# Each choice here changes how a kernel synchronises or addresses memory.
TRAITS = (
    "swap",
    "pingpong",
    "skew",
    "staging",
    "promote",
    "lookahead",
    "ahead",
    "overlap",
    "long_k",
    "stream_k",
    "trim",
    "store_columns",
    "transpose",
    "transpose_on_load",
)
CLUSTERS = ("cluster_rows", "cluster_columns", "split_k", "global_split")
WORKLOADS = {
    "hopper": [
        Matmul(200, 136, 520, batch=80, dtype="bf16", layout="nt", epilogue="bias+gelu"),
        Matmul(640, 2560, 9216, dtype="bf16", layout="nt", epilogue="bias+relu"),
        Matmul(9, 1000, 2000, dtype="f16", layout="nt"),
        Matmul(255, 257, 251, dtype="f16", layout="tn", accumulate=True),
        Matmul(300, 300, 640, dtype="fp8", layout="nt"),
        Matmul(600, 136, 520, dtype="bf16", layout="nt", epilogue="add", min_m=70),
    ],
    "mma": [
        Matmul(130, 72, 200, dtype="f16", epilogue="mul", min_m=3),
        Matmul(130, 72, 200, dtype="fp8"),
        Matmul(65, 67, 69, dtype="f64", layout="tt"),
    ],
    "fma": [Matmul(260, 264, 100, layout="nt"), Matmul(65, 67, 69, layout="tt")],
    "gemv": [Matmul(3, 101, 2056, dtype="bf16", layout="nt", epilogue="bias", min_m=2)],
    "cuda_cores": [Matmul(65, 67, 69, dtype="int8", layout="nt")],
    "decode": [
        Matmul(19, 37, 416, dtype="bf16", layout="nt", epilogue="bias", weights="int4:g32", min_m=3),
        Matmul(1, 37, 395, dtype="f16", layout="nt", weights="fp8:b128"),
        Matmul(9, 37, 2064, dtype="bf16", layout="nt", weights="nvfp4"),
    ],
    "hopper_row_scaled": [Matmul(70, 150, 272, dtype="fp8", layout="nt", scaling="row", min_m=3)],
    "cuda_cores_quantized": [
        Matmul(7, 150, 272, dtype="fp8", layout="nt", scaling="block", min_m=3),
        Matmul(3, 37, 416, dtype="bf16", layout="nt", weights="mxfp4"),
    ],
}


def unlike_kernels(workload, target, space):
    """Candidates that each show a trait, or its absence, for the first time."""
    seen = set()
    for candidate in metasched.sample(workload, target, 60, spaces=[space]):
        traits = {(name, candidate.decisions.get(name, 0) > (name in CLUSTERS)) for name in TRAITS + CLUSTERS}
        if not traits <= seen:
            seen |= traits
            yield candidate.decisions


def main(spaces):
    target = resolve_target("cuda")
    with BuilderPool(usable_cpus()) as builders:
        builds = [
            (workload, decisions, builders.submit(workload, target, space, decisions))
            for space in spaces
            for workload in WORKLOADS[space]
            for decisions in unlike_kernels(workload, target, space)
        ]
        for workload, decisions, build in builds:
            kernel = Kernel.from_artifact(workload, target, build.result())
            operands = workload.at(workload.min_m or workload.m).operands
            arrays = {name: NumpyArrays().allocate(operand) for name, operand in operands.items()}
            for array in arrays.values():
                np.copyto(array, 1, casting="unsafe")
            print(kernel.name, {name: value for name, value in decisions.items() if value}, flush=True)
            kernel(arrays.pop("a"), arrays.pop("b"), out=arrays.pop("c"), **arrays)
    print(f"{len(builds)} kernels launched")


if __name__ == "__main__":
    main(sys.argv[1:] or list(WORKLOADS))
