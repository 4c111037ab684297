"""How many trials `--time 10s` runs from a new process, for each shape of a file, and when its phases begin.

python benchmarks/ten_seconds.py benchmarks/suite_gpu.csv DB [EVERY]

Each shape starts with an empty database and an empty kernel cache. The results are merged into DB, for
`metasched bench`. With EVERY, only each such row is run.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import metasched
from metasched import Database


def tuned(workload, folder):
    with open(f"{folder}/shape.jsonl", "w") as file:
        print(json.dumps({"workload": workload.describe(), "count": 1}), file=file)
    command = [sys.executable, "-m", "metasched", "tune", "--from", file.name, "--time", "10s"]
    environment = os.environ | {"METASCHED_DB": f"{folder}/tuning.db", "METASCHED_CACHE": folder}
    start = time.time()
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return start, time.time() - start


def main(shapes, db, every="1"):
    counts = []
    for row in metasched.read_shapes(shapes)[:: int(every)]:
        with tempfile.TemporaryDirectory() as folder:
            start, seconds = tuned(row.workload, folder)
            with Database(f"{folder}/tuning.db") as own, Database(db) as merged:
                stored = [each.created_at.timestamp() - start for each in own.trials()]
                own.export_records(f"{folder}/records.jsonl")
                merged.import_records(f"{folder}/records.jsonl")
                gain = own.best_records()[0].speedup or 0
        counts.append(len(stored))
        print(f"{row.workload} | {len(stored)} trials, from {stored[0]:.1f} to {stored[-1]:.1f} s", end=" | ")
        print(f"{seconds:.1f} s in all | {gain:.3f}x")
    print(f"median {statistics.median(counts)}, least {min(counts)}")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
