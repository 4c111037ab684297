"""TIR functions for the tests."""

from tvm import te, topi
from tvm.script import tirx as T


def from_te(build, *inputs):
    """`inputs` are shapes, or (shape, dtype) pairs."""
    pairs = [each if isinstance(each[-1], str) else (each, "float32") for each in inputs]
    tensors = [te.placeholder(shape, dtype, name=f"x{i}") for i, (shape, dtype) in enumerate(pairs)]
    outputs = build(*tensors)
    return te.create_prim_func([*tensors, *(outputs if isinstance(outputs, list) else [outputs])])


def row_sum(rows=24, columns=96, dtype="float32"):
    return from_te(lambda x: topi.sum(x, axis=1), ((rows, columns), dtype))


def matmul(size=16, dtype="float32", free_layout=False):
    function = from_te(topi.nn.matmul, ((size, size), dtype), ((size, size), dtype))
    return function if free_layout else function.without_attr("layout_free_buffers")


def select():
    return from_te(topi.where, ((9, 33), "bool"), (9, 33), (9, 33))


def convolution():
    return from_te(lambda x, w: topi.nn.conv2d_nchw(x, w, 1, 1, 1), (1, 4, 8, 8), (8, 4, 3, 3))


def softmax():
    return from_te(topi.nn.softmax, (12, 64))


def log_and_root():
    return from_te(lambda x: [topi.log(x), topi.sqrt(x)], (7, 40))


@T.prim_func(s_tir=True)
def embedding(
    table: T.Buffer((50, 32), "float32"), ids: T.Buffer((20,), "int64"), out: T.Buffer((20, 32), "float32")
):
    for i, j in T.grid(20, 32):
        with T.sblock("lookup"):
            vi, vj = T.axis.remap("SS", [i, j])
            out[vi, vj] = table[ids[vi], vj]


@T.prim_func(s_tir=True)
def axpy(scale: T.float32, x: T.Buffer((300,), "float32"), y: T.Buffer((300,), "float32")):
    for i in range(300):
        with T.sblock("update"):
            vi = T.axis.remap("S", [i])
            y[vi] = y[vi] + scale * x[vi]


@T.prim_func(s_tir=True)
def scatter(rows: T.Buffer((6, 16), "int16"), at: T.Buffer((6,), "int32"), out: T.Buffer((10, 16), "int16")):
    for i, j in T.grid(6, 16):
        with T.sblock("scatter"):
            vi, vj = T.axis.remap("SS", [i, j])
            out[at[vi], vj] = rows[vi, vj]
