"""A grouped workload from cuBLAS calls. Groups with the same number of rows share one batched call.

The calls are planned on the host from the routing, before they are timed, and quantised weights are decoded
beforehand too. So this is a measure to compare with, and cannot run in a model.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from ctypes import c_int, c_int64, c_void_p
from typing import Any

import numpy as np
from cuda.bindings import driver

from metasched.baselines.cublas_api import LIBRARY_WORKSPACE_BYTES, Gemm
from metasched.integers import round_up
from metasched.kinds.grouped.gpu.values import Gate, Weights, cubin_of
from metasched.kinds.grouped.routings import bounds_of, index_name
from metasched.runtime.artifact import ROWS, WORKSPACE
from metasched.runtime.cuda_driver import CudaModule, DeviceMemory, call, copy_to_host
from metasched.target import Target
from metasched.workload import DTYPES, DType, Experts, GroupedMatmul, Matmul
from metasched.workload.routed import Product, Routed

Step = Callable[[], object]
Run = tuple[int, int, int]  # a group, its first row, and its rows
_THREADS = 256
_MOST_PADDING = 2  # `_padded` gives no more rows than this many times the true ones


def _padded(rows: int) -> int:
    """An expert's rows are copied anyway, so they are padded to few sizes: four for each doubling."""
    step = max(16, 1 << max(0, rows.bit_length() - 3))
    return 1 << (rows - 1).bit_length() if rows <= 16 else round_up(rows, step)


@functools.lru_cache(maxsize=1024)
def _gemm(sizes: tuple[int, int, int], dtype: str, out_dtype: str, layout: str, gpu: int) -> Gemm:
    return Gemm(Matmul(*sizes, dtype=dtype, out_dtype=out_dtype, layout=layout), gpu, False)


class CublasGroups:
    def __init__(self, name: str, workload: Routed, target: Target) -> None:
        self.name, self.workload, self.target = name, workload, target
        self.factor = DTYPES["bfloat16"] if workload.in_type.scaled else workload.in_type
        # Rounding to fp8 would turn the small errors of 16-bit sums into large ones.
        self.sum = DTYPES["float32"] if workload.rounds else self.factor
        types = {"Factor": self.factor.name, "Sum": self.sum.name}
        self.kernels = CudaModule(cubin_of(workload, target.arch, "kinds/grouped/gpu/cublas.cu", **types))
        self.memory, self.decoded = DeviceMemory(), dict[int, int]()  # the latter by the stored address
        first, last = workload.products[0], workload.products[-1]
        if isinstance(workload, Experts):  # the rows, which the results then replace; the sums; their gate
            widths = [first.k * self.factor.size, first.n * self.sum.size, last.k * self.factor.size]
            sizes = [_MOST_PADDING * workload.slots * width for width in widths]
        else:
            sizes = [workload.slots * first.k * self.factor.size * bool(workload.scaling)]
        starts = np.cumsum([LIBRARY_WORKSPACE_BYTES, *(round_up(size, 256) for size in sizes)])
        *self.temporaries, self.workspace_bytes = starts.tolist()
        self._bound: dict[tuple[Any, ...], list[Step]] = {}

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Step:
        if (key := (stream, *addresses.items())) not in self._bound:
            self._bound[key] = list(_Plan(self, addresses, stream).steps())
        return lambda: [step() for step in self._bound[key]]

    def close(self) -> None:
        self.memory.close()
        self.kernels.close()


class _Plan:
    """The launches for one routing."""

    def __init__(self, library: CublasGroups, addresses: Mapping[str, int], stream: int) -> None:
        self._library, self._addresses, self._stream = library, addresses, stream
        self._workload = library.workload.with_extents({ROWS: addresses.get(ROWS, 0)})
        self._temporaries = [addresses[WORKSPACE] + at for at in library.temporaries]

    def steps(self) -> Iterator[Step]:
        index = self._workload.operands[index_name(self._workload)]
        routing = np.empty(index.span, index.dtype.numpy)
        copy_to_host(routing.ctypes.data, self._addresses[index.name], routing.nbytes)
        emit: Any = self._layer if isinstance(self._workload, Experts) else self._grouped
        yield from emit(self._workload, routing)

    def _kernel(self, name: str, rows: int, *arguments: Any) -> Step:
        blocks = max(1, min(rows, 32 * self._library.target.cores))
        return functools.partial(
            self._library.kernels.launch, name, blocks, _THREADS, self._stream, *arguments
        )

    def _upload(self, array: Any) -> int:
        address = self._library.memory.allocate(array.nbytes)
        if array.size:
            call(driver.cuMemcpyHtoDAsync, address, array.ctypes.data, array.nbytes, self._stream)
            call(driver.cuStreamSynchronize, self._stream)
        return address

    def _zeros(self, address: int, byte_count: int) -> Iterator[Step]:
        if byte_count:
            yield functools.partial(call, driver.cuMemsetD8Async, address, 0, byte_count, self._stream)

    def _rounding(self, address: int, rows: int, k: int) -> Iterator[Step]:
        if self._workload.rounds:
            sizes = c_int64(rows), c_int(k), c_int(self._workload.scale_width(k))
            yield self._kernel("round_to_fp8", rows, c_void_p(address), *sizes)

    def _weights(self, product: Product) -> int:
        workload, library, stored = self._workload, self._library, self._addresses[product.operand]
        if not workload.weights and not workload.in_type.scaled:
            return stored
        if stored not in library.decoded:
            rows = workload.group_count * product.n
            copy = library.decoded[stored] = library.memory.allocate(rows * product.k * library.factor.size)
            self._kernel("decode", rows, Weights.of(workload, product, self._addresses), c_void_p(copy))()
        return library.decoded[stored]

    def _products(self, product: Product, runs: Iterable[Run], a: int, c: int, out: DType) -> Iterator[Step]:
        (_, n, k), factor, layout = product, self._library.factor, self._workload.layout
        b, size = self._addresses["b"] if layout == "tn" else self._weights(product), factor.size
        alike: dict[tuple[int, int, int], list[tuple[int, int, int]]] = defaultdict(list)
        for group, first, rows in runs:
            if layout == "tn":
                alike[n, k, rows].append(
                    (a + first * n * size, b + first * k * size, c + group * n * k * out.size)
                )
            else:
                alike[rows, n, k].append(
                    (a + first * k * size, b + group * n * k * size, c + first * n * out.size)
                )
        workspace = {WORKSPACE: self._addresses[WORKSPACE]}
        for sizes, matrices in alike.items():
            run = _gemm(sizes, factor.name, out.name, layout, self._library.target.index).run
            # A batched call cannot see its pointers, and takes them for aligned.
            if len(matrices) == 1 or n % 8 or k % 8:
                for each in matrices:
                    yield functools.partial(
                        run, dict(zip("abc", each, strict=True)) | workspace, self._stream
                    )
            else:
                lists = self._upload(np.ascontiguousarray(np.array(matrices, np.uint64).T))
                pointers = {name: lists + 8 * len(matrices) * index for index, name in enumerate("abc")}
                yield functools.partial(run, pointers | workspace, self._stream, len(matrices))

    def _grouped(self, workload: GroupedMatmul, ends: Any) -> Iterator[Step]:
        m, n, k, out = workload.m, workload.n, workload.k, workload.output.dtype
        bounds, a, c = bounds_of(ends, m).tolist(), self._addresses["a"], self._addresses["c"]
        runs = [(group, bounds[group], bounds[group + 1] - bounds[group]) for group in range(workload.groups)]
        if workload.in_type.scaled:
            height = m if workload.scaling == "tensor" else 1
            rows = Weights(a, self._addresses["scale_a"], 1, m, k, 0, height, workload.scale_width(k))
            yield self._kernel("decode", m, rows, c_void_p(a := self._temporaries[0]))
        elif workload.rounds:
            source, a = a, self._temporaries[0]
            yield self._kernel("gather", m, c_void_p(source), c_void_p(), c_int64(m), c_int(k), c_void_p(a))
            yield from self._rounding(a, m, k)
        yield from self._products(workload.products[0], (run for run in runs if run[2]), a, c, out)
        if workload.layout != "tn":
            yield from self._zeros(c + bounds[-1] * n * out.size, (m - bounds[-1]) * n * out.size)
            return
        for group in (run[0] for run in runs if not run[2]):
            yield from self._zeros(c + group * n * k * out.size, n * k * out.size)

    def _layer(self, layer: Experts, ids: Any) -> Iterator[Step]:
        slots = np.flatnonzero((ids >= 0) & (ids < layer.experts))
        slots = slots[np.argsort(ids[slots], kind="stable")]
        busy, counts = np.unique(ids[slots], return_counts=True)
        heights = np.array([_padded(count) for count in counts.tolist()], np.int64)
        starts, rows = heights.cumsum() - heights, int(heights.sum())
        runs = list(zip(busy.tolist(), starts.tolist(), heights.tolist(), strict=True))
        places, sources = np.full(layer.slots, -1, np.int32), np.zeros(rows, np.int32)
        places[slots] = np.arange(len(slots)) + (starts - (counts.cumsum() - counts)).repeat(counts)
        sources[places[slots]] = slots // layer.top_k
        experts = c_void_p(self._upload(busy.repeat(heights).astype(np.int32)))

        def operand(name: str) -> c_void_p:
            return c_void_p(self._addresses.get(name))

        (outer, sums, hidden), (first, second) = self._temporaries, layer.products
        sizes = c_int64(rows), c_int(layer.hidden)
        yield self._kernel(
            "gather", rows, operand("x"), c_void_p(self._upload(sources)), *sizes, c_void_p(outer)
        )
        yield from self._rounding(outer, rows, layer.hidden)
        yield from self._products(first, runs, outer, sums, self._library.sum)
        arguments = c_void_p(sums), experts, operand("gate_up_bias"), c_int64(rows), c_void_p(hidden)
        yield self._kernel("apply_gate", rows, Gate.of(layer), *arguments)
        yield from self._rounding(hidden, rows, layer.inner)
        yield from self._products(second, runs, hidden, outer, self._library.factor)
        yield self._kernel(
            *("combine", layer.tokens, c_void_p(outer), c_void_p(self._upload(places)), experts),
            *(operand("routing_weights"), operand("down_bias")),
            *(c_int64(layer.tokens), c_int(layer.top_k), c_int(layer.hidden), operand("y")),
        )
