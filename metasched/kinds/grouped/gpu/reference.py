"""One case's operands on the GPU, and the right result for any routing.

A float64 reference for each routing of a real layer would take seconds. So every row is a copy of one of 32
samples, picked at random, and each sample goes once through every group. A routing's result is then looked up
in that table. A kernel that takes the wrong row is caught 31 times out of 32, for each such row.
"""

import math
from collections.abc import Callable
from ctypes import c_double, c_int, c_int64, c_uint64, c_void_p
from typing import Any

import numpy as np

from metasched.integers import round_up
from metasched.kinds.grouped.cases import inputs_of, scaled_rows
from metasched.kinds.grouped.gpu.values import Gate, Weights, cubin_of
from metasched.kinds.grouped.reference import tensor_core_error
from metasched.kinds.grouped.routings import bounds_of, index_name
from metasched.kinds.matmul.cpu_reference import draw_values
from metasched.kinds.matmul.drawn_weights import drawn_weights
from metasched.measure.cases import GUARD_BYTES, POISON, Case
from metasched.measure.gpu_checking import CheckingGpu
from metasched.quantization.layout import from_words
from metasched.runtime.artifact import GPU_ALIGNMENT
from metasched.runtime.cuda_driver import DeviceMemory
from metasched.workload import DTYPES, Experts, Operand
from metasched.workload.formats import Packing
from metasched.workload.routed import Product, Routed

_MOST_SAMPLES, _SAMPLES_TOGETHER = 32, 8
_POOL = 4096  # of values, from which the device picks each weight
_BOUNDED_BYTES = 8
_EPSILON = DTYPES["float32"].epsilon

# Takes the addresses of a result and of an outcome.
Comparison = Callable[[int, int], None]


def checker_cubin(workload: Routed, arch: str) -> bytes:
    files = "measure/checks.cu", "kinds/grouped/gpu/checks.cu"
    return cubin_of(workload, arch, *files, POISON=POISON, POOL=_POOL, SAMPLES_TOGETHER=_SAMPLES_TOGETHER)


class DrawnCase:
    def __init__(self, workload: Routed, case: Case, gpu: CheckingGpu) -> None:
        self._workload, self._case, self._gpu = workload, case, gpu
        self._random, self._integers = np.random.default_rng(case.seed), case.draws["a"].integers
        rows = workload.rows[-1]
        self._count = min(_MOST_SAMPLES, round_up(rows, _SAMPLES_TOGETHER))
        self._picks = self._random.permutation(np.arange(rows) % self._count)
        # A gradient sums over the rows. Without signs of their own, copies of a sample would pile up.
        self._signs = self._random.choice([-1, 1], rows) if workload.layout == "tn" else None

        sampled = workload.with_rows(1, self._count)
        inputs = inputs_of(sampled, case)
        self._samples = {name: each for name, each in inputs.items() if sampled.operands[name].run_time_rows}
        self._fixed = {
            name: self.place(workload.operands[name], each)
            for name, each in inputs.items()
            if name not in self._samples
        }
        if self._samples.pop("routing_weights", None) is not None:
            shares = draw_values(self._random, case.draws["routing_weights"], (rows, workload.fan_out))
            self._shares = shares.astype(np.float32)
        if workload.layout == "tn":
            self._factors = [c_void_p(gpu.upload(inputs[name].astype(np.float32))) for name in "ab"]
            return
        for product in workload.products:
            self._draw_weights(product)
        self._table = self._tabulate(scaled_rows(workload, inputs))

    def place(self, operand: Operand, values: Any = None) -> int:
        """Between guard bands. Integers lie at the least alignment that a kernel is promised."""
        start = self._gpu.poisoned(round_up(operand.span_bytes, 256) + 2 * GUARD_BYTES + 256)
        address = start + GUARD_BYTES + GPU_ALIGNMENT * self._integers
        return address if values is None else self._gpu.upload(values, address)

    def _pool(self, values: Any) -> c_void_p:
        if values is None:
            return c_void_p()
        bits = self._random.choice(values.ravel().view(f"u{values.itemsize}"), _POOL)
        return c_void_p(self._gpu.upload(bits.astype(np.uint32)))

    def _draw_weights(self, product: Product) -> None:
        operand, launch = self._workload.operands[product.operand], self._gpu.launch
        self._fixed[operand.name] = self.place(operand)
        weights = Weights.of(self._workload, product, self._fixed)
        seed = c_uint64(int(self._random.integers(2**62)))
        if not operand.packed:
            values = draw_values(self._random, self._case.draws[operand.name], (_POOL,))
            launch("draw_plain", operand.span, weights, self._pool(values.astype(operand.dtype.numpy)), seed)
            return
        small = Packing(operand.packed.format, 512, 512)
        parts = from_words(small, drawn_weights(small, self._case).words)
        launch("draw_codes", operand.span, weights, self._pool(parts.codes), seed)
        launch("draw_scales", operand.span, weights, *map(self._pool, (parts.scales, parts.row_scales)), seed)

    def _tabulate(self, samples: Any) -> int:
        """Each group's result for each sample."""
        workload, gpu = self._workload, self._gpu
        rows, first, last = workload.group_count * self._count, workload.products[0], workload.products[-1]
        table = gpu.memory.allocate(rows * last.n * _BOUNDED_BYTES)
        inputs = gpu.upload(np.stack([samples, np.zeros_like(samples)], axis=-1).astype(np.float32))
        self._round(inputs, self._count, first.k)
        if not isinstance(workload, Experts):
            self._project(first, inputs, table, 0.0)
            return table
        with DeviceMemory() as briefly:
            sums, hidden = (briefly.allocate(rows * width * _BOUNDED_BYTES) for width in (first.n, last.k))
            self._project(first, inputs, sums, 2 * _EPSILON)
            rounding = workload.in_type.epsilon
            arguments = c_void_p(sums), c_int64(rows), c_double(rounding), c_void_p(hidden)
            gpu.launch("apply_gate", rows * last.k, Gate.of(workload), *arguments)
            self._round(hidden, rows, last.k)
            # An expert's result may wait in the dtype for the weighted sum.
            self._project(last, hidden, table, (2 + workload.top_k) * _EPSILON + rounding)
            gpu.wait()
        return table

    def _round(self, table: int, rows: int, columns: int) -> None:
        if self._workload.rounds:
            width = self._workload.scale_width(columns)
            sizes = c_int64(rows), c_int(columns), c_int(width)
            self._gpu.launch("round_to_fp8", rows * math.ceil(columns / width), c_void_p(table), *sizes)

    def _project(self, product: Product, rows: int, out: int, last_error: float) -> None:
        """`last_error` is the share of the result that the steps after the sum may lose."""
        workload, first = self._workload, product == self._workload.products[0]
        # Rounded activations span more digits than tensor cores keep of fp8 products.
        exact = first and self._integers and not workload.rounds
        self._gpu.launch(
            "project",
            workload.group_count * self._count // _SAMPLES_TOGETHER * product.n,
            Weights.of(workload, product, self._fixed),
            *(c_void_p(rows), c_int64(0 if first else self._count * product.k), c_int(self._count)),
            c_void_p(self._fixed.get(f"{product.operand}_bias")),
            *(c_double(0 if exact else tensor_core_error(workload, product.k)), c_double(last_error)),
            c_void_p(out),
        )

    def inputs(self, rows: int) -> dict[str, int]:
        """The addresses of those that do not depend on the routing."""
        operands, found = self._workload.at(rows).operands, dict(self._fixed)
        for name, samples in self._samples.items():
            picks = self._picks[:rows]
            if name == "a" and self._signs is not None:
                samples = np.concatenate([samples, -samples])
                picks = picks + self._count * (self._signs[:rows] < 0)
            found[name] = self.place(operands[name], samples[picks])
        return found

    def routed(self, rows: int, routing: Any) -> dict[str, int]:
        """The addresses of those that do. An id outside the experts must add nothing, whatever its weight."""
        workload = self._workload.at(rows)
        values = {index_name(workload): routing}
        if isinstance(workload, Experts):
            inside = (routing >= 0) & (routing < workload.experts)
            values["routing_weights"] = np.where(inside, self._shares[:rows], np.float32("nan"))
        return {name: self.place(workload.operands[name], each) for name, each in values.items()}

    def comparison(self, rows: int, routing: Any) -> Comparison:
        workload, gpu, output = self._workload, self._gpu, self._workload.at(rows).output
        if isinstance(workload, Experts):
            groups, shares = routing, self._shares[:rows]
        else:
            groups = np.searchsorted(bounds_of(routing, rows)[1:], np.arange(rows), side="right")[:, None]
            shares = np.ones(rows, np.float32)
        inside = (groups >= 0) & (groups < workload.group_count)
        entries = np.where(inside, groups * inside * self._count + self._picks[:rows, None], -1)
        arguments: tuple[Any, ...]
        if self._signs is None:
            lists = (c_void_p(gpu.upload(each)) for each in (entries.astype(np.int32), shares))
            kernel, sizes = "compare_rows", (c_int64(rows), c_int(output.columns))
            arguments = (*sizes, c_void_p(self._table), *lists, c_int(workload.fan_out))
        else:
            kernel = "compare_gradients"
            arguments = self._gradient_arguments(entries[inside], self._signs[:rows][inside[:, 0]])
        return lambda result, outcome: gpu.launch(
            kernel, output.span, c_void_p(result), *arguments, c_void_p(outcome)
        )

    def _gradient_arguments(self, entries: Any, signs: Any) -> tuple[Any, ...]:
        workload, (_, n, k) = self._workload, self._workload.products[0]
        signed, counts = (
            np.bincount(entries, each, workload.group_count * self._count).reshape(-1, self._count)
            for each in (signs, None)
        )
        errors = [[0 if self._integers else tensor_core_error(workload, k)] for k in counts.sum(axis=1)]
        lists = (c_void_p(self._gpu.upload(each.astype(np.float32))) for each in (signed, counts * errors))
        return c_int64(workload.group_count), c_int(n), c_int(k), c_int(self._count), *self._factors, *lists
