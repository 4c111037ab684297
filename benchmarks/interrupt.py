"""How soon `metasched tune` exits after a Ctrl-C at a random moment, and whether it leaves files.

python benchmarks/interrupt.py [--runs 20] [--within 15] [further options of tune]
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time


def interrupt_after(seconds: float, options: list[str]) -> float:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"TMPDIR": scratch, "METASCHED_CACHE": home, "METASCHED_DB": f"{home}/db"}
        command = [sys.executable, "-m", "metasched", "tune", "256x256x256", "--time", "1h", *options]
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
            time.sleep(seconds)
            process.send_signal(signal.SIGINT)
            start = time.monotonic()
            try:
                printed = process.communicate(timeout=60)[1]
            finally:
                process.kill()
            elapsed = time.monotonic() - start
        print(
            f"after {seconds:4.1f} s and {printed.count('(id ')} trials: exit code {process.returncode} "
            f"in {elapsed:.2f} s, {len(os.listdir(scratch))} files left",
            flush=True,
        )
        if process.returncode != 130 or "Traceback" in printed:
            print(printed[-1500:])
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--within", type=float, default=15)
    arguments, options = parser.parse_known_args()
    chance = random.Random(0)
    times = [interrupt_after(chance.uniform(0.5, arguments.within), options) for _ in range(arguments.runs)]
    print(f"slowest: {max(times):.2f} s")


if __name__ == "__main__":
    main()
