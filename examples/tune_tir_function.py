"""Tunes a TIR function, calls it on NumPy arrays, and hands its schedule to TVM."""

import numpy as np
import tvm
from tvm.s_tir import meta_schedule as ms
from tvm.script import tirx as T

import metasched
from metasched.meta_schedule import SQLDatabase


@T.prim_func(s_tir=True)
def embedding_bag(
    table: T.Buffer((1000, 64), "float32"),
    ids: T.Buffer((32, 20), "int32"),
    bags: T.Buffer((32, 64), "float32"),
):
    for bag, column, word in T.grid(32, 64, 20):
        with T.sblock("sum"):
            b, c, w = T.axis.remap("SSR", [bag, column, word])
            with T.init():
                bags[b, c] = T.float32(0)
            bags[b, c] = bags[b, c] + table[ids[b, w], c]


result = metasched.tune(embedding_bag, target="cpu", strategy="replay-trace", trials=4, db="tuning.db")
print(f"{result.workload}: {result.best.seconds * 1e6:.1f} us with {result.best.decisions}")

random = np.random.default_rng(0)
table, ids = random.random((1000, 64), np.float32), random.integers(0, 1000, (32, 20), np.int32)
kernel = metasched.load(embedding_bag, target="cpu", db="tuning.db")
np.testing.assert_allclose(kernel(table, ids), table[ids].sum(axis=1), rtol=1e-5)

schedule = ms.tir_integration.compile_tir(SQLDatabase("tuning.db"), embedding_bag, tvm.target.Target("llvm"))
print(schedule.mod.script())
