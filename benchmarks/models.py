"""Whole models on transformers' own classes, before and after `optimize` and the compile backend.

python benchmarks/models.py gpu | cpu | ROW... [--db DB] [--time 2m]

GPU rows use random weights in bf16. Those that are compiled run under a CUDA graph, against the faster of
Inductor's modes. CPU rows download real models, and run them eagerly. Every row checks the outputs.
"""

import argparse
import copy
import random
import statistics
import tempfile
import time
from functools import partial

import torch
import transformers

from metasched.torch import optimize, report

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
MINIATURE = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
CACHED, NEW_TOKENS = 128, 32
GREEDY = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
READ_RATE = 4.6e12  # bytes a second: the best that a kernel was seen to read on an H200
TEXT = "A kernel that wins its race alone can still slow a whole model down, so the model is timed too."


def race(timers, rounds):
    """Median seconds by name. The contenders take turns, because clocks drift with heat."""
    samples = {name: [] for name in timers}
    for _ in range(rounds + 1):
        for name in random.sample(list(timers), len(timers)):
            samples[name].append(timers[name]())
    return {name: statistics.median(found[1:]) for name, found in samples.items()}


def wall_timer(run):
    def seconds():
        start = time.perf_counter()
        run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return seconds


def captured(run):
    """A timer of the run as a CUDA graph, and the tensor that each replay writes."""
    if OPTIONS.miniature:
        return wall_timer(run), run()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        output = run()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def seconds(replays=5):
        graph.replay()  # keeps the GPU busy while the others are queued
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / replays

    return seconds, output


def error_of(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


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


def optimized(model, example, **options):
    start = time.perf_counter()
    optimize(model, example, **{"db": OPTIONS.db, "time": OPTIONS.time} | options)
    print(f"optimize took {time.perf_counter() - start:.0f} s: {report(model)}")
    return model


def against_inductor(model, forward, then=lambda model, output: output, backward=False):
    """`forward(model)` is compiled, and `then` follows it. Returns our seconds, and words for the table."""

    def step(function, model):
        with torch.set_grad_enabled(backward):
            return then(model, function(model))

    expected, timers, outputs = step(forward, model).clone(), {}, {}
    for mode in OPTIONS.against:
        function = torch.compile(forward, mode=mode, dynamic=False)
        timers[mode], outputs[mode] = captured(partial(step, function, model))
    # Eager times say nothing of a graph's, so `optimize` only tunes, and lays the weights in a row.
    ours = optimized(copy.deepcopy(model), partial(step, forward), backward=backward, measure=False)
    options = {"db": OPTIONS.db, "autotune": True, "time": OPTIONS.fusion_time}
    function = torch.compile(forward, backend="metasched", options=options, dynamic=False)
    timers["metasched"], outputs["metasched"] = captured(partial(step, function, ours))
    seconds = race(timers, 21)
    errors = {name: error_of(output, expected) for name, output in outputs.items()}
    # Against eager PyTorch. Inductor rounds in other places too, which shows how much is to be expected.
    assert errors["metasched"] < max(0.02, 2 * errors[OPTIONS.against[0]]), errors
    times = ", ".join(
        f"{name} {each * 1e6:.0f} us (error {errors[name]:.0e})" for name, each in seconds.items()
    )
    mine = seconds.pop("metasched")
    return mine, f"{min(seconds.values()) / mine:.3f}x; {times}"


def decode(sequences):
    model = llama()
    prompt, new = token_ids(model, sequences, CACHED), token_ids(model, sequences, 1)
    cached = prompt.shape[1]
    cache = transformers.StaticCache(config=model.config, max_cache_len=cached + 1)
    position = torch.full_like(new, cached)
    with torch.no_grad():
        model(prompt, past_key_values=cache)

    def forward(model):
        for layer in cache.layers:  # so that every step is the same one
            layer.cumulative_length.fill_(cached)
        return model(new, position_ids=position, past_key_values=cache).logits

    seconds, words = against_inductor(model, forward)
    read = sum(each.weight.nbytes for each in model.modules() if isinstance(each, torch.nn.Linear))
    read += sum(each.keys.nbytes + each.values.nbytes for each in cache.layers)
    return f"{words}; {read / READ_RATE / seconds:.0%} of the memory floor's speed"


def forward_pass(model, *shape, **options):
    ids = token_ids(model, *shape)
    return against_inductor(model, lambda model: model(ids, **options)[0])[1]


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

    return against_inductor(model, forward, gradients, backward=True)[1]


def generate(static):
    model = llama()
    prompt, ours = token_ids(model, 1, CACHED), copy.deepcopy(model)
    optimized(ours, lambda: ours.generate(prompt, **GREEDY))
    options = {"db": OPTIONS.db, "autotune": True, "time": OPTIONS.fusion_time, "mode": "reduce-overhead"}
    settings = {"cache_implementation": "static"} if static else {}
    compiler = {"compile_config": transformers.CompileConfig(backend="metasched", mode=None, options=options)}
    runs = {
        "before": partial(model.generate, prompt, **GREEDY, **settings),
        "after": partial(ours.generate, prompt, **GREEDY, **settings, **compiler if static else {}),
    }
    # Random weights leave near ties between tokens, so the logits are compared while the tokens agree.
    old, new = (run(return_dict_in_generate=True, output_logits=True) for run in runs.values())
    same = int((old.sequences == new.sequences)[0, -NEW_TOKENS:].cumprod(0).sum())
    error = error_of(torch.cat(new.logits[: same + 1]), torch.cat(old.logits[: same + 1]))
    assert error < 0.05, error
    seconds = race({name: wall_timer(run) for name, run in runs.items()}, 7)
    rates = ", ".join(f"{NEW_TOKENS / each:.0f} tokens/s {name}" for name, each in seconds.items())
    return f"{seconds['before'] / seconds['after']:.3f}x; {rates}; {same} equal tokens, error {error:.0e}"


def every_length():
    model = llama()
    with tempfile.TemporaryDirectory() as folder:
        optimized(
            model, token_ids(model, 1, 128), tokens=range(1, 4097), db=f"{folder}/empty.db", time="170s"
        )
    choices = {(each.n, each.k, choice) for each in report(model).layers for choice in each.choices}
    reached = sum("time was up" not in (choice.reason or "") for *_, choice in choices)
    return f"{report(model).elapsed:.0f} s; {reached} of {len(choices)} spans of M were searched"


def real_model(name, generates, batch):
    kind = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    inputs = transformers.AutoTokenizer.from_pretrained(name)([TEXT] * batch, return_tensors="pt")

    @torch.no_grad()
    def run(model):
        return model.generate(**inputs, **GREEDY) if generates else model(**inputs)[0]

    # Both sides are copies, because weights that are mapped from their file are read at another speed.
    model, ours = copy.deepcopy(model), optimized(copy.deepcopy(model), run)
    torch.testing.assert_close(run(ours), run(model), rtol=1e-3, atol=1e-4)
    timers = {"before": wall_timer(partial(run, model)), "after": wall_timer(partial(run, ours))}
    seconds = race(timers, 9 if generates else 99)
    times = ", ".join(f"{each * 1e3:.1f} ms {name}" for name, each in seconds.items())
    return f"{seconds['before'] / seconds['after']:.3f}x; {times}" + "; the same tokens" * generates


GPU_ROWS = {
    "decode-1": partial(decode, 1),
    "decode-16": partial(decode, 16),
    "prefill": prefill,
    "bert": bert,
    "gpt2": gpt2,
    "lora": lora,
    "generate-eager": partial(generate, False),
    "generate-static": partial(generate, True),
    "every-length": every_length,
}
CPU_ROWS = {
    f"{short}-{batch}": partial(real_model, name, generates, batch)
    for short, name, generates in [
        ("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", True),
        ("distilgpt2", "distilbert/distilgpt2", True),
        ("minilm", "sentence-transformers/all-MiniLM-L6-v2", False),
    ]
    for batch in (1, 4)
}

if __name__ == "__main__":
    rows, modes = GPU_ROWS | CPU_ROWS, ["default", "max-autotune-no-cudagraphs"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="+", choices=["gpu", "cpu", *rows], metavar="ROW", help=", ".join(rows))
    parser.add_argument("--db", default="models.db")
    parser.add_argument("--time", default="60s", help="for each call of optimize")
    parser.add_argument("--fusion-time", default="30s", help="for the backend's search in each graph")
    parser.add_argument("--layers", type=int, default=8, help="of Llama")
    parser.add_argument("--against", nargs="+", choices=modes, default=modes)
    parser.add_argument(
        "--miniature", action="store_true", help="tries the GPU rows on the CPU, in tiny sizes"
    )
    OPTIONS = parser.parse_args()
    table = []
    for row in (row for word in OPTIONS.rows for row in {"gpu": GPU_ROWS, "cpu": CPU_ROWS}.get(word, [word])):
        torch.compiler.reset()
        table.append(f"{row}: {rows[row]()}")
        print(table[-1], flush=True)
    print("", *table, sep="\n")
