"""Operands and expected results, written apart from the product's own reference."""

import math
import re

import numpy as np

from metasched.compiler.builder import Builder
from metasched.runtime.kernel import Kernel
from metasched.workload import dtype_of

ERF = np.vectorize(math.erf, otypes=[float])
ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + ERF(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
}


def make_operands(workload, seed=0):
    """Arrays with the workload's strides. Their padding holds 77s, which must not reach any result."""
    random, arrays = np.random.default_rng(seed), {}
    for name, operand in workload.operands.items():
        dtype = operand.dtype
        strides = [stride * dtype.size for stride in operand.strides[3 - operand.rank :]]
        array = np.ndarray(
            operand.shape, dtype.numpy, np.full(operand.span, 77, dtype.numpy), strides=strides
        )
        if dtype.is_float:
            array[...] = random.uniform(-1, 1, operand.shape)
        else:
            array[...] = random.integers(-3 * dtype.signed, 4, operand.shape)
        arrays[name] = array
    return arrays


def expected_result(workload, arrays):
    values = {name: array.astype(np.float64) for name, array in arrays.items()}
    a, b = (
        values[n].swapaxes(-1, -2) if t == "t" else values[n]
        for n, t in zip("ab", workload.layout, strict=True)
    )
    if workload.norm:
        a = a * values["norm"] * ((a**2).sum(1)[:, None] / workload.k + workload.norm) ** -0.5
    x = a @ b * values.get("scale_a", 1) * values.get("scale_b", 1)
    if workload.gate:
        x = ACTIVATIONS[workload.gate](x) * (a @ values["up"].T)
    seen = []
    for text in workload.epilogue:
        name, *arguments = filter(None, re.split(r"[(,)]", text))
        seen.append(name)
        other = values.get(name + str(seen.count(name)) * (seen.count(name) > 1))
        if name == "scale":
            x = float(arguments[0]) * x + float(arguments[1])
        elif name == "cast":
            x = x.astype(dtype_of(arguments[0]).numpy).astype(np.float64)
        elif other is not None:
            x = x * other if name == "mul" else x + other
        else:
            x = ACTIVATIONS[name](x)
    return x + values["c"] if workload.accumulate else x


def assert_close(workload, result, expected):
    out = workload.out_type
    assert result.dtype == out.numpy
    assert result.shape == expected.shape
    if not out.is_float:
        np.testing.assert_array_equal(result, expected.astype(np.int64).astype(out.numpy))
        return
    inner = max(workload.accumulator.epsilon, workload.epilogue_type.epsilon) * 32
    if workload.product_type.product_digits or workload.rounds_activations:
        inner = 2.0**-8
    if any(step.startswith("cast") for step in workload.epilogue):
        inner = 2.0**-6
    if workload.norm:  # a kernel may round the normalised A
        inner = max(inner, 4 * workload.in_type.epsilon)
    scale = max(np.abs(expected).max(), math.sqrt(workload.k))
    np.testing.assert_allclose(
        result.astype(np.float64), expected, rtol=2 * out.epsilon, atol=inner * scale + 1e-7 * (out.size == 2)
    )


def assert_computes(kernel, seed=0):
    least, most = kernel.workload.min_m or kernel.workload.m, kernel.workload.m
    for m in {least, most, int(np.random.default_rng(seed).integers(least, most + 1))}:
        _assert_computes(kernel, kernel.workload.at(m), seed)


def _assert_computes(kernel, workload, seed):
    arrays = make_operands(workload, seed)
    expected = expected_result(workload, arrays)
    out = arrays.pop("c")
    assert kernel(arrays.pop("a"), arrays.pop("b"), out=out, **arrays) is out
    assert_close(workload, out, expected)
    out[...] = 77
    assert (out.base == np.array(77, out.dtype)).all(), "the padding of C was written"


def build(workload, target, candidate):
    return Builder().build(workload, target, candidate.space, candidate.decisions)


def kernel_of(workload, target, artifact):
    return Kernel.from_artifact(workload, target, artifact)
