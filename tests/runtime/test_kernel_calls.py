"""A loaded kernel on users' arrays and tensors."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from oracle import assert_close, assert_computes, build, expected_result, kernel_of, make_operands

import metasched
from metasched import InputError, Matmul

LINEAR = Matmul(40, 48, 64, dtype="f16", layout="nt", epilogue="bias")


@functools.cache
def kernel_for(workload, target, space=None):
    (candidate,) = metasched.sample(workload, target, 1, spaces=space and [space])
    return kernel_of(workload, target, build(workload, target, candidate))


def shifted(array, offset):
    """The same values, `offset` bytes past a 64-byte boundary."""
    memory = np.zeros(array.nbytes + 128, np.uint8)
    moved = np.ndarray(array.shape, array.dtype, memory, offset=(offset - memory.ctypes.data) % 64)
    moved[...] = array
    return moved


@pytest.mark.parametrize(
    "disguise",
    [
        *(functools.partial(shifted, offset=offset) for offset in (0, 1, 2, 16)),
        np.asfortranarray,
        lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
        lambda array: array[::-1].copy()[::-1],
    ],
)
def test_any_numpy_array(disguise, target):
    arrays = make_operands(LINEAR)
    a, b, out, bias = (disguise(array) for array in arrays.values())
    kernel = kernel_for(LINEAR, target)
    assert_close(LINEAR, kernel(a, b, bias=bias), expected_result(LINEAR, arrays))
    assert kernel(a, b, out=out, bias=bias) is out
    assert_close(LINEAR, out, expected_result(LINEAR, arrays))


def test_output_may_overlap_an_input(target):
    square = Matmul(64, 64, 64)
    arrays = make_operands(square)
    expected = expected_result(square, arrays)
    assert_close(square, kernel_for(square, target)(arrays["a"], arrays["b"], out=arrays["a"]), expected)


def test_dense_arrays_for_a_strided_workload(target):
    workload = Matmul(9, 10, 11, batch=3, lda=16, stride_b=0, ldc=12, accumulate=True)
    arrays = make_operands(workload)
    kernel, out = kernel_for(workload, target), arrays["c"].copy()
    kernel(arrays["a"].copy(), np.asfortranarray(arrays["b"][0]), out=out)
    assert_close(workload, out, expected_result(workload, arrays))
    with pytest.raises(InputError, match="batch stride 0"):
        kernel(arrays["a"], arrays["b"].copy(), out=out)
    with pytest.raises(InputError, match="out="):
        kernel(arrays["a"], arrays["b"])


def test_fp8_scales_are_optional_numbers(target):
    workload = Matmul(16, 16, 32, dtype="fp8", layout="nt")
    arrays = make_operands(workload) | {"scale_a": np.float32(0.5), "scale_b": np.float32(1)}
    result = kernel_for(workload, target)(arrays["a"], arrays["b"], scale_a=0.5)
    assert_close(workload, result, expected_result(workload, arrays))


def test_every_fp8_value_is_read_exactly(target):
    workload = Matmul(256, 1, 1, dtype="fp8", out_dtype="f32")
    values = np.arange(256, dtype=np.uint8).view(workload.in_type.numpy)[:, None]
    kernel = kernel_for(workload, target, "cpu_packed" if target.kind == "cpu" else "cuda_cores")
    np.testing.assert_array_equal(kernel(values, np.ones((1, 1), values.dtype)), values.astype(np.float32))


@pytest.mark.parametrize("epilogue", ["relu", "gelu", "silu", "gelu_tanh"])
def test_nan_and_extremes_pass_through(epilogue, target):
    workload = Matmul(16, 16, 1, dtype="f32", out_dtype="bf16", epilogue=epilogue)
    a = np.zeros((16, 1), np.float32)
    a[:5, 0] = np.nan, np.inf, 1e10, -1e10, -200
    result = kernel_for(workload, target)(a, np.ones((1, 16), np.float32)).astype(np.float32)
    np.testing.assert_allclose(result[:6, 3], [np.nan, np.inf, 1e10, 0, 0, 0], rtol=2**-8, atol=1e-30)


def test_wrong_operands(cpu):
    kernel, (a, b, out, bias) = kernel_for(LINEAR, cpu), make_operands(LINEAR).values()
    frozen = out.copy()
    frozen.flags.writeable = False
    for arguments, operands, message in [
        ((a, b.T), {"bias": bias}, r"b has shape \(64, 48\).*stored transposed"),
        ((a[None, None], b), {"bias": bias}, "a has shape"),
        ((a.astype(np.float32), b), {"bias": bias}, "a has dtype float32"),
        ((a.astype(">f2"), b), {"bias": bias}, "a has dtype"),
        ((a.tolist(), b), {"bias": bias}, "not list"),
        ((a, b), {}, "takes bias="),
        ((a, b), {"bias": bias, "mul": out}, "was given bias=, mul="),
        ((a, b), {"bias": bias[:5]}, "bias has shape"),
        ((a, b, frozen), {"bias": bias}, "read-only"),
    ]:
        with pytest.raises(InputError, match=message):
            kernel(*arguments, **operands)


def test_many_threads(target):
    kernel = kernel_for(LINEAR, target)
    with ThreadPoolExecutor(3) as threads:
        assert len(list(threads.map(lambda seed: assert_computes(kernel, seed), range(9)))) == 9


def test_torch_tensors(target):
    workload = Matmul(40, 48, 64, dtype="bf16", layout="nt")
    kernel = kernel_for(workload, target)
    a = torch.randint(-2, 3, (40 * 64 + 1,), device=target.kind).bfloat16()[1:].view(40, 64)
    b = torch.randint(-2, 3, (64, 48), device=target.kind).bfloat16().T
    assert torch.equal(kernel(a, b), a @ b.T)
    assert torch.equal(kernel(a.clone(), torch.nn.Parameter(b.contiguous())), a @ b.T)
    with pytest.raises(InputError, match="one kind"):
        kernel(a, np.zeros((48, 64)))
    with pytest.raises(InputError, match="dtype"):
        kernel(a.half(), b)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [256, 255], ids=["direct", "with a workspace"])
def test_callers_stream_and_cuda_graphs(k, gpu, db):
    a, b = (
        torch.zeros(256, k, device="cuda", dtype=torch.float16) for _ in "ab"
    )  # PyTorch starts CUDA first
    workload = Matmul(256, 256, k, dtype="f16", layout="nt")
    metasched.tune(workload, "cuda", trials=3, db=db)
    kernel = metasched.load(workload, "cuda", db, vendor=False)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)  # a launch on any other stream would see the zeros
        a.random_(-2, 3), b.random_(-2, 3)
        result = kernel(a, b)
    side.synchronize()
    assert result.any()
    assert torch.equal(result, a @ b.T)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chained = kernel(kernel(a, b)[:, :k].sign(), b)
    del kernel
    for _ in range(2):
        a.random_(-2, 3)
        graph.replay()
        assert torch.equal(chained, (a @ b.T)[:, :k].sign() @ b.T)
    with pytest.raises(InputError, match="on the CPU"):
        metasched.load(workload, "cuda", db)(a.cpu(), b.cpu())
