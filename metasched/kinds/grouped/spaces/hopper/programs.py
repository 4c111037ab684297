"""The products of a workload, where their operands lie, and the kernels that run in turn."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tvm import tirx

from metasched.codegen.activation_rounding import Rounding
from metasched.codegen.emit import (
    WARP,
    Grid,
    Thread,
    await_previous_kernel,
    build_kernel,
    strided,
    when,
)
from metasched.codegen.inputs import Input
from metasched.codegen.values import VECTOR_BYTES, load_words, store_words
from metasched.integers import ceil_div, round_up
from metasched.kinds.grouped.spaces.gpu_routing import SortedRouting, load_int
from metasched.kinds.grouped.spaces.hopper.kernel import Block, product_kernel
from metasched.kinds.grouped.spaces.hopper.plan import Plan, Product
from metasched.runtime.artifact import WORKSPACE, TensorMap
from metasched.spaces.base import Program
from metasched.workload import DTYPES, Experts, Operand
from metasched.workload.routed import Routed

_COPY_WARPS, _COPY_VECTORS = 8, 4


class Assembly:
    """A layer is the sort, two products and the weighted sum. Without `gather`, x is copied in sorted order.

    Where activations are rounded, a kernel does so before each product: to `fp8`, or else to 16-bit numbers
    that equal code times scale.
    """

    def __init__(self, workload: Routed, gather: bool, fp8: bool) -> None:
        self.workload, self.fp8, self.workspace_bytes = workload, fp8, 0
        self.products: list[Product] = []
        # In launch order, by the ending of their names. Each takes `pdl`; None stands for a product's kernel.
        self.kernels: dict[str, Callable[[int], Any] | None] = {}
        if isinstance(workload, Experts):
            self._add_layer(workload, gather)
        else:
            a = Input(workload.operands["a"], True, run_time_rows=bool(workload.run_time_extents))
            scales = Input(workload.operands["scale_a"], True) if workload.in_type.scaled else None
            self._add(
                Product(workload, *workload.products[0], a, Input(workload.output, True), scales=scales)
            )

    def _add_layer(self, workload: Experts, gather: bool) -> None:
        routing, x = SortedRouting(workload), Input(workload.operands["x"], True)
        self.workspace_bytes, self.kernels["sort"] = routing.byte_count, routing.sort_kernel
        hidden, results = self._sorted_rows(workload.inner), self._sorted_rows(workload.hidden)
        if not gather:  # the copy has been read by the time the results take its place
            self.kernels["copy"], x = partial(_copy_kernel, routing, x, results), results
        first, second = (
            Product(
                workload, *each, source, output, routing, bias=workload.operands.get(f"{each.operand}_bias")
            )
            for each, source, output in zip(workload.products, (x, hidden), (hidden, results), strict=True)
        )
        self._add(replace(first, gather=gather, gate=workload.gate, interleaved=workload.interleaved))
        self._add(second)
        self.kernels["sum"] = partial(routing.sum_kernel, results.byte_offset, workload.in_type)

    def _sorted_rows(self, columns: int) -> Input:
        stored = Operand.dense(WORKSPACE, self.workload.in_type, (self.workload.slots, columns))
        found = Input(stored, True, self.workspace_bytes)
        self.workspace_bytes += round_up(stored.span_bytes, 256)
        return found

    def _add(self, product: Product) -> None:
        if self.workload.rounds:
            product = self._rounded(product)
        self.products.append(replace(product, ends_ready=bool(product.routing) and len(self.kernels) > 1))
        self.kernels[product.name] = None

    def _rounded(self, product: Product) -> Product:
        stored = product.source.stored
        if stored.name == WORKSPACE:
            stored = replace(stored, name=f"{WORKSPACE}_{product.source.byte_offset}")
        scaling = str(self.workload.scaling)
        rounding = Rounding(
            stored, scaling, self.workspace_bytes, packed_order=self.fp8, widened=not self.fp8
        )
        self.workspace_bytes, self.kernels[f"round_for_{product.name}"] = rounding.end, rounding.kernel
        shape = stored.rows, ceil_div(product.k, self.workload.scale_width(product.k))
        scales = Input(Operand.dense(WORKSPACE, DTYPES["float32"], shape), True, rounding.scales_offset)
        # A gather's rows are valid as they are, and need no bound.
        source = replace(rounding.codes, run_time_rows=product.source.run_time_rows)
        return replace(product, source=source, scales=scales if self.fp8 else None)

    def program(self, plans: Sequence[Plan], block: type[Block], name: str) -> Program:
        functions, maps, remaining = dict[str, Any](), dict[str, TensorMap](), iter(plans)
        for ending, make in self.kernels.items():
            kernel, own_maps = (make(plans[0].pdl), {}) if make else product_kernel(next(remaining), block)
            functions[name if len(functions) + 1 == len(self.kernels) else f"{name}_{ending}"] = kernel
            maps |= own_maps
        return Program(functions, "tirx", maps, self.workspace_bytes)


def _copy_kernel(routing: SortedRouting, x: Input, copy: Input, pdl: int) -> Any:
    """A warp for each sorted row."""
    workload, length = routing.workload, VECTOR_BYTES // x.size

    def body(thread: Thread) -> None:
        row, step = thread.block * _COPY_WARPS + thread.warp, WARP * length
        await_previous_kernel(pdl)
        with when(row < load_int("global", routing.ends(thread, workload.experts - 1))):
            token = load_int("global", routing.token_of_row(thread, row))
            with strided("first", thread.lane * length, workload.hidden, _COPY_VECTORS * step) as first:
                # Past the row's end a lane copies the last vector again, so no load waits for a branch.
                columns = [tirx.min(first + i * step, workload.hidden - length) for i in range(_COPY_VECTORS)]
                loaded = [load_words("global", x.address(thread, 0, token, k), VECTOR_BYTES) for k in columns]
                for k, words in zip(columns, loaded, strict=True):
                    store_words("global", copy.address(thread, 0, row, k), words, VECTOR_BYTES)

    blocks = ceil_div(workload.slots, _COPY_WARPS)
    grid = Grid(blocks, _COPY_WARPS * WARP, blocks_per_sm=4, dependent=bool(pdl))
    return build_kernel(grid, ["x", WORKSPACE], [], body)
