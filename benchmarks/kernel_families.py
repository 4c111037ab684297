"""Launches a few kernels of every CUDA family once, for compute-sanitizer to watch.

compute-sanitizer --tool memcheck --target-processes application-only python benchmarks/kernel_families.py
"""

import sys

import numpy as np

import metasched
from metasched import Experts, GroupedMatmul, Kernel, Matmul
from metasched.hardware import resolve_target, usable_cpus
from metasched.kinds.grouped.routings import checked_routings, index_name
from metasched.runtime.arrays import NumpyArrays
from metasched.workers.builder_pool import BuilderPool
from metasched.workload.routed import Routed

# Each choice here changes how a kernel synchronises or addresses memory.
TRAITS = (
    "swap",
    "pingpong",
    "skew",
    "staging",
    "promote",
    "lookahead",
    "ahead",
    "stages",
    "direct",
    "gather",
    "down_prefetch",
    "overlap",
    "long_k",
    "stream_k",
    "trim",
    "store_columns",
    "transpose",
    "transpose_on_load",
    "spread",
    "interleave",
    "preload",
)
COUNTS = ("cluster_rows", "cluster_columns", "split_k", "global_split", "sum_sets")
WORKLOADS = {
    "hopper": [
        Matmul(200, 136, 520, batch=80, dtype="bf16", layout="nt", epilogue="bias+gelu"),
        Matmul(640, 2560, 9216, dtype="bf16", layout="nt", epilogue="bias+relu"),
        Matmul(9, 1000, 2000, dtype="f16", layout="nt"),
        Matmul(255, 257, 251, dtype="f16", layout="tn", accumulate=True),
        Matmul(300, 300, 640, dtype="fp8", layout="nt"),
        Matmul(404, 136, 200, dtype="f16", layout="nt"),
        Matmul(600, 136, 520, dtype="bf16", layout="nt", epilogue="add", min_m=70),
    ],
    "mma": [
        Matmul(130, 72, 200, dtype="f16", epilogue="mul", min_m=3),
        Matmul(130, 72, 200, dtype="fp8"),
        Matmul(65, 67, 69, dtype="f64", layout="tt"),
        Matmul(260, 1064, 300, dtype="f64"),
    ],
    "fma": [
        Matmul(260, 264, 100, layout="nt"),
        Matmul(260, 1064, 600, layout="nt"),
        Matmul(65, 67, 69, layout="tt"),
    ],
    "gemv": [
        Matmul(3, 101, 2056, dtype="bf16", layout="nt", epilogue="bias", min_m=2),
        Matmul(1, 77, 1624, dtype="f16", layout="nt", gate="silu", norm=1e-5, constant=True),
    ],
    "cuda_cores": [Matmul(65, 67, 69, dtype="int8", layout="nt")],
    "decode": [
        Matmul(19, 37, 416, dtype="bf16", layout="nt", epilogue="bias", weights="int4:g32", min_m=3),
        Matmul(1, 37, 395, dtype="f16", layout="nt", weights="fp8:b128"),
        Matmul(9, 37, 2064, dtype="bf16", layout="nt", weights="nvfp4"),
        Matmul(9, 37, 2176, dtype="bf16", layout="nt", weights="int4:g128", gate="silu", constant=True),
    ],
    "hopper_packed": [
        Matmul(300, 2100, 416, dtype="bf16", layout="nt", epilogue="bias", weights="int4:g32", min_m=70),
        Matmul(19, 36, 1419, dtype="f16", layout="nt", weights="fp8:b128"),
        Matmul(70, 1000, 2064, dtype="bf16", layout="nt", weights="nvfp4", gate="silu", constant=True),
    ],
    "hopper_unpacked": [Matmul(520, 37, 80, dtype="f16", layout="nt", weights="nvfp4")],
    "hopper_row_scaled": [Matmul(70, 150, 272, dtype="fp8", layout="nt", scaling="row", min_m=3)],
    "hopper_scaled": [
        Matmul(70, 1000, 2100, dtype="fp8", layout="nt", scaling="block", min_m=3),
        Matmul(30, 330, 784, dtype="fp8", layout="nt", scaling="block", gate="silu"),
    ],
    "hopper_rounded": [
        Matmul(300, 150, 395, dtype="bf16", layout="nt", weights="fp8:b128", scaling="block", min_m=3),
        Matmul(270, 150, 300, dtype="f16", layout="nt", weights="fp8", scaling="row"),
    ],
    "mma_scaled": [Matmul(70, 330, 1100, dtype="fp8", layout="nt", scaling="block", min_m=3)],
    "cuda_cores_quantized": [
        Matmul(7, 150, 272, dtype="fp8", layout="nt", scaling="block", min_m=3),
        Matmul(3, 37, 416, dtype="bf16", layout="nt", weights="mxfp4"),
    ],
    "hopper_grouped": [
        Experts(range(300, 401), 520, 200, 5, 2, "bf16"),
        Experts(9, 264, 72, 9, 3, "f16", "gpt-oss", layout="nn", interleaved=True, bias=True),
        GroupedMatmul(range(900, 1001), 203, 136, 5, "bf16"),
    ],
    "hopper_grouped_gradient": [GroupedMatmul(range(200, 301), 264, 136, 37, "bf16", layout="tn")],
    "hopper_grouped_packed": [
        Experts(40, 160, 96, 5, 2, "bf16", bias=True, weights="mxfp4"),
        GroupedMatmul(range(50, 61), 48, 200, 3, "f16", weights="fp8", scaling="row"),
    ],
    "hopper_grouped_scaled": [Experts(70, 384, 192, 3, 2, "bf16", weights="fp8:b128", scaling="block")],
    "hopper_grouped_fp8": [
        GroupedMatmul(range(90, 101), 136, 400, 3, "fp8", scaling="block"),
        GroupedMatmul(90, 131, 144, 3, "fp8", scaling="row"),
    ],
    "grouped_mma": [
        Experts(range(2, 4), 264, 72, 9, 3, "bf16", "gpt-oss", layout="nn", interleaved=True, bias=True),
        Experts(1, 384, 128, 9, 3, "f16", weights="fp8:b128", scaling="block"),
        Experts(range(300, 401), 96, 32, 5, 4, "bf16", weights="mxfp4"),
        GroupedMatmul(range(35, 51), 37, 200, 40, "f16"),
        GroupedMatmul(19, 150, 272, 3, "fp8", scaling="block"),
    ],
    "grouped_cuda_cores": [
        Experts(7, 19, 13, 3, 2, bias=True),
        GroupedMatmul(9, 37, 21, 3, "fp8", scaling="row"),
    ],
    "grouped_gradient": [
        GroupedMatmul(range(70, 91), 72, 136, 3, "bf16", layout="tn"),
        GroupedMatmul(30, 13, 37, 3, layout="tn"),
    ],
}


def unlike_kernels(workload, target, space):
    """Candidates that each show a trait, or its absence, for the first time."""
    seen = set()
    for candidate in metasched.sample(workload, target, 60, spaces=[space]):
        traits = {(name, candidate.decisions.get(name, 0) > (name in COUNTS)) for name in TRAITS + COUNTS}
        if not traits <= seen:
            seen |= traits
            yield candidate.decisions


def launch(kernel, workload):
    """On operands of ones, and with every routing of the checks if it takes one."""
    arrays = {name: NumpyArrays().allocate(operand) for name, operand in workload.operands.items()}
    for array in arrays.values():
        np.copyto(array, 1, casting="unsafe")
    routed = isinstance(workload, Routed)
    for index in [{index_name(workload): each} for _, each in checked_routings(workload)] if routed else [{}]:
        ways = {"position": {}, "keyword": {}, "out": {}}
        for name, array in (arrays | index).items():
            ways[workload.operands[name].passed_by][name] = array
        kernel(*ways["position"].values(), out=next(iter(ways["out"].values())), **ways["keyword"])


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
            print(kernel.name, {name: value for name, value in decisions.items() if value}, flush=True)
            launch(kernel, workload.at(workload.rows[0]))
    print(f"{len(builds)} kernels launched")


if __name__ == "__main__":
    main(sys.argv[1:] or list(WORKLOADS))
