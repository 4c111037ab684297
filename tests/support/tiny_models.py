"""Tiny random models of transformers' own classes, with sizes that repeat so that few kernels serve them."""

import functools
from contextlib import contextmanager

import torch
import transformers
from untimed import tuned_without_a_race

import metasched
from metasched import Matmul
from metasched.torch.timing import Comparison

WIDTH = 32


def product(n=WIDTH, epilogue="", **options):
    """Of a layer with WIDTH inputs, for up to 16 rows."""
    return Matmul(**{"m": 16, "n": n, "k": WIDTH, "layout": "nt", "min_m": 1, "epilogue": epilogue} | options)


PLAIN, GATE_UP, QKV = product(), product(2 * WIDTH), product(3 * WIDTH)
BIASED, BIASED_QKV = product(epilogue="bias"), product(3 * WIDTH, "bias")
CONV, HALF = product(layout="nn", epilogue="bias"), product(epilogue="bias", dtype="bf16")
GATE, RESIDUAL = product(epilogue="silu+mul"), product(epilogue="add")
NORMED_GATE = product(gate="silu", norm=1e-6)
FOR_INPUT, FOR_WEIGHT = product(layout="nn"), Matmul(WIDTH, WIDTH, 8, layout="tn")
BATCHED = Matmul(4, WIDTH, WIDTH, 2)
OF_LAYERS = PLAIN, GATE_UP, QKV, BIASED, BIASED_QKV, CONV, HALF, FOR_INPUT, FOR_WEIGHT


@functools.cache
def _database(folder, target):
    """Bundling builds all its kernels at once, and later bundles find them in the cache."""
    db = folder / f"planted-{target.kind}.db"
    for workload in (*OF_LAYERS, GATE, RESIDUAL, BATCHED, NORMED_GATE):
        tuned_without_a_race(workload, target, db)
    metasched.bundle(db.with_suffix(".zip"), db=db)
    return db


def planted(folders, target, *workloads):
    """A bundle in which our kernels serve just these workloads. Nothing is searched with a bundle."""
    file = folders.mktemp("planted") / "kernels.zip"
    metasched.bundle(file, workloads, db=_database(folders.getbasetemp(), target))
    return str(file)


@contextmanager
def hits():
    """Afterwards, how often a kernel of ours ran for each workload."""

    def counts():
        return {(each.workload, each.device): each.hits for each in metasched.coverage() if each.kernel}

    before, found = counts(), {}
    yield found
    found |= {
        key[0]: count - before.get(key, 0) for key, count in counts().items() if count != before.get(key, 0)
    }


def _built(kind, config, device):
    torch.manual_seed(0)
    model = kind(config).to(device).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # zeros would hide a bias that is dropped or mixed up
            torch.nn.init.normal_(parameter)
    return model


def llama(device="cpu", layers=1, **options):
    config = transformers.LlamaConfig(
        vocab_size=WIDTH,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=2,
        initializer_range=0.2,
        **options,
    )
    return _built(transformers.LlamaForCausalLM, config, device)


def gpt2(device="cpu"):
    config = transformers.GPT2Config(
        vocab_size=WIDTH, n_embd=WIDTH, n_inner=WIDTH, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return _built(transformers.GPT2LMHeadModel, config, device)


def bert(device="cpu"):
    config = transformers.BertConfig(
        vocab_size=WIDTH,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return _built(transformers.BertModel, config, device)


def token_ids(*shape, device="cpu"):
    return torch.randint(3, WIDTH, shape, generator=torch.Generator().manual_seed(1)).to(device)


def races_give(monkeypatch, module, speedup):
    """Both sides still run. Only their times are made up."""

    def made_up(before, after, *_):
        before(), after()
        return Comparison.of([(speedup() if callable(speedup) else speedup, 1.0)])

    monkeypatch.setattr(module, "compare", made_up)
