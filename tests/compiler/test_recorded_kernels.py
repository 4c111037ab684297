"""Stored records keep their keys, and their decisions keep giving the same kernel.

A database holds decisions, not code, so a change to the generated source would change what a stored time
was measured on. To cover a new decision or field, run `PYTHONPATH=tests/support python` on this file. It
appends kernels for the traits that no entry has yet, and never rewrites an entry.
"""

import hashlib
import itertools
import json
import random
import re
import shutil
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from unittest import mock

import pytest
import tir_functions
import tvm
from drawing import CPU_SPACES, GPU_SPACES, draw_kernels, draw_workload
from folders import DATA
from quantized import WEIGHT_FORMATS, ragged_k

import metasched
from metasched import Database, Experts, GroupedMatmul, Matmul, Status, Target
from metasched.compiler.builder import Builder
from metasched.records import Measurement
from metasched.spaces import SPACES
from metasched.target import generic_gpu
from metasched.workload import as_workload, workload_from_description
from metasched.workload.formats import format_of

RECORDED = DATA / "recorded_kernels.jsonl"
GPUS = {arch: generic_gpu(arch) for arch in ("sm_75", "sm_80", "sm_89", "sm_90a", "sm_120")}
# By LLVM's name for the processor.
CPUS = {
    "haswell": Target("cpu", "haswell", "avx2", 4, 512 << 10, vector_bytes=32, vector_registers=16),
    "znver4": Target("cpu", "znver4", "avx512", 8, 1 << 20, vector_bytes=64, vector_registers=32),
}
TARGETS = GPUS | CPUS
LAUNCH_FIELDS = ("kernel", "arguments", "grid", "block", "cluster", "shared_bytes", "dependent")
MAP_FIELDS = (
    *("buffer", "offset", "element_type", "extents", "strides", "box"),
    *("swizzle_bytes", "l2_promotion_bytes", "run_time_rows"),
)
ENTRIES = [json.loads(line) for line in RECORDED.read_text().splitlines()]


def workload_of(entry):
    if "routed" in entry:
        return workload_from_description(entry["routed"])
    if "function" not in entry:
        return Matmul(**entry["matmul"])
    found = getattr(tir_functions, entry["function"])
    return as_workload(found if isinstance(found, tvm.ir.BaseFunc) else found())


@contextmanager
def source_only(processor):
    """Builds stop at the source, and LLVM compiles for `processor` whatever this machine has."""
    create = tvm.target.Target.__init__

    def pinned(self, config, *rest, **options):
        if isinstance(config, dict) and config.get("kind") == "llvm":
            config = {**config, "mcpu": processor, "mtriple": "x86_64-pc-linux-gnu"}
        create(self, config, *rest, **options)

    with (
        mock.patch.object(tvm.target.Target, "__init__", pinned),
        mock.patch("metasched.compiler.cuda.compile_cubin", return_value=(b"", "")),
        mock.patch.object(shutil, "which", return_value=None),  # no linker
    ):
        yield


def sha(text):
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def generated(entry):
    with source_only(entry["target"] if entry["target"] in CPUS else "haswell"):
        artifact = Builder().build(
            workload_of(entry), TARGETS[entry["target"]], entry["space"], entry["decisions"]
        )
    launches = [[getattr(launch, name) for name in LAUNCH_FIELDS] for launch in artifact.launches]
    maps = {key: [getattr(each, name) for name in MAP_FIELDS] for key, each in artifact.tensor_maps.items()}
    return {
        "kernel": artifact.name,
        # TVM names LLVM's aliasing metadata after addresses in its own process.
        "source": sha(re.sub(r'!"0x[0-9a-f]+', '!"', artifact.source)),
        "launches": sha(json.dumps([launches, maps, artifact.workspace_bytes])),
    }


def stored_keys(entries, path):
    """The keys as a database file holds them, with each workload's two names."""
    with Database(path) as database:
        records = [
            database.add_trial(
                *(workload_of(entry), TARGETS[entry["target"]], entry["space"], entry["decisions"]),
                Measurement(Status.OK, 1.0),
                trace="[]",
                strategy="test",
            )
            for entry in entries
        ]
    query = """SELECT workloads.key, targets.key, kernel_key FROM trials
        JOIN workloads ON workloads.id = workload_id JOIN targets ON targets.id = target_id
        WHERE trials.id = ?"""
    with closing(sqlite3.connect(path)) as connection:
        keys = [connection.execute(query, [record.id]).fetchone() for record in records]
    return [
        [record.workload.name, str(record.workload), *(key[:20] for key in found)]
        for record, found in zip(records, keys, strict=True)
    ]


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry["generated"]["kernel"])
def test_decisions_give_the_recorded_kernel(entry):
    assert generated(entry) == entry["generated"]


def test_keys_and_names_are_as_recorded(db):
    assert stored_keys(ENTRIES, db) == [entry["keys"] for entry in ENTRIES]


def test_every_space_of_a_recorded_workload_is_recorded():
    workloads = set(map(workload_of, ENTRIES))
    suited = {name for name, space in SPACES.items() if any(map(space.suits, workloads))}
    assert {entry["space"] for entry in ENTRIES} == suited


# The rest records new entries.

FUNCTIONS = ("row_sum", "matmul", "softmax", "embedding", "axpy", "log_and_root")
LARGE = [
    Matmul(4096, 4096, 4096, dtype="bf16", layout="nt"),
    Matmul(3000, 5000, 1024, dtype="f16", epilogue="bias+relu", min_m=1025),
    Matmul(4096, 7168, 2048, dtype="fp8", layout="nt"),
    Matmul(16, 4096, 14336, dtype="bf16", layout="nt", min_m=1),
    Matmul(2, 28672, 4096, dtype="bf16", layout="nt"),
    Matmul(2048, 2048, 2048, layout="nt"),
    Matmul(2048, 2048, 2048, dtype="f64", layout="tn"),
    Matmul(400, 512, 8192, dtype="bf16", layout="nt", epilogue="bias+gelu"),
    Matmul(46401, 46403, 1100, dtype="f16"),
]
# These decisions choose between pieces of code, so every pair of them is recorded together.
BRANCHING = {
    *("swap", "pingpong", "split_k", "cluster_rows", "cluster_columns", "staging", "promote", "skew"),
    *("lookahead", "overlap", "long_k", "transpose", "pack_rows", "pack_columns"),
    *("stream_k", "global_split", "store_columns", "trim", "lean_epilogue", "transpose_on_load"),
    *("spread", "sum_sets"),
}


def traits(entry):
    """What an entry exercises."""
    space = entry["space"]
    if "function" in entry:
        return {(space, entry["function"], entry["target"])}
    workload, decisions = workload_of(entry), entry["decisions"]
    if "routed" in entry:
        paths = {name for name in ("gather", "direct", "pingpong", "skew") if decisions.get(name)}
        return {(space, trait) for trait in (workload.kind, workload.layout, bool(workload.scaling), *paths)}
    if workload.quantized:
        own = workload.weights if "decode" in space else bool(workload.weights)
        paths = {(name, decisions[name]) for name in decisions.keys() & {"ahead", "panel", "lean"}}
        if space in ("decode", "hopper_packed"):
            own = workload.weights if space == "decode" else format_of(workload.weights).scale
            paths |= {name for name in ("stages", "staging", "push") if decisions.get(name)}
        return {(space, trait) for trait in (own, workload.scaling, *paths)}
    given = {name for name in entry["matmul"] if name.startswith(("ld", "stride_"))}
    flags = set(entry["matmul"]) - given - {"m", "n", "k", "dtype", "out_dtype", "layout", "precision"}
    flags |= {"ragged"} if workload.n % 8 or workload.k % 8 else set()
    found = {entry["target"], workload.product_type.short, f"to {workload.out_type.size}", workload.layout}
    found |= flags | {name[:2] for name in given} | {"large"} if workload in LARGE else flags | given
    if space in ("hopper", "cpu_packed"):
        found |= {step.op.name for step in workload.steps} | {f"to {workload.out_dtype}"}
    if space in GPU_SPACES:
        found |= {(name, min(value, 3)) for name, value in decisions.items()}
    found |= {(entry["target"], workload.in_type.size)} if space == "mma" else set()
    off = {"split_k": 1, "cluster_rows": 1, "cluster_columns": 1, "global_split": 1, "sum_sets": 1}
    chosen = {name for name in BRANCHING & decisions.keys() if decisions[name] != off.get(name, 0)}
    pairs = itertools.product(chosen, chosen | flags | {workload.layout} if space in GPU_SPACES else chosen)
    return {(space, trait) for trait in (*found, *pairs)}


def drawn_products(space, targets, seeds):
    for name, target in targets.items():
        largest = itertools.cycle((2200, 300, 5000) if space in GPU_SPACES else (150, 60, 1200))
        many = seeds if name in ("sm_90a", *CPUS) else seeds // 4
        drawn = (draw_workload(space, target, f"{name}/{seed}", next(largest)) for seed in range(many))
        for workload in itertools.chain(LARGE, itertools.takewhile(bool, drawn)):
            if SPACES[space].share(workload, target) and (space in GPU_SPACES or workload not in LARGE):
                fields = {k: v for k, v in workload.describe(defaults=False).items() if k != "kind"}
                for each in draw_kernels(space, workload, target, 0, 24 if workload in LARGE else 6):
                    yield {"matmul": fields, "target": name, "space": space, "decisions": each.decisions}


def drawn_quantized():
    """Every format and scaling, in each space that takes it."""
    formats = [{"dtype": ("bf16", "f16")[i % 2], "weights": name} for i, name in enumerate(WEIGHT_FORMATS)]
    for given in (*formats, {"dtype": "fp8", "scaling": "row"}, {"dtype": "fp8", "scaling": "block"}):
        k = ragged_k(given.get("weights", "nvfp4"))
        fields = {"m": 9, "n": 150, "k": k, "layout": "nt", **given}
        fields |= {"min_m": 1, "epilogue": "bias"} if given["dtype"] != "f16" else {}
        for (space, each), name in itertools.product(SPACES.items(), ("sm_90a", "haswell")):
            if each.suits(workload := Matmul(**fields)) and each.share(workload, TARGETS[name]):
                for drawn in draw_kernels(space, workload, TARGETS[name], k, 4):
                    yield {"matmul": fields, "target": name, "space": space, "decisions": drawn.decisions}


def drawn_unpacked():
    fields = {"m": 600, "n": 150, "k": 400, "layout": "nt", "dtype": "bf16", "weights": "nvfp4"}
    for space, name in (("hopper_unpacked", "sm_90a"), ("mma_unpacked", "sm_80")):
        (drawn,) = draw_kernels(space, Matmul(**fields), TARGETS[name], 0, 1)
        yield {"matmul": fields, "target": name, "space": space, "decisions": drawn.decisions}


def drawn_rounding():
    for weights, scaling, m in (("fp8", "row", 9), ("fp8:b128", "block", 300)):
        fields = {"m": m, "n": 150, "k": 400, "layout": "nt", "dtype": "bf16"}
        fields |= {"weights": weights, "scaling": scaling}
        for space, name in (("hopper_rounded", "sm_90a"), ("decode", "sm_80"), ("cpu_decode", "haswell")):
            for drawn in draw_kernels(space, Matmul(**fields), TARGETS[name], 0, 4):
                yield {"matmul": fields, "target": name, "space": space, "decisions": drawn.decisions}


def drawn_fusions():
    fields = {"m": 4, "n": 1800, "k": 1024, "layout": "nt", "dtype": "bf16", "min_m": 1}
    fields |= {"gate": "silu", "norm": 1e-5, "constant": True}
    for space in ("hopper", "gemv", "cuda_cores", *CPU_SPACES):
        name = "haswell" if space in CPU_SPACES else "sm_90a"
        for drawn in draw_kernels(space, Matmul(**fields), TARGETS[name], 0, 5 if space == "hopper" else 1):
            yield {"matmul": fields, "target": name, "space": space, "decisions": drawn.decisions}


def drawn_routed():
    for workload in (
        Experts(range(1, 401), 520, 200, 5, 2, "bf16"),
        Experts(2, 264, 72, 9, 3, "f16", "gpt-oss", layout="nn", interleaved=True, bias=True),
        Experts(40, 160, 96, 5, 2, "bf16", weights="mxfp4"),
        Experts(70, 384, 192, 3, 2, "bf16", weights="fp8:b128", scaling="block"),
        GroupedMatmul(range(1, 4001), 520, 1032, 9, "bf16"),
        GroupedMatmul(300, 264, 136, 37, "bf16", layout="tn"),
        GroupedMatmul(90, 136, 400, 3, "fp8", scaling="block"),
        GroupedMatmul(9, 37, 21, 3),
    ):
        for (space, each), name in itertools.product(SPACES.items(), ("sm_90a", "haswell")):
            if each.suits(workload) and each.share(workload, TARGETS[name]):
                entry = {"routed": workload.describe(defaults=False), "target": name, "space": space}
                for drawn in draw_kernels(space, workload, TARGETS[name], 0, 4):
                    yield entry | {"decisions": drawn.decisions}


def drawn_functions():
    for function, name in itertools.product(FUNCTIONS, ("haswell", "sm_90a")):
        entry = {"function": function, "target": name}
        with source_only("haswell"):
            (candidate,) = metasched.sample(workload_of(entry), TARGETS[name], 1, threads=1)
        yield entry | {"space": "rules", "decisions": dict(candidate.decisions)}
        if function in FUNCTIONS[::2]:
            yield entry | {"space": "unscheduled", "decisions": {}}
        if function == "row_sum":
            trace = json.dumps(candidate.schedule.trace.as_json(), default=lambda constant: constant.value)
            yield entry | {"space": "recorded", "decisions": SPACES["recorded"].decisions(trace)}


def record_new_traits():
    drawn = [*drawn_functions(), *drawn_quantized(), *drawn_fusions(), *drawn_unpacked(), *drawn_rounding()]
    drawn += drawn_routed()
    for space in (*GPU_SPACES, *CPU_SPACES):
        drawn += drawn_products(space, GPUS if space in GPU_SPACES else CPUS, 80 if space == "hopper" else 32)
    random.Random(0).shuffle(drawn)
    known, new = set().union(*map(traits, ENTRIES)), []
    offers = [(entry, traits(entry)) for entry in drawn]
    while offers := [(entry, missing) for entry, offered in offers if (missing := offered - known)]:
        entry, missing = max(offers, key=lambda offer: len(offer[1]))
        known |= missing
        new.append(entry)
    new.sort(key=lambda entry: entry["space"])
    with tempfile.TemporaryDirectory() as folder, RECORDED.open("a") as file:
        for entry, keys in zip(new, stored_keys(new, f"{folder}/keys.db"), strict=True):
            print(json.dumps(entry | {"generated": generated(entry), "keys": keys}), file=file)
    print(f"recorded {len(new)} kernels")


if __name__ == "__main__":
    record_new_traits()
