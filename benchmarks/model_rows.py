"""The rows of benchmarks/models.py. Each builds a model, checks its outputs, and gives a line of text."""

import argparse
import copy
import operator
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import side_by_side
import torch
import transformers
from model_timing import alone, captured, error_of, race, slowest_kernels, wall_timer

from metasched.hardware import usable_cpus
from metasched.torch import optimize, report
from metasched.torch.changes import lay_out
from metasched.torch.examples import Example
from metasched.torch.layers import find_layers
from metasched.torch.proposals import from_survey
from metasched.torch.survey import survey

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
MINIATURE = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
CACHED, NEW_TOKENS = 128, 16
GREEDY = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
AUTOTUNING = 0.9  # of --seconds, after which Inductor's max-autotune is given up
MAX_AUTOTUNE = "max-autotune-no-cudagraphs"  # every contender is put into a CUDA graph here
TEXT = "A kernel that wins its race alone can still slow a whole model down, so the model is timed too."


def device():
    return "cpu" if OPTIONS.miniature else "cuda"


def built(kind, config, dtype=torch.bfloat16):
    torch.manual_seed(0)
    with torch.device(device()):
        return kind.from_config(config, dtype=dtype).eval()


def llama():
    sizes = MINIATURE if OPTIONS.miniature else LLAMA_3_8B
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=OPTIONS.layers)
    return built(transformers.AutoModelForCausalLM, config)


def token_ids(model, *shape):
    shape = [min(size, 8) for size in shape] if OPTIONS.miniature else shape
    return torch.randint(model.config.vocab_size, shape, device=device())


def say(text):
    print(f"[{time.monotonic() - OPTIONS.start:3.0f} s] {OPTIONS.row}: {text}", flush=True)


def optimized(model, example, **options):
    optimize(model, example, db=OPTIONS.db, **options)
    say(report(model))
    return model


def laid_out(model, run):
    """The part of `optimize` that a compiled model needs: Q, K and V in a row. Every contender gets that."""
    layers = list(find_layers(model)[0].values())
    for change in from_survey(survey(Example(model, run), layers), None):
        if change.use.joined:
            lay_out(change, model)
    return model


def sharing_weights(model):
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def backend_options():
    return {"db": OPTIONS.db, "autotune": True, "trials": OPTIONS.trials}


def max_autotune(prepare):
    prepare("max-autotune", mode=MAX_AUTOTUNE)


def against_inductor(
    model, forward, then=lambda model, output: output, backward=False, ours=None, rival=max_autotune
):
    """`forward(model)` is compiled, and `then` follows it. Returns our seconds, and words for the table.

    The backend, on the model or on `ours`, meets Inductor's default and what `rival` prepares. That takes
    longest, so a second process runs this row too: it prepares only the rival, and times it when it is asked.
    """

    def step(function, model=model):
        with torch.set_grad_enabled(backward):
            return then(model, function(model))

    def prepare(name, model=model, **settings):
        compiled = torch.compile(forward, dynamic=False, **settings)
        timers[name], output = captured(partial(step, compiled, model))
        timers[name]()
        errors[name] = error_of(output, expected)
        say(f"{name} is compiled")

    def asked(name, job=operator.call):
        OPTIONS.partner.send((name, job))
        return OPTIONS.partner.recv()

    timers, errors, expected = {}, {}, step(forward).clone()
    if not backward:
        laid_out(model, forward)
    torch.cuda.empty_cache()
    given_up = OPTIONS.start + AUTOTUNING * OPTIONS.seconds
    if OPTIONS.is_rival:
        try:
            with side_by_side.autotuning_until(given_up):
                rival(prepare)
        except Exception:
            traceback.print_exc()
        OPTIONS.partner.send(errors)
        while True:
            name, job = OPTIONS.partner.recv()
            OPTIONS.partner.send(job(timers[name]))
    # The static cache of `generate` has the products of one sequence too.
    with side_by_side.lock("one sequence") if OPTIONS.row == "decode-1" else nullcontext():
        prepare("metasched", ours or model, backend="metasched", options=backend_options())
    prepare("default")
    is_ready = OPTIONS.partner and OPTIONS.partner.poll(max(0, given_up - time.monotonic()))
    errors |= (theirs := OPTIONS.partner.recv() if is_ready else {})
    yield
    with side_by_side.lock("gpu"):
        sides = timers | {name: partial(asked, name) for name in theirs}
        seconds, settled = race(sides, 15), alone(sides, OPTIONS.alone) if OPTIONS.alone else {}
        if OPTIONS.kernels:
            slowest = partial(slowest_kernels, count=OPTIONS.kernels)
            for name in seconds:
                say(f"{name}\n{asked(name, slowest) if name in theirs else slowest(timers[name])}")
    times = ", ".join(
        f"{name} {each * 1e6:.0f} us (error {errors[name]:.0e})" for name, each in seconds.items()
    )
    # Against eager PyTorch. Inductor rounds in other places too, which shows how much is to be expected.
    assert errors["metasched"] < max(0.02, 2 * errors["default"]), times
    notes = "; the second rival was not ready" * bool(OPTIONS.partner and not theirs)
    if settled:
        notes += "; each alone: " + ", ".join(f"{name} {each * 1e6:.0f} us" for name, each in settled.items())
    mine = seconds.pop("metasched")
    return mine, f"{min(seconds.values()) / mine:.3f}x; {times}{notes}"


def decode_step(model, sequences):
    """A function that takes the same step each time that it is given a model, and the cache that it uses."""
    prompt, new = token_ids(model, sequences, CACHED), token_ids(model, sequences, 1)
    cached = prompt.shape[1]
    cache = transformers.StaticCache(config=model.config, max_cache_len=cached + 1)
    position = torch.full_like(new, cached)
    with torch.no_grad():
        model(prompt, past_key_values=cache)

    def forward(model):
        for layer in cache.layers:
            layer.cumulative_length.fill_(cached)
        return model(new, position_ids=position, past_key_values=cache).logits

    return forward, cache


def decode(sequences):
    forward, cache = decode_step(model := llama(), sequences)
    seconds, words = yield from against_inductor(model, forward)
    read = sum(each.weight.nbytes for each in model.modules() if isinstance(each, torch.nn.Linear))
    read += sum(each.keys.nbytes + each.values.nbytes for each in cache.layers)
    if not OPTIONS.miniature:
        card = torch.cuda.get_device_properties()
        rate = 2e3 * card.memory_clock_rate * card.memory_bus_width / 8
        words += (
            f"; {read / rate / seconds:.0%} of the memory floor's speed, at the card's {rate / 1e12:.2f} TB/s"
        )
    yield words


def decode_rounded(weights):
    """Against bfloat16 under Inductor. The output layer stays in bfloat16."""
    forward, _ = decode_step(model := llama(), 1)
    if OPTIONS.is_rival:
        yield (yield from against_inductor(model, forward))[1]
    ours = optimize(copy.deepcopy(model), weights=weights, db=OPTIONS.db)

    # The same rounded weights under eager PyTorch tell a kernel's fault from what rounding changes.
    def decode_weight(name):
        decoded = ours.get_submodule(name).weight.dequantize(torch.bfloat16)
        model.get_submodule(name).weight.detach().copy_(decoded)

    with ThreadPoolExecutor(usable_cpus()) as threads:
        list(threads.map(decode_weight, [each.name for each in report(ours).layers]))
    say(f"{len(report(ours).layers)} layers are rounded")
    yield (yield from against_inductor(ours, forward, ours=ours))[1]


def decode_with_experts():
    """Qwen3-30B-A3B with 4 layers. transformers' other kernels for experts take max-autotune's place."""
    sizes = {"head_dim": 128}  # the other defaults are that model's
    if OPTIONS.miniature:
        sizes = MINIATURE | {"num_key_value_heads": 2, "num_experts": 16, "moe_intermediate_size": 32}
    config = transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=min(4, OPTIONS.layers))
    forward, _ = decode_step(model := built(transformers.AutoModelForCausalLM, config), 1)

    def batched(prepare):
        model.set_experts_implementation("batched_mm")
        prepare("batched_mm")

    yield (yield from against_inductor(model, forward, rival=batched))[1]


def forward_pass(model, *shape, **options):
    ids = token_ids(model, *shape)
    yield (yield from against_inductor(model, lambda model: model(ids, **options)[0]))[1]


def prefill():
    return forward_pass(llama(), 1, 2048, use_cache=False, logits_to_keep=1)


def bert():
    sizes = MINIATURE | {"num_hidden_layers": 1} if OPTIONS.miniature else {}
    return forward_pass(built(transformers.AutoModel, transformers.BertConfig(**sizes)), 32, 128)


def gpt2():
    config = transformers.GPT2Config(**{"n_embd": 64, "n_head": 2, "n_layer": 1} if OPTIONS.miniature else {})
    return forward_pass(built(transformers.AutoModelForCausalLM, config), 2, 1024, use_cache=False)


def lora():
    """The forward and backward pass. The optimiser's step has no product, and is left out."""
    import peft

    model = peft.get_peft_model(llama(), peft.LoraConfig(r=16, init_lora_weights=False)).train()
    ids = token_ids(model, 2, 512)

    def forward(model):
        with torch.autocast(device(), torch.bfloat16, cache_enabled=False):  # a CUDA graph allows no cache
            return model(ids, labels=ids, use_cache=False).loss

    def gradients(model, loss):
        model.zero_grad()
        loss.backward()
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])

    yield (yield from against_inductor(model, forward, gradients, backward=True))[1]


def generation_rates(before, after):
    # Random weights leave near ties between tokens, so the logits are compared while the tokens agree.
    old, new = (run(return_dict_in_generate=True, output_logits=True) for run in (before, after))
    same = int((old.sequences == new.sequences)[0, -NEW_TOKENS:].cumprod(0).sum())
    error = error_of(torch.cat(new.logits[: same + 1]), torch.cat(old.logits[: same + 1]))
    assert error < 0.05, error
    seconds = race({"before": wall_timer(before), "after": wall_timer(after)}, 31)
    rates = ", ".join(f"{NEW_TOKENS / each:.0f} tokens/s {name}" for name, each in seconds.items())
    return f"{seconds['before'] / seconds['after']:.3f}x; {rates}; {same} equal tokens, error {error:.0e}"


def generate_eagerly():
    yield  # the races of `optimize` count Python's time, so they wait until the processor is quiet
    model = llama()
    prompt, ours = token_ids(model, 1, CACHED), copy.deepcopy(model)
    # These are two of the ranges that `every-length` has tuned, if it ran on the same --db.
    example = partial(ours.generate, prompt, **GREEDY | {"max_new_tokens": 4, "min_new_tokens": 4})
    optimized(ours, example, tokens=[range(1, 17), range(65, 257)], trials=8)
    yield generation_rates(*(partial(each.generate, prompt, **GREEDY) for each in (model, ours)))


def generate_with_static_cache():
    prompt = token_ids(model := llama(), 1, CACHED)
    ours = sharing_weights(laid_out(model, prompt))
    options = backend_options() | {"mode": "reduce-overhead"}
    compiler = transformers.CompileConfig(backend="metasched", mode=None, options=options)
    before = partial(model.generate, prompt, **GREEDY, cache_implementation="static")
    after = partial(ours.generate, prompt, **GREEDY, cache_implementation="static", compile_config=compiler)
    before()
    with side_by_side.lock("one sequence"):
        after()
    say("both are compiled")
    yield
    yield generation_rates(before, after)


def every_length():
    model = llama()
    tokens = range(1, 17 if OPTIONS.miniature else 4097)
    optimized(model, token_ids(model, 1, 128), tokens=tokens, time=OPTIONS.time or "150s")
    choices = {(each.n, each.k, choice) for each in report(model).layers for choice in each.choices}
    reached = sum("time was up" not in (choice.reason or "") for *_, choice in choices)
    yield f"{report(model).elapsed:.0f} s; {reached} of {len(choices)} spans of M were searched"


def real_model(name, generates, batch):
    kind = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    inputs = transformers.AutoTokenizer.from_pretrained(name)([TEXT] * batch, return_tensors="pt")

    @torch.no_grad()
    def run(model, tokens=NEW_TOKENS):
        lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        return model.generate(**inputs, **GREEDY | lengths) if generates else model(**inputs)[0]

    # Both sides are copies, because weights that are mapped from their file are read at another speed.
    model, ours = copy.deepcopy(model), copy.deepcopy(model)
    optimized(ours, partial(run, ours, tokens=8), time=OPTIONS.time or "45s")
    torch.testing.assert_close(run(ours), run(model), rtol=1e-3, atol=1e-4)
    timers = {"before": wall_timer(partial(run, model)), "after": wall_timer(partial(run, ours))}
    seconds = race(timers, 7 if generates else 99)
    times = ", ".join(f"{each * 1e3:.1f} ms {name}" for name, each in seconds.items())
    return f"{seconds['before'] / seconds['after']:.3f}x; {times}" + "; the same tokens" * generates


GPU_ROWS = {
    "decode-1": partial(decode, 1),
    "decode-16": partial(decode, 16),
    "decode-int4": partial(decode_rounded, "int4:g128"),
    "decode-experts": decode_with_experts,
    "prefill": prefill,
    "bert": bert,
    "gpt2": gpt2,
    "lora": lora,
    "generate-static": generate_with_static_cache,
    "generate-eager": generate_eagerly,
    "every-length": every_length,
}
AGAINST_INDUCTOR = [row for row in GPU_ROWS if not row.startswith(("generate", "every"))]
CPU_ROWS = {
    f"{short}-{batch}": partial(real_model, name, generates, batch)
    for short, name, generates in [
        ("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", True),
        ("distilgpt2", "distilbert/distilgpt2", True),
        ("minilm", "sentence-transformers/all-MiniLM-L6-v2", False),
    ]
    for batch in (1, 4)
}


def begin(row, options, partner=None, is_rival=False):
    global OPTIONS
    OPTIONS = argparse.Namespace(**vars(options), row=row, partner=partner, is_rival=is_rival)
    return (GPU_ROWS | CPU_ROWS)[row]()
