"""The rotation and the cache's update that the backend moves into its attention, and those that must stay."""

import copy
import re
from unittest import mock

import pytest
import torch
import transformers
from compiling import compiled
from torch._inductor.graph import GraphLowering
from torch.nn import functional
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb, repeat_kv

from metasched.torch.inductor import attention
from metasched.torch.inductor.attention_op import store, store_and_attend

pytestmark = pytest.mark.usefixtures("fresh_compiler")

SIZES = {"vocab_size": 64, "hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
GROUPED = SIZES | {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 32}
# Whether the query and the key are rotated as a whole, and by transformers' usual steps.
FAMILIES = {
    "llama": (GROUPED, True),
    "mistral": (GROUPED, True),
    "qwen3": (GROUPED | {"num_key_value_heads": 4}, True),
    "gpt2": (SIZES, False),
    "gpt_neox": (SIZES | {"intermediate_size": 64}, False),
}
nearly = {"rtol": 0.02, "atol": 0.02}


@pytest.fixture
def rotations(monkeypatch):
    """Says of each update that was moved whether it rotates. On the CPU, PyTorch stands in for the kernel."""
    found = []

    def on_the_cpu(query, keys, values, mask, scale, *update):
        query = store(query, keys, values, *update)
        return functional.scaled_dot_product_attention(
            query, keys, values, mask, scale=scale, enable_gqa=True
        ).contiguous()

    monkeypatch.setattr(attention, "gains_by_storing", lambda step, rotates: not found.append(rotates))
    with torch.library._scoped_library("metasched", "IMPL") as library:
        library.impl(store_and_attend, on_the_cpu, "CPU")
        yield found


def decode(family, device, **options):
    """Compares some steps and their caches. Returns Inductor's code."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family][0])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval().to(device)
    tokens, cache = torch.randint(64, (2, 8), device=device), transformers.StaticCache(config, 9)
    model(tokens[:, :5], past_key_values=cache)
    ours, step, code = copy.deepcopy(cache), compiled(model, **options), []
    for layer in ours.layers:
        for each in (layer.keys, layer.values, layer.cumulative_length):
            torch._dynamo.mark_static_address(each)
    for token in tokens[:, 5 : 6 if family == "mistral" else 8].split(1, 1):  # it compiles each step anew
        with mock.patch.object(GraphLowering, "save_output_code", code.append):
            found = step(token.clone(), past_key_values=ours)
        assert_close(found.logits, model(token, past_key_values=cache).logits, **nearly)
        for one, other in zip(ours.layers, cache.layers, strict=True):
            assert_close((one.keys, one.values), (other.keys, other.values), **nearly)
            assert one.get_seq_length() == other.get_seq_length()
    return "".join(code[-1:])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_models_update_moves_into_attention(family, rotations, graphs):
    decode(family, "cpu")
    assert rotations == [FAMILIES[family][1]] * 2
    assert not any("index_" in str(node.target) for graph in graphs for node in graph.nodes)


@pytest.mark.parametrize(
    ("device", "mode"),
    [
        ("cpu", None),
        *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in (None, "reduce-overhead")),
    ],
)
def test_inductor_neither_copies_the_cache_nor_counts_before_a_later_layer(device, mode, rotations):
    call = decode("llama", device, mode=mode)
    lines = re.findall(
        r"^ +(?:buf\d+ = )?(torch\.ops\.metasched\.store_and_attend.*|cpp_fused\w+|triton_\w+\.run)",
        call,
        re.M,
    )
    places = [place for place, line in enumerate(lines) if "store_and_attend" in line]
    assert len(places) == 2
    assert all(re.search(r"default\(.*, arg\d+_1, arg\d+_1, ", lines[place]) for place in places)
    if device == "cuda":
        assert len(lines[places[0] : places[1]]) <= 4  # attention, two norms and the gate


def attends(change):
    def step(query, key, value, keys, values, position, cosines, sines):
        query, key = apply_rotary_pos_emb(query, key, cosines, sines)
        keys.index_copy_(2, position, key)
        values.index_copy_(2, position + 1 if change == "two positions" else position, value)
        other = None
        if change == "the cache is read":
            other = keys.sum()
        elif change == "the key is returned":
            other = key
        elif change == "the position moves on":
            position.add_(1)
        elif change == "the value is overwritten":
            value[0].zero_()
        elif change == "the sines are overwritten":
            sines.zero_()
        return functional.scaled_dot_product_attention(query, repeat_kv(keys, 2), repeat_kv(values, 2)), other

    return step


@pytest.mark.parametrize(
    ("change", "moved"),
    [
        ("nothing", [True]),
        ("the key is returned", [False]),
        ("the sines are overwritten", [False]),
        ("two positions", []),
        ("the cache is read", []),
        ("the position moves on", []),
        ("the value is overwritten", []),
    ],
)
def test_what_cannot_wait_stays(change, moved, rotations, graphs):
    shapes = (1, 4, 1, 16), *[(1, 2, 1, 16)] * 2, *[(1, 2, 5, 16)] * 2, *[(1, 1, 16)] * 2
    inputs = [torch.randn(each, dtype=torch.float16) for each in shapes]
    inputs.insert(5, torch.tensor([2]))
    ours = copy.deepcopy(inputs)
    assert_close((compiled(attends(change))(*ours), ours), (attends(change)(*inputs), inputs), **nearly)
    assert rotations == moved


def test_a_cache_that_sequences_share_is_updated_by_itself(rotations, graphs):
    def step(query, new, keys, values, position):
        keys.index_copy_(2, position, new)
        values.index_copy_(2, position, new)
        shared = (
            each[:, :, None, :, :].expand(3, 2, 2, 5, 16).reshape(3, 4, 5, 16) for each in (keys, values)
        )
        return functional.scaled_dot_product_attention(query, *shared)

    shapes = (3, 4, 1, 16), (1, 2, 1, 16), *[(1, 2, 5, 16)] * 2
    inputs = [*(torch.randn(each, dtype=torch.float16) for each in shapes), torch.tensor([2])]
    assert_close(compiled(step)(*copy.deepcopy(inputs)), step(*inputs), **nearly)
    assert rotations == []
