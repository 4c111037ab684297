"""A whole workload on cuBLAS: its product, then one elementwise kernel for what it cannot fuse."""

import math
from collections.abc import Callable, Mapping

from metasched.baselines.block_scales import BlockScales
from metasched.baselines.cublas_api import LIBRARY_WORKSPACE_BYTES, Gemm, LtMatmul
from metasched.baselines.cublas_enums import lt_epilogue
from metasched.baselines.cuda_c import View, support_cubin, view_array
from metasched.integers import ceil_div, round_up
from metasched.records import VendorCall
from metasched.runtime.artifact import WORKSPACE
from metasched.runtime.cuda_driver import CudaModule
from metasched.target import Target
from metasched.workload import Matmul
from metasched.workload.epilogue import ACCUMULATE, TENSOR_SCALES

_THREADS = 256


class CublasMatmul:
    def __init__(self, call: VendorCall, workload: Matmul, target: Target) -> None:
        self.name, self._workload = call.name, workload
        code, fused = lt_epilogue(workload, bool(call.options.get("fused")))
        taken = fused + sum(step in TENSOR_SCALES for step in workload.steps)
        # beta adds C before the library's own epilogue, and we add it after ours.
        by_beta = workload.steps[taken:] == (ACCUMULATE,) and not fused
        self._steps = () if by_beta else workload.steps[taken:]
        self._product: Gemm | LtMatmul
        if "algorithm" in call.options:
            pointers = [step.operand for step in workload.steps[:taken] if step.operand]
            pointers += ["scale_a", "scale_b"] * (workload.scaling == "block")
            self._product = LtMatmul(
                workload, target.index, by_beta, code, pointers, call.options["algorithm"]
            )
        else:
            self._product = Gemm(workload, target.index, by_beta)

        c = workload.operands["c"]
        self._product_aside = ACCUMULATE in self._steps
        self.workspace_bytes = LIBRARY_WORKSPACE_BYTES + c.span_bytes * self._product_aside
        self._scales = BlockScales(workload, target.arch) if workload.scaling == "block" else None
        self._scales_at = round_up(self.workspace_bytes, 256)
        if self._scales:
            self.workspace_bytes = self._scales_at + self._scales.workspace_bytes
        vector = math.gcd(16 // c.dtype.size, c.columns, c.pitch, c.stride)
        self._threads = math.prod(c.extents) // vector
        self._elementwise = None
        if self._steps:
            constants = {"VECTOR": vector, "WIDE_INDEX": int(self._threads >= 2**31 // vector)}
            cubin = support_cubin("baselines/elementwise.cu", workload, self._steps, target.arch, **constants)
            self._elementwise = CudaModule(cubin)

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], None]:
        operands = self._workload.operands
        product = addresses[WORKSPACE] + LIBRARY_WORKSPACE_BYTES if self._product_aside else addresses["c"]
        product_addresses = {**addresses, "c": product}
        names = [step.operand for step in self._steps if step.operand]
        views = (
            View.of(operands["c"], product),
            View.of(operands["c"], addresses["c"]),
            view_array([View.of(operands[name], addresses[name]) for name in names]),
        )

        def run() -> None:
            if self._scales:
                product_addresses.update(
                    self._scales.rearrange(addresses, addresses[WORKSPACE] + self._scales_at, stream)
                )
            self._product.run(product_addresses, stream)
            if self._elementwise:
                self._elementwise.launch(
                    "elementwise", ceil_div(self._threads, _THREADS), _THREADS, stream, *views
                )

        return run

    def close(self) -> None:
        self._product.close()
        if self._scales:
            self._scales.close()
        if self._elementwise:
            self._elementwise.close()
