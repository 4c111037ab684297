"""A design space of our own for the CPU: rows in parallel, and a vector width to choose."""

import numpy as np

import metasched
from metasched.spaces import Program, Sketch, Space
from metasched.spaces.scheduling import finish


class ParallelRows(Space):
    name = "parallel_rows"

    def share(self, workload, target):
        return float(target.kind == "cpu")

    def sketches(self, workload, target):
        return [Sketch(fixed={}, choices={"lanes": {4: 1.0, 8: 1.0, 16: 2.0}})]  # value: weight

    def reject(self, workload, target, decisions):
        return "the vectors must fill a row" if workload.n % decisions["lanes"] else None

    def schedule(self, sch, workload, target, values):
        for load in ("load_a", "load_b"):
            sch.compute_inline(sch.get_sblock(load))
        product = sch.get_sblock("product")
        batch, i, j, k = sch.get_loops(product)
        vector, lane = sch.split(j, [None, values["lanes"]])
        sch.reorder(k, vector, lane)
        sch.reverse_compute_at(sch.get_sblock("store"), i)
        sch.parallel(sch.fuse(batch, i))
        sch.vectorize(lane)
        sch.decompose_reduction(product, k)

    def lower(self, workload, target, decisions, name):
        return Program({name: finish(self.scheduled(workload, target, decisions))})


workload, spaces = metasched.Matmul(64, 72, 80), [ParallelRows()]
result = metasched.tune(workload, target="cpu", spaces=spaces, db="tuning.db")
assert (result.trials, result.exhausted) == (2, True)  # 16 lanes do not divide 72

kernel = metasched.load(workload, target="cpu", db="tuning.db", vendor=False, spaces=spaces)
assert (kernel(np.ones((64, 80), np.float32), np.ones((80, 72), np.float32)) == 80).all()
print(kernel)
