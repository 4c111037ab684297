"""Attention for one token: what the backend finds, the ways that it races, and our own kernel."""

import ctypes
import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch._inductor.compile_fx
import transformers
from compiling import close, compiled
from torch.nn import functional
from torch.testing import assert_close

from metasched.baselines.cuda_c import source_of
from metasched.compiler.nvrtc import include_folders
from metasched.target import generic_gpu
from metasched.torch.inductor import attention, attention_op, attention_ways

pytestmark = pytest.mark.usefixtures("fresh_compiler")

# Batch, groups, heads in each, length, width, dtype and the mask's. The names hold for 8 multiprocessors.
STEPS = {
    "a block a head": (1, 1, 2, 129, 128, torch.bfloat16, torch.bool),
    "shared heads": (2, 2, 3, 200, 80, torch.float16, torch.float32),
    "split keys": (2, 1, 4, 1031, 128, torch.bfloat16, torch.bfloat16),
    "wide": (2, 1, 2, 300, 256, torch.float16, torch.bool),
    "one key": (1, 2, 1, 1, 8, torch.float16, None),
}
# CUDA's threads, shuffles and barriers, on as many of the host's threads.
ON_THREADS = """#include <cuda_fp8.h>
#include <barrier>
#include <bit>
#include <cassert>
#include <cmath>
#include <deque>
#include <thread>
#include <vector>
#undef __shared__
#define __shared__ static
#define __launch_bounds__(threads)
#define __expf expf
#define __fdividef(a, b) ((a) / (b))
#define __int_as_float(bits) std::bit_cast<float>(bits)
using std::min;
thread_local struct { int x; } threadIdx, blockIdx;
std::deque<std::barrier<>> barriers;  // the block's, and then each warp's
float passed[1024];
void __syncthreads() { barriers[0].arrive_and_wait(); }
float __shfl_xor_sync(unsigned, float x, int distance) {
  passed[threadIdx.x] = x;
  barriers[1 + threadIdx.x / 32].arrive_and_wait();
  x = passed[threadIdx.x ^ distance];
  barriers[1 + threadIdx.x / 32].arrive_and_wait();
  return x;
}
template <class... A> void launch(void (*kernel)(A...), int blocks, int threads, void** values) {
  barriers.clear();
  for (int i = 0; i <= threads / 32; ++i) barriers.emplace_back(i ? 32 : threads);
  std::vector<std::jthread> running;
  for (int thread = 0; thread < threads; ++thread) running.emplace_back([=] {
    for (threadIdx.x = thread, blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x, __syncthreads()) {
      void** next = values;
      std::apply(kernel, std::tuple<A...>{A(*next++)...});
    }
  });
}
#define ENTRY(kernel) extern "C" void run_##kernel(int b, int t, void** v) { launch(kernel, b, t, v); }
"""


def exact(tensors):
    return [
        each if each is None else each.cpu().double() if each.is_floating_point() else each.cpu()
        for each in tensors
    ]


def awkward_inputs(case, device, batch=None):
    """Keys lie as a projection leaves them. Some are hidden, and from the second sequence all are."""
    usual, groups, heads, length, width, dtype, mask_dtype = STEPS[case]
    step = attention.Step(batch or usual, groups, heads, length, width, 0.3, dtype, mask_dtype, device)
    query, keys, values, *masks = step.random_inputs()
    for mask in masks:
        if mask_dtype is not torch.bool:
            mask.normal_()
        mask[..., 1::3] = mask[1:2] = False if mask_dtype is torch.bool else -math.inf
    inputs = [query, keys.transpose(1, 2).contiguous().transpose(1, 2), values, *masks]
    return step, inputs, step.repeated(*exact(inputs)).to(dtype)


def awkward_update(step, inputs, rotates):
    """Also the result, the keys and the values. The cache holds no number where the new token goes."""
    query, keys, values, *masks = inputs
    new_key, new_value, position, *rotation = step.random_update(rotates and step.width > 8)
    position -= (position % 3 == 1).long()  # which the mask hides
    keys[:, :, position] = values[:, :, position] = math.nan
    new_key, new_value = torch.cat([new_key, new_value], 1).chunk(2, 1)
    update = [new_key, new_value, position, *rotation]

    query, keys, values = exact([query, keys, values])
    query = attention_op.store(query, keys, values, *exact(update))
    query, *cache = (each.to(step.dtype) for each in (query, keys, values))
    return update, [step.repeated(*exact([query, *cache, *masks])).to(step.dtype), *cache]


def assert_rounds_to(found, expected):
    assert_close(found.cpu(), expected, rtol=2 * torch.finfo(expected.dtype).eps, atol=1e-4)


@pytest.mark.parametrize("stores", [False, True])
@pytest.mark.parametrize("case", STEPS)
def test_the_kernel_on_the_hosts_threads(case, stores, tmp_path):
    step, inputs, expected = awkward_inputs(case, torch.device("cpu"))
    update, (expected, *cache) = awkward_update(step, inputs, True) if stores else ([None] * 5, [expected])
    tensors, target = [*inputs, None][:4] + update, replace(generic_gpu("sm_90a"), cores=8)
    macros, launches, workspace_bytes = attention_op.program(tensors, step.scale, target)
    assert (len(launches) > 1) == (case in ("split keys", "wide"))
    source = ON_THREADS + source_of([attention_op.FILE], macros) + "ENTRY(attend) ENTRY(combine)"
    command = ["g++", "-std=c++20", "-w", "-shared", "-fPIC", *(f"-I{each}" for each in include_folders())]
    subprocess.run([*command, "-o", tmp_path / "k.so", "-xc++", "-"], input=source.encode(), check=True)
    out, parts = torch.full_like(expected, math.nan), torch.full((workspace_bytes // 4,), math.nan)
    given = dict(zip(launches[0].arguments, (*tensors, out, parts), strict=True))
    for launch in launches:
        addresses = [None if given[name] is None else given[name].data_ptr() for name in launch.arguments]
        run = ctypes.CDLL(tmp_path / "k.so")[f"run_{launch.kernel}"]
        run(launch.grid[0], launch.block[0], (ctypes.c_void_p * len(addresses))(*addresses))
    for found, wanted in zip((out, *inputs[1:]), (expected, *cache), strict=False):
        assert_rounds_to(found, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [2, 70])
@pytest.mark.parametrize("case", STEPS)
def test_the_kernel_on_a_gpu(case, batch):
    step, (query, *rest), expected = awkward_inputs(case, torch.device("cuda", 0), batch)
    assert_rounds_to(found := step.fused(query, *rest), expected)
    misaligned = torch.cat([query[..., :1], query], -1)[..., 1:]
    assert torch.equal(step.fused(misaligned, *rest), found)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "rotates", "aligned"), [(2, True, True), (70, True, True), (2, False, True), (2, False, False)]
)
@pytest.mark.parametrize("case", STEPS)
def test_the_kernel_stores_a_token_on_a_gpu(case, batch, rotates, aligned):
    step, inputs, _ = awkward_inputs(case, torch.device("cuda", 0), batch)
    if not aligned:
        inputs[2] = torch.cat([inputs[2][..., :1], inputs[2]], -1)[..., 1:]
    update, expected = awkward_update(step, inputs, rotates)
    out = attention_op.store_and_attend(*[*inputs, None][:4], step.scale, *update)
    for found, wanted in zip((out, *inputs[1:3]), expected, strict=True):
        # Now and then a rotated element rounds the other way in float32, which moves a score.
        assert_close(found.cpu(), wanted, rtol=2 * torch.finfo(step.dtype).eps, atol=5e-3)


OUTSIDE = """import sys, torch
from metasched.torch.inductor import attention, attention_op
step = attention.Step(1, 1, 2, 129, 128, 0.3, torch.bfloat16, torch.bool, torch.device("cuda", 0))
key, value, position, *rotation = step.random_update(True)
position.fill_(int(sys.argv[1]))
attention_op.store_and_attend(*step.random_inputs(), step.scale, key, value, position, *rotation).cpu()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("position", [-1, 129])
def test_a_position_outside_the_cache_is_an_error(position):
    """In a process of its own, because a failed assertion ends the CUDA context."""
    done = subprocess.run([sys.executable, "-c", OUTSIDE, str(position)], capture_output=True, text=True)
    assert done.returncode
    assert "the new token's position lies outside the cache" in done.stderr + done.stdout


@pytest.mark.gpu
def test_a_compiled_step_reads_the_key_that_it_has_just_stored(graphs, monkeypatch):
    monkeypatch.setattr(attention, "faster_way", lambda step: step.fused)
    _, (query, keys, values, mask), _ = awkward_inputs("a block a head", torch.device("cuda", 0))

    def decode(query, keys, values, mask):
        keys[:, :, -1:] = query[:, :1] * 2
        both = (transformers.models.llama.modeling_llama.repeat_kv(each, 2) for each in (keys, values))
        return functional.scaled_dot_product_attention(query, *both, attn_mask=mask)

    found = compiled(decode)(query, keys.clone(), values, mask)
    assert_close(found, decode(query, keys, values, mask), rtol=0.02, atol=0.02)
    assert any(node.target is attention_op.attend for graph in graphs for node in graph.nodes)


@pytest.mark.parametrize("way", ["folded", "summed", "staged"])
def test_attention_for_one_token(way, graphs, monkeypatch):
    steps = []
    monkeypatch.setattr(attention, "faster_way", lambda step: steps.append(step) or getattr(step, way))
    query, keys, values = torch.randn(2, 6, 1, 8), torch.randn(2, 3, 5, 8), torch.randn(2, 3, 5, 8)
    seen = torch.tensor([[True, False, True, True, False], [False] * 5])[:, None, None]

    def several(query, keys, values, seen):
        def repeated(query, **options):
            both = (transformers.models.llama.modeling_llama.repeat_kv(each, 2) for each in (keys, values))
            return functional.scaled_dot_product_attention(query, *both, **options)

        return [
            repeated(query, attn_mask=seen),
            repeated(query, attn_mask=seen * 2.0, scale=0.7),
            functional.scaled_dot_product_attention(query[:, :3], keys, values),
            repeated(query, is_causal=True),
            repeated(query.repeat(1, 1, 2, 1)),
            repeated(query, attn_mask=query[..., :5]),
        ]

    assert_close(compiled(several)(query, keys, values, seen), several(query, keys, values, seen), **close)
    assert [step.heads for step in steps] == [2, 2, 1]


@pytest.mark.gpu
def test_the_ways_of_attention_are_raced(caplog):
    step = attention.Step(2, 2, 4, 33, 64, 0.125, torch.bfloat16, torch.bool, torch.device("cuda", 0))
    with caplog.at_level("INFO", "metasched"):
        attention_ways.gains_by_storing(step, True)
    assert all(f"{way}, saves" in caplog.text for way in ("summed", "staged", "folded", "fused", "storing"))
