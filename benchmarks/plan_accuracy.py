"""Times `metasched plan` for Llama-3-8B, and compares its expected total with what tuning then gives.

python benchmarks/plan_accuracy.py [--time 35s] [--db FILE] [--target cuda] [--tokens 1,16,2048]

The plan starts from an empty database. `--db` names one for the tuning, so that a longer search can be
reused. With `--time none`, every workload gets the 64 trials that the plan assumes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from metasched import Matmul

LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}


def timed(*arguments):
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "metasched", *arguments, "--json"], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"metasched {arguments[0]} exited with {done.returncode}: {done.stderr[-2000:]}")
    return time.perf_counter() - start, json.loads(done.stdout)


def compare(planned, tuned):
    print(f"{'microseconds':<28}{'library':>10}{'in race':>10}{'expected':>10}{'tuned':>10}{'trials':>8}")
    sums, compared = [0.0] * 4, 0
    for plan, result in zip(planned, tuned, strict=True):
        if plan["expected_seconds"] and plan["baseline"] and result["best"] and result["baseline"]:
            raced = result["baseline"]["seconds"]
            # Where the library wins, it is what runs.
            times = (
                plan["baseline"]["seconds"],
                raced,
                plan["expected_seconds"],
                min(result["best"]["seconds"], raced),
            )
            sums = [total + plan["count"] * each for total, each in zip(sums, times, strict=True)]
            compared += 1
            cells = "".join(f"{each * 1e6:>10.1f}" for each in times)
            print(f"{Matmul.from_description(plan['workload'])!s:<28}{cells}{result['trials']:>8}")
    if not compared:
        sys.exit("no workload has both an estimate and a result")
    print(f"{f'total of {compared}/{len(planned)}':<28}" + "".join(f"{each * 1e6:>10.0f}" for each in sums))
    print(f"gain: expected {sums[0] / sums[2]:.3f}x, tuned {sums[1] / sums[3]:.3f}x")
    print(f"the expected total is off by {sums[2] / sums[3] - 1:+.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("time", "35s"), ("db", None), ("target", "cuda"), ("tokens", "1,16,2048")):
        parser.add_argument(f"--{name}", default=default)
    parser.add_argument("--config", help="another model's config.json")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_3_8B))
        model = [given.config or folder, "--tokens", given.tokens, "--target", given.target]
        seconds, planned = timed("plan", *model, "--db", f"{folder}/empty.db")
        cost = sum(each["tuning_seconds"] or 0 for each in planned)
        print(f"plan took {seconds:.1f} s, and expects 64 trials of each to take {cost:.0f} s", flush=True)
        limit = [] if given.time == "none" else ["--time", given.time]
        seconds, tuned = timed(
            "tune", "--from", *model, "--trials", "64", *limit, "--db", given.db or f"{folder}/t.db"
        )
        print(f"tune took {seconds:.1f} s")
    compare(planned, tuned)


if __name__ == "__main__":
    main()
