"""The CPU kernels of `GroupedMatmul` and `Experts`, as users call them."""

import ctypes
import mmap
from contextlib import closing
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import metasched
from metasched import Experts, GroupedMatmul, InputError, Kernel
from metasched.compiler.builder import Builder
from metasched.measure.harness import open_harness

random = np.random.default_rng(0)
# Sizes that leave something over at every tile, vector, strip and chunk.
KERNELS = {
    "nt": (GroupedMatmul(range(1, 71), 23, 37, 5), "dot", {"tile_rows": 3, "tile_columns": 2}),
    "nn": (GroupedMatmul(range(1, 71), 37, 23, 5, layout="nn"), "outer", {"tile_rows": 2, "tile_vectors": 2}),
    "tn": (
        GroupedMatmul(range(1, 71), 23, 37, 5, layout="tn"),
        "gradient",
        {"tile_rows": 2, "tile_vectors": 1},
    ),
    "layer": (
        Experts(range(1, 41), 150, 19, 6, 3, "f16", "gelu"),
        "dot",
        {"tile_rows": 2, "tile_columns": 2},
    ),
    "gpt-oss": (
        Experts(9, 35, 17, 4, 2, "bf16", "gpt-oss", layout="nn", interleaved=True, bias=True),
        "outer",
        {"tile_rows": 2, "tile_vectors": 1},
    ),
    "int4": (
        Experts(20, 64, 32, 3, 2, "bf16", "gelu_tanh", weights="int4:g32"),
        "decode",
        {"rows": 2, "panel": 1},
    ),
    "fp8": (
        GroupedMatmul(9, 128, 136, 2, "f16", "f32", weights="fp8:b128"),
        "decode",
        {"rows": 1, "panel": 0},
    ),
    "rounded": (
        Experts(5, 256, 128, 2, 2, "bf16", weights="fp8:b128", scaling="block"),
        "decode",
        {"rows": 1, "panel": 0},
    ),
    **{
        scaling: (
            GroupedMatmul(9, 131, 150, 3, "fp8", scaling=scaling),
            "dot",
            {"tile_rows": 1, "tile_columns": 2},
        )
        for scaling in ("tensor", "row", "block")
    },
}
SHARED = {
    "dot": {"strip_tiles": 3, "chunk_rows": 32},
    "outer": {"strip_tiles": 1, "block_depth": 8, "chunk_rows": 32},
    "gradient": {"strip_tiles": 3},
    "decode": {"chunk_rows": 32},
}


@pytest.fixture(scope="module")
def kernels(cpu):
    def built(workload, space, decisions):
        artifact = Builder().build(workload, cpu, f"cpu_grouped_{space}", decisions | SHARED[space])
        return Kernel.from_artifact(workload, cpu, artifact)

    return {name: built(*each) for name, each in KERNELS.items()}


def small(*shape, dtype=np.float32):
    return random.integers(-2, 3, shape).astype(dtype)


def fenced(array):
    """A copy that ends where unreadable memory begins, so that one access too far ends the test run."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + (1 << 20)), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), 1 << 20, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_pass_every_check(kernels, name, cpu):
    with closing(open_harness(kernels[name].workload, cpu)) as harness:
        assert [harness.check(kernels[name].executable, case).fault for case in harness.cases] == [None, None]


@pytest.mark.parametrize(
    ("ends", "meant"),
    [
        ([3, 3, 36, 37, 50], [3, 3, 36, 37, 50]),
        ([0, 0, 0, 0, 0], [0, 0, 0, 0, 0]),
        ([20, 5, -7, 30, 29], [20, 20, 20, 30, 30]),
        ([-(2**31), 10, 2**31 - 1, 51, 0], [0, 10, 50, 50, 50]),
    ],
)
def test_a_product_and_its_gradients_on_any_ends(kernels, ends, meant):
    forward = kernels["nt"].workload
    assert metasched.backward(forward) == (kernels["nn"].workload, kernels["tn"].workload)
    assert metasched.backward(kernels["nn"].workload) == (forward, kernels["tn"].workload)
    a, b, gradient, ends = map(fenced, (small(50, 37), small(5, 23, 37), small(50, 23), np.int32(ends)))
    belongs = np.searchsorted(meant, np.arange(50), "right")[:, None] == np.arange(5)
    for name, inputs, expected in (
        ("nt", (a, b), np.einsum("mg,mk,gnk->mn", belongs, a, b)),
        ("nn", (gradient, b), np.einsum("mg,mn,gnk->mk", belongs, gradient, b)),
        ("tn", (gradient, a), np.einsum("mg,mn,mk->gnk", belongs, gradient, a)),
    ):
        out = fenced(np.full_like(expected, np.nan))
        np.testing.assert_array_equal(kernels[name](*inputs, ends, out=out), expected)


@pytest.fixture(scope="module")
def layer_inputs():
    shapes = (40, 150), (6, 38, 150), (6, 150, 19)
    x, gate_up, down = (fenced(random.uniform(-0.3, 0.3, shape).astype(np.float16)) for shape in shapes)
    return x, gate_up, down, random.integers(0, 5, (40, 3)), random.random((40, 3), np.float32)


def test_ids_outside_the_experts_and_idle_experts_add_nothing(kernels, layer_inputs):
    x, gate_up, down, ids, shares = layer_inputs
    dropped = random.random(ids.shape) < 0.4
    expected = kernels["layer"](x, gate_up, down, ids, shares * ~dropped)
    outside = random.choice([-1, 6, 7, 2**32 + 1, 2**63 - 1, -(2**63)], ids.shape)
    gate_up, down = fenced(gate_up), fenced(down)
    gate_up[5] = down[5] = np.nan  # no token goes there
    found = kernels["layer"](
        x, gate_up, down, np.where(dropped, outside, ids), np.where(dropped, np.nan, shares)
    )
    assert np.abs(expected).max() > 0.1
    np.testing.assert_array_equal(found, expected)


def test_bits_depend_on_neither_the_threads_nor_the_other_tokens(kernels, layer_inputs, cpu):
    x, gate_up, down, ids, shares = layer_inputs
    workload, space, decisions = KERNELS["layer"]
    artifact = Builder().build(workload, cpu, f"cpu_grouped_{space}", decisions | SHARED[space])
    expected = kernels["layer"](*layer_inputs)
    for cores in (1, 3):
        kernel = Kernel.from_artifact(workload, replace(cpu, cores=cores), artifact)
        assert kernel(*layer_inputs).tobytes() == expected.tobytes()
    assert kernel(x[7:9], gate_up, down, ids[7:9], shares[7:9]).tobytes() == expected[7:9].tobytes()


def test_narrow_ids_and_routing_weights_are_widened(kernels, layer_inputs):
    *floats, ids, shares = layer_inputs
    narrow = shares.astype(np.float16)
    expected = kernels["layer"](*floats, ids, narrow.astype(np.float32))
    np.testing.assert_array_equal(kernels["layer"](*floats, ids.astype(np.int32), narrow), expected)
    with pytest.raises(InputError, match="ids has dtype float32"):
        kernels["layer"](*floats, shares, shares)
    with pytest.raises(InputError, match="ids has shape"):
        kernels["layer"](*floats, ids[:-1], shares)


def test_the_groups_matrices_are_packed_as_one(kernels):
    a, b = small(9, 136, dtype=np.float16), metasched.quantize(small(2 * 128, 136), "fp8:b128")
    first, second = np.split(b.dequantize(), 2)
    expected = np.concatenate([a[:4] @ first.T, a[4:] @ second.T])
    np.testing.assert_allclose(kernels["fp8"](a, b, np.int32([4, 9])), expected, atol=1e-4)


def test_fp8_inputs_take_their_scales(kernels):
    a, b, ends = small(9, 150), small(3, 131, 150), np.int32([4, 4, 9])
    codes, groups = [each.astype(ml_dtypes.float8_e4m3fn) for each in (a, b)], [0] * 4 + [2] * 5
    of_a, of_b = small(9, 2), small(3, 2, 2)
    for scaling, scales, spread in (
        ("tensor", (0.5, of_b[:, 0, 0]), (0.5, of_b[:, :1, :1])),
        ("row", (of_a[:, 0], b[:, :, 0]), (of_a[:, :1], b[:, :, :1])),
        (
            "block",
            (of_a, of_b),
            (of_a.repeat(128, 1)[:, :150], of_b.repeat(128, 1).repeat(128, 2)[:, :131, :150]),
        ),
    ):
        expected = np.einsum("mk,mnk->mn", a * spread[0], (b * spread[1])[groups]).astype(ml_dtypes.bfloat16)
        found = kernels[scaling](*codes, ends, scale_a=scales[0], scale_b=scales[1])
        np.testing.assert_array_equal(found, expected)
