"""Tunes a matmul on the GPU, or on the CPU if there is none, and calls it on NumPy arrays."""

import numpy as np

import metasched

workload = metasched.Matmul(256, 384, 128)
result = metasched.tune(workload, trials=6, db="tuning.db")
print(f"{result.best.seconds * 1e6:.1f} us on {result.target}; {result.speedup:.2f}x {result.baseline.name}")

kernel = metasched.load(workload, db="tuning.db")
random = np.random.default_rng(0)
a, b = random.random((256, 128), np.float32), random.random((128, 384), np.float32)
np.testing.assert_allclose(kernel(a, b), a @ b, rtol=1e-5)

with metasched.Database("tuning.db") as database:
    for record in database.trials(workload):
        print(record.id, record.status, record.seconds, record.space, record.decisions)
