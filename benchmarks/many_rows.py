"""Times `tune --from` on long lists: until its first trial, and until it ends.

python benchmarks/many_rows.py [cpu | cuda]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(rows, target, folder):
    file = Path(folder, f"{rows}.csv")
    file.write_text("m,n,k\n" + "".join(f"{1 + i % 250},{64 + i // 250},128\n" for i in range(rows)))
    command = ["tune", "--from", file, "--time", "10s", "--target", target, "--db", f"{folder}/{rows}.db"]
    start, first = time.perf_counter(), None
    with subprocess.Popen(
        [sys.executable, "-m", "metasched", *command],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        for line in process.stderr:
            if first is None and ": trial " in line:
                first = time.perf_counter() - start
    if process.returncode or first is None:
        sys.exit(f"tune exited with {process.returncode}: {line}")
    print(f"{rows:,} rows: first trial after {first:.1f} s, ended after {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for rows in (5_000, 50_000):
            measure(rows, sys.argv[1] if len(sys.argv) > 1 else "auto", folder)
