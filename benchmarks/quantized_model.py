"""Llama-3-8B's sizes with packed weights, decoding under a CUDA graph, against bfloat16 under Inductor.

python benchmarks/quantized_model.py [--weights int4:g128] [--layers 8] [--sequences 1] [--db DB]

The weights are random, and the output layer stays in bfloat16. The target is twice Inductor's speed.
"""

import argparse
import copy
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import models
import torch
from model_timing import captured, error_of, race

from metasched.hardware import usable_cpus
from metasched.torch import optimize, report


def main(options):
    models.OPTIONS, start = options, time.perf_counter()
    model = models.llama()
    forward, _ = models.decode_step(model, options.sequences)
    ours = optimize(copy.deepcopy(model), weights=options.weights, db=options.db)
    print(
        f"{len(report(ours).layers)} layers were rounded by {time.perf_counter() - start:.0f} s", flush=True
    )

    search = {"db": options.db, "autotune": True, "trials": options.trials, "time": options.time}
    compiled = {f"bfloat16, {mode}": (model, {"mode": mode}) for mode in options.against}
    compiled[options.weights] = ours, {"backend": "metasched", "options": search}
    timers, outputs = {}, {}
    for name, (each, settings) in compiled.items():
        step = partial(torch.compile(forward, dynamic=False, **settings), each)
        timers[name], outputs[name] = captured(step)
        print(f"{name} was compiled by {time.perf_counter() - start:.0f} s", flush=True)
    seconds = race(timers, 21)
    mine = seconds.pop(options.weights)
    times = ", ".join(f"{name} {each * 1e6:.0f} us" for name, each in seconds.items())
    print(f"{min(seconds.values()) / mine:.3f}x (target 2); {options.weights} {mine * 1e6:.0f} us, {times}")

    # The same rounded weights under eager PyTorch tell a kernel's fault from what rounding changes.
    before = forward(model)
    names = [each.name for each in report(ours).layers]
    with ThreadPoolExecutor(usable_cpus()) as threads:
        weights = threads.map(lambda name: ours.get_submodule(name).weight.dequantize(torch.bfloat16), names)
        for name, weight in zip(names, weights, strict=True):
            model.get_submodule(name).weight.copy_(weight)
    error, change = (error_of(outputs[options.weights], each) for each in (forward(model), before))
    print(f"error {error:.0e}; rounding changed the logits by {change:.0e}")
    assert error < 0.05


if __name__ == "__main__":
    modes = ["default", "max-autotune-no-cudagraphs"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--weights", default="int4:g128")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--sequences", type=int, default=1)
    parser.add_argument("--db", default="models.db")
    parser.add_argument("--trials", type=int, default=32, help="for each workload")
    parser.add_argument("--time", default="60s", help="at most, for each search of the backend")
    parser.add_argument("--against", nargs="+", choices=modes, default=modes)
    parser.add_argument("--miniature", action="store_true", help="tries it on the CPU, in tiny sizes")
    with torch.no_grad():
        main(parser.parse_args())
