"""`pack`, `quantize` and what they give."""

import hashlib
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from quantized import WEIGHT_FORMATS, draw_parts, draw_weight, ragged_k

from metasched import InputError, PackedWeight, pack, quantize
from metasched.workload.formats import FORMATS

every_format = pytest.mark.parametrize("name", FORMATS)
# Users store packed weights. If one of these changes, theirs can no longer be read.
VERSION_1 = {
    "int4:g32": "560a80aefe1a0acb",
    "int4:g64": "e5aa1d6a3c32d77c",
    "int4:g128": "42a5ff9beb3dfcb8",
    "mxfp4": "7dc1584905de6da8",
    "nvfp4": "921f564cd9bb85ab",
    "int8": "1add89ac70823a61",
    "fp8": "923e92043c51dbf6",
    "fp8:b128": "35ccbdb11be4c226",
}


def test_the_tests_know_every_format():
    assert set(WEIGHT_FORMATS) == set(FORMATS) == set(VERSION_1)


@every_format
def test_the_packing_never_changes(name):
    weight, _ = draw_weight(name, 150, ragged_k(name))
    assert (weight.version, hashlib.sha256(weight.data.tobytes()).hexdigest()[:16]) == (1, VERSION_1[name])


@every_format
@pytest.mark.parametrize("n", [1, 150, 2900])  # the last is packed in several bands
def test_a_packed_weight_reads_back(name, n):
    parts, values = draw_parts(name, n, ragged_k(name))
    weight = pack(name, **parts)
    np.testing.assert_allclose(weight.dequantize(), values, rtol=2**-23, atol=0)
    np.testing.assert_array_equal(weight.unpack()["codes"].view(np.uint8), parts["codes"].view(np.uint8))
    np.testing.assert_array_equal(pack(name, **weight.unpack()).data, weight.data)
    stored = PackedWeight(weight.format, list(weight.shape), weight.data.copy(), weight.version)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(stored)).dequantize(), weight.dequantize())


@every_format
def test_tensors_pack_as_arrays_do(name):
    def tensor(array):
        if array.dtype == ml_dtypes.float8_e4m3fn:
            return torch.from_numpy(array.view(np.uint8)).view(torch.float8_e4m3fn)
        return torch.as_tensor(array)

    parts, _ = draw_parts(name, 40, ragged_k(name))
    tensors = {key: tensor(value) for key, value in parts.items()}
    tensors["codes"] = tensors["codes"].T.contiguous().T
    weight, expected = pack(name, **tensors), pack(name, **parts)
    assert torch.equal(weight.data, expected.to("cpu").data)
    rounded = torch.nn.Parameter(weight.dequantize(torch.bfloat16))
    assert torch.equal(rounded, torch.from_numpy(expected.dequantize()).bfloat16())
    np.testing.assert_array_equal(
        quantize(rounded, name).data, quantize(expected.dequantize("bf16"), name).data
    )


def test_zero_points_that_are_left_out_lie_in_the_middle():
    codes = np.arange(64, dtype=np.uint8).reshape(1, 64)
    np.testing.assert_array_equal(pack("int4:g64", codes % 16, [[2]]).dequantize(), (codes % 16 - 8.0) * 2)
    np.testing.assert_array_equal(pack("int8", codes * 4, [2]).dequantize(), (codes * 4.0 - 128) * 2)


@every_format
def test_quantize_rounds_to_the_nearest_weight_that_its_scales_allow(name):
    original = np.random.default_rng(0).normal(size=(130 if name == "fp8:b128" else 20, ragged_k(name)))
    original[3], original[4], original[5] = 0, abs(original[4]) + 1, original[5] * 1e-3
    weight = quantize(original, name)
    error = abs(weight.dequantize() - original)
    assert np.linalg.norm(error) < (0.125 if "4" in name else 0.03) * np.linalg.norm(original)
    assert not error[3].any()
    parts, codes = weight.unpack(), range(16 if "4" in name else 256)
    for code in (code for code in codes if "fp8" not in name or code % 128 != 127):
        others = pack(name, **parts | {"codes": np.full(original.shape, code, np.uint8)})
        assert (abs(others.dequantize() - original) >= error - 1e-5).all()


def test_symmetric_int4_has_no_zero_points_of_its_own():
    weight = quantize(np.linspace(-1, 7, 64).reshape(2, 32), "int4:g32", symmetric=True)
    assert (weight.unpack()["zeros"] == 8).all() and weight.dequantize().max() == 7


CODES, ONES = np.zeros((4, 64), np.uint8), np.ones((4, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack("int3", CODES, ONES), "unknown weight format 'int3'; use one of int4:g32"),
        (lambda: pack("int4:g128", CODES, ONES), "K must be a multiple of 128, and 64 is not"),
        (lambda: pack("int4:g32", CODES[0], ONES), r"must have the shape \[N,K\], not \[64\]"),
        (lambda: pack("int4:g32", CODES + 16, ONES), "whole numbers from 0 to 15"),
        (lambda: pack("int4:g32", CODES + 0.5, ONES), "whole numbers from 0 to 15"),
        (lambda: pack("int4:g32", CODES, ONES.T), r"takes scales of shape \[4, 2\], not \[2, 4\]"),
        (lambda: pack("int4:g32", CODES, ONES, ONES * 16), "zero points must be whole numbers from 0 to 15"),
        (lambda: pack("int4:g32", CODES, ONES * np.inf), "must be finite"),
        (lambda: pack("int4:g32", CODES, ONES, global_scale=2), "has no global scale"),
        (lambda: pack("int8", CODES, ONES[:, 0], ONES[:, 0]), "int8 has no zero points"),
        (lambda: pack("fp8", CODES + 127, ONES[:, 0]), "the codes hold NaN"),
        (lambda: pack("mxfp4", CODES, ONES * 3), "numbers that e8m0 cannot"),
        (lambda: pack("mxfp4", CODES, np.full((4, 2), 255)), "the scales hold NaN"),
        (lambda: pack("int8", "codes", ONES), "array or torch tensor of real numbers"),
        (lambda: quantize(CODES, "int8"), "metasched.pack takes codes"),
        (lambda: quantize(CODES * np.nan, "int8"), "the weight must be finite"),
        (lambda: PackedWeight("int8", (4, 64), CODES), r"packs into int32 \[1, 288\]"),
        (lambda: PackedWeight("int8", (4, 64), CODES, 2), "cannot read packing version 2; upgrade"),
    ],
)
def test_what_cannot_be_packed_is_refused_with_the_reason(call, message):
    with pytest.raises(InputError, match=message):
        call()
