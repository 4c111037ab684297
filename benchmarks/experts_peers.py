"""The operands of benchmarks/experts.py, and other libraries' kernels for them.

A contender is a function of the number of a routing.
"""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import torch
from model_timing import error_of
from quantized_peers import HUMMING_FORMATS

import metasched
from metasched.hardware import usable_cpus
from metasched.kinds.grouped.routings import timed_routings

BAND = 128  # rows of weights that are quantised, and then repeated, since that work is done on the host
CHECKED_TOKENS = 4
LIGER_KERNELS = (
    "_fused_up_proj_swiglu_kernel",
    "_fused_down_proj_kernel",
    "_token_gather_weighted_sum_kernel",
)


def draw(*shape, scale=1.0):
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(std=scale)


@functools.lru_cache(maxsize=2)
def weights_of(experts, n, k, form):
    """Their values, and what our kernels take."""
    if not form:
        return (values := draw(experts, n, k, scale=k**-0.5)), values
    band, repeats = metasched.quantize(draw(BAND, k, scale=k**-0.5), form), -(-experts * n // BAND)
    values = band.dequantize("bfloat16").repeat(repeats, 1)[: experts * n].view(experts, n, k)
    return values, band.data.repeat(repeats, 1)[: experts * n // 16]


class Layer:
    def __init__(self, workload):
        self.workload, self.x = workload, draw(workload.tokens, workload.hidden)
        self.values, self.stored = zip(
            *(weights_of(workload.experts, n, k, workload.weights) for _, n, k in workload.products),
            strict=True,
        )
        self.ids = [torch.from_numpy(each).cuda() for each in timed_routings(workload)]
        self.counts = [each.flatten().bincount(minlength=workload.experts) for each in self.ids]
        self.shares = torch.rand(workload.tokens, workload.top_k, device="cuda").bfloat16()

    def checked(self, call):
        """On the first tokens of the first routing."""
        expected = torch.zeros_like(self.x[:CHECKED_TOKENS], dtype=torch.float32)
        for token, experts in enumerate(self.ids[0][:CHECKED_TOKENS].tolist()):
            for share, expert in zip(self.shares[token], experts, strict=True):
                gate, up = (self.values[0][expert].float() @ self.x[token].float()).chunk(2)
                expected[token] += share * (self.values[1][expert].float() @ (gate * gate.sigmoid() * up))
        error = error_of(call(0)[:CHECKED_TOKENS], expected)
        assert error < (0.08 if self.workload.rounds else 0.02), f"the result is off by {error:.2g}"
        return call

    def ours(self, kernel):
        shares = self.shares.float()
        return self.checked(lambda index: kernel(self.x, *self.stored, self.ids[index], shares))

    def peers(self):
        """Each one's name, and a function that sets it up."""
        workload = self.workload
        if workload.weights:
            inputs = [None] + [{"dtype": "float8e4m3", "group_size": 128}] * workload.rounds
            settings = [(mode, each) for mode in ("indexed", "grouped_contiguous") for each in inputs]
            return [("Humming", functools.partial(self.humming, *each)) for each in settings]
        copied = workload.slots * self.values[0][0].nbytes  # by batched_mm
        names = ["grouped_mm"] + ["batched_mm"] * (copied < 1 << 30)
        return [
            *(("transformers", functools.partial(self.transformers, each)) for each in names),
            ("Liger", self.liger),
        ]

    def transformers(self, implementation):
        from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

        experts, hidden, inner = self.values[1].shape
        config = Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=inner, num_experts=experts)
        config._experts_implementation = implementation
        with torch.device("meta"):
            module = Qwen3MoeExperts(config)
        module.gate_up_proj, module.down_proj = map(torch.nn.Parameter, self.values)
        return self.checked(lambda index: module(self.x, self.ids[index], self.shares))

    def liger(self, share=slice(None)):
        from liger_kernel.ops import fused_moe

        for kernel, choices in liger_choices():
            kernel.configs = choices[share] or choices[:1]
            kernel.cache.clear()  # it would keep the choice that it made for another number of tokens
        ids = [each.int() for each in self.ids]
        apply = fused_moe.LigerFusedMoEFunction.apply
        return self.checked(lambda index: apply(self.x, *self.values, ids[index], self.shares))

    def humming(self, mode, inputs):
        """Its two products alone: no sort, no rounding of activations, no gate and no weighted sum."""
        first, second = (
            self._humming_product(values, top_k, mode, inputs)
            for values, top_k in zip(self.values, (self.workload.top_k, 1), strict=True)
        )
        return lambda index: (first(index), second(index))

    def _humming_product(self, values, top_k, mode, inputs):
        from humming.forward import may_quant_input
        from humming.layer import HummingLayer
        from humming.testing.data import generate_moe_tensors
        from humming.tune import get_heuristics_config

        (experts, n, k), slots, indexed = values.shape, self.workload.slots, mode == "indexed"
        form, padding = dict(HUMMING_FORMATS[self.workload.weights]), (256, 128)
        with torch.device("cuda"):
            layer = HummingLayer(
                n, k, form, inputs and dict(inputs), *padding, experts, torch_dtype=values.dtype
            )
        layer.load_from_unquantized(values)
        layer.transform()
        # It would choose this kernel by itself, but only after compiling those for every other size.
        chosen = get_heuristics_config(layer.humming_config, slots, gemm_type=mode)
        top_k = top_k if indexed else 1
        x, out = draw(slots // top_k, k), draw(slots, n)
        codes, scales = may_quant_input(layer.humming_config, x)
        names = "expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"
        routings = [
            dict(
                zip(
                    names, generate_moe_tensors(ids, experts, mode, chosen["block_shape"][0])[1:], strict=True
                )
            )
            for ids in self.ids
        ]
        options = {
            "top_k": top_k,
            "compute_config": {"gemm_type": mode},
            "tuning_config": chosen | {"use_pdl": True},
        }

        def call(index):
            return layer(codes, out, scales, **routings[index], **options)

        expert = self.ids[0][0, 0] if indexed else self.ids[0].min()
        error = error_of(call(0)[0], values[expert].float() @ x[0].float())
        assert error < 0.25, f"the result is off by {error:.2g}"  # Humming rounds the weights again
        return call


class Product:
    """One of a layer's two products, on rows that are sorted already."""

    def __init__(self, layer, place):
        self.b, self.ends = layer.values[place], [each.cumsum(0).int() for each in layer.counts]
        self.a = draw(layer.workload.slots, self.b.shape[2])

    def pytorch(self, index):
        return torch.nn.functional.grouped_mm(self.a, self.b.mT, offs=self.ends[index])

    def ours(self, kernel):
        error = error_of(kernel(self.a, self.b, self.ends[0]), self.pytorch(0).float())
        assert error < 0.01, f"the result is off by {error:.2g}"
        return lambda index: kernel(self.a, self.b, self.ends[index])


@functools.cache
def liger_choices():
    """Liger's own search takes 45 s a size. This keeps its deep tiles and pipelines, and is brief."""
    from liger_kernel.ops import fused_moe_kernels
    from triton.testing import do_bench

    def likely(choice):
        sizes = choice.kwargs
        if "BLOCK_H" in sizes:
            return sizes["BLOCK_H"] == 512 and sizes["BLOCK_K"] in (1, 2, 8)
        return sizes["BLOCK_K"] == 64 and choice.num_stages > 2

    kernels = [getattr(fused_moe_kernels, name) for name in LIGER_KERNELS]
    for kernel in kernels:
        kernel.do_bench = functools.partial(do_bench, warmup=1, rep=4)
    return [(kernel, list(filter(likely, kernel.configs))) for kernel in kernels]


def working(peers):
    """A peer may refuse a shape at some of its settings."""
    for name, make in peers:
        try:
            yield name, make()
        except Exception as error:
            print(f"  {name} is left out at one setting: {error!r:.300}", flush=True)


@torch.no_grad()
def _compile(workload, place):
    layer = Layer(workload)
    liger = [("Liger", functools.partial(layer.liger, slice(place, None, 6)))]
    list(working(layer.peers()[place : place + 1] if workload.weights else liger))
    weights_of.cache_clear()
    torch.cuda.empty_cache()


def compile_peers(workloads, processes=12):
    """They compile at their first call, and keep the result on disk."""
    models = dict.fromkeys(replace(each, tokens=16) for each in workloads if not each.weights)
    tasks = [(each, place) for each in workloads if each.weights for place in range(2 + 2 * each.rounds)]
    tasks += [(each, place) for each in models for place in range(6)]
    fit = max(1, torch.cuda.mem_get_info()[0] // (16 << 30))
    with ProcessPoolExecutor(
        min(usable_cpus(), processes, fit), multiprocessing.get_context("spawn")
    ) as pool:
        list(pool.map(_compile, *zip(*tasks, strict=True)))
