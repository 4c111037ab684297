"""Quantised weights with known values, written apart from the product's own decoding."""

import ml_dtypes
import numpy as np
from oracle import assert_close, expected_result, make_operands

import metasched

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
GROUPS = {"int4:g32": 32, "int4:g64": 64, "int4:g128": 128, "mxfp4": 32, "nvfp4": 16}
WEIGHT_FORMATS = (*GROUPS, "int8", "fp8", "fp8:b128")


def blocks_spread(scales, rows, columns, height=128):
    return scales.repeat(height, axis=0)[:rows].repeat(128, axis=1)[:, :columns]


def draw_parts(name, n, k, seed=0):
    """The arguments of `pack`, and the weights that they stand for, which are at most about 1."""
    random = np.random.RandomState(seed)  # its numbers never change, and digests of them are pinned
    if name in GROUPS:
        codes, shape = random.randint(0, 16, (n, k)).astype(np.uint8), (n, k // GROUPS[name])
        values, parts = np.where(codes < 8, 1, -1) * E2M1[codes % 8], {}
        if name == "mxfp4":
            parts["scales"] = random.randint(120, 125, shape).astype(np.uint8)
            factors = 2.0 ** (parts["scales"] - 127.0)
        elif name == "nvfp4":
            parts["scales"] = (2 ** random.uniform(-9, 8.8, shape)).astype(ml_dtypes.float8_e4m3fn)
            parts["global_scale"] = np.float32(1 / 2688)
            factors = parts["scales"].astype(float) * parts["global_scale"]
        else:
            factors = parts["scales"] = random.uniform(-1 / 15, 1 / 15, shape).astype(np.float16)
            parts["zeros"] = random.randint(0, 16, shape).astype(np.uint8)
            values = codes - parts["zeros"].repeat(GROUPS[name], axis=1).astype(float)
        return {"codes": codes, **parts}, values * factors.repeat(GROUPS[name], axis=1)
    if name == "int8":
        codes, largest = random.randint(-128, 128, (n, k)).astype(np.int8), 128
    else:
        bits = random.randint(0, 127, (n, k)) + 128 * random.randint(0, 2, (n, k))
        codes, largest = bits.astype(np.uint8).view(ml_dtypes.float8_e4m3fn), 448
    shape = (-(-n // 128), -(-k // 128)) if name == "fp8:b128" else n
    scales = (random.uniform(0.1, 1, shape) / largest).astype(np.float32)
    factors = blocks_spread(scales, n, k) if name == "fp8:b128" else scales[:, None]
    return {"codes": codes, "scales": scales}, codes.astype(float) * factors


def draw_weight(name, n, k, seed=0):
    parts, values = draw_parts(name, n, k, seed)
    return metasched.pack(name, **parts), values


def by_nearest_code(x, width):
    """Activations rounded to fp8, group by group."""
    found = x.astype(float)
    for group in (row[first : first + width] for row in found for first in range(0, len(row), width)):
        scale = next(2.0**power for power in range(-100, 128) if np.abs(group).max() <= 448 * 2.0**power)
        group[:] = (group / scale).astype(ml_dtypes.float8_e4m3fn).astype(float) * scale
    return found


def rounded_values(name, n, k, seed, dtype):
    """The weights as kernels that scale in 16 bits have them: the scale is rounded, and then the product."""
    parts, values = draw_parts(name, n, k, seed)
    scales = parts["scales"].astype(np.float32).astype(dtype).astype(float)
    if name == "fp8:b128":
        values = parts["codes"].astype(float) * blocks_spread(scales, n, k)
    elif name.startswith("int4"):
        zeros, scales = (each.repeat(GROUPS[name], axis=1) for each in (parts["zeros"].astype(float), scales))
        values = (parts["codes"] - zeros) * scales
    else:
        return values
    return values.astype(dtype).astype(float)


def ragged_k(name):
    """Several steps of the packing, and part of another where the format allows that."""
    return 384 + GROUPS.get(name, 11) % 128


def assert_computes_quantized(kernel, seed=0):
    """As `oracle.assert_computes` does, with scales of full precision."""
    least, most = kernel.workload.min_m or kernel.workload.m, kernel.workload.m
    for m in {least, (least + most) // 2, most}:
        workload = kernel.workload.at(m)
        n, k, arrays = workload.n, workload.k, make_operands(workload, seed)
        values = dict(arrays)
        if workload.rounds_activations:
            values["a"] = by_nearest_code(arrays["a"], 128 if workload.scaling == "block" else k)
        if workload.weights:
            for place, name in enumerate(workload.weight_names):
                arrays[name], values[name] = draw_weight(workload.weights, n, k, seed + place)
                if "_hopper_packed_" in kernel.name or "_unpacked_" in kernel.name:
                    values[name] = rounded_values(
                        workload.weights, n, k, seed + place, workload.in_type.numpy
                    )
        elif workload.scaling == "block":
            values["a"] = arrays["a"].astype(float) * blocks_spread(values.pop("scale_a"), m, k, height=1)
            for name in workload.weight_names:
                values[name] = arrays[name].astype(float) * blocks_spread(values.pop(f"scale_{name}"), n, k)
        else:
            arrays["scale_a"] = arrays["scale_a"][:, 0]
        expected, out = expected_result(workload, values), arrays.pop("c")
        assert kernel(arrays.pop("a"), arrays.pop("b"), out=out, **arrays) is out
        assert_close(workload, out, expected)
