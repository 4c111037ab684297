"""Runs the kernel for a product with an epilogue, on one weight or on several that lie in a row."""

import json
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from metasched.dispatch.counting import Tally, tally_for
from metasched.dispatch.recording import note_call, recordings
from metasched.dispatch.selection import Choice, choose, quiet, remember
from metasched.dispatch.shortcut import Launch, launcher
from metasched.dispatch.torch_product import LAYER_DTYPES, allowed_precision
from metasched.dispatch.views import Product
from metasched.errors import InputError, NotTunedError
from metasched.hardware import resolve_target
from metasched.runtime.arrays import TorchArrays
from metasched.runtime.artifact import ROWS
from metasched.runtime.capture import loading_during_capture
from metasched.runtime.kernel import Kernel
from metasched.runtime.source import change_listeners
from metasched.runtime.torch_state import disguised, fp32_precision, readable, storage_at
from metasched.torch.searching import bucket_of, tune_missing
from metasched.workload import Matmul, Operand, Workload

_FLOAT32 = torch.float32


class Fusion(NamedTuple):
    """A call's values for the `gate`, `norm` and `constant` of its workload."""

    gate: str | None = None
    up: Any = None  # it lies as the weight does
    norm: Any = None  # the norm's weights
    epsilon: float = 0.0
    constant: bool = False

    @property
    def tensors(self) -> list[Any]:
        return [each for each in (self.up, self.norm) if each is not None]

    @property
    def fields(self) -> dict[str, Any]:
        return {
            "gate": self.gate,
            "norm": None if self.norm is None else self.epsilon,
            "constant": self.constant,
        }


@dataclass(frozen=True, slots=True)
class _Route:
    workload: Matmul | None = None
    tally: Tally | None = None
    launch: Launch | None = None  # None leaves the product to PyTorch
    copies_a: bool = False


_routes: dict[tuple[Any, ...], _Route] = {}
change_listeners.append(_routes.clear)


def stand_in(shape: Sequence[int], strides: Sequence[int] | None = None, *, dtype: Any) -> Any:
    """A tensor with a layout and no memory."""
    if strides is None:
        return torch.empty(shape, dtype=dtype, device="meta")
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def right_factor(weights: Sequence[Any], linear: bool) -> Any:
    """A stand-in for B. With `linear` the weights are [N,K], and only then can there be several."""
    first = weights[0]
    if len(weights) > 1:
        return stand_in((sum(len(each) for each in weights), first.shape[1]), dtype=first.dtype).t()
    b = stand_in(first.shape, first.stride(), dtype=first.dtype)
    return b.t() if linear else b


def _product(a: Any, b: Any, precision: str | None = None) -> Product:
    return Product.of(TorchArrays(torch, torch.device("cpu")), a, b, precision=precision)


def workload_of(a: Any, b: Any, epilogue: str, device: Any, **fields: Any) -> Matmul | None:
    """For stand-ins, under PyTorch's present settings. None if no kernel of ours could compute it."""
    if device.type not in ("cpu", "cuda") or a.dtype not in LAYER_DTYPES or a.dtype != b.dtype:
        return None
    if not a.numel() or not b.numel() or not a.ndim or b.ndim < 2 or a.shape[-1] != b.shape[-2]:
        return None
    precision = allowed_precision(a.dtype, device.type == "cuda")
    if precision and device.type == "cpu":  # no CPU kernel of ours rounds its inputs
        return None
    try:
        return replace(_product(a, b, precision).workload, epilogue=epilogue, **fields)
    except InputError:
        return None


def choice_for(workload: Matmul, device: Any, db: str | None) -> Choice:
    """Without a warning of a miss."""
    with quiet():
        return choose(workload, str(device), db, False)


def as_tuned(workload: Matmul, device: Any, db: str | None) -> Matmul:
    """A kernel that makes no use of constant weights serves them too."""
    if workload.constant and not choice_for(workload, device, db).tuned:
        return replace(workload, constant=False)
    return workload


def in_a_row(tensors: Sequence[Any]) -> bool:
    """Whether each tensor starts where the one before it ends."""
    end = tensors[0].data_ptr()
    for each in tensors:
        if each.data_ptr() != end:
            return False
        end += each.nbytes
    return True


@lru_cache(maxsize=4096)
def tensor_at(address: int, shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    """It owns no memory, so it is right only while the caller holds what lies there."""
    with torch.inference_mode(False):
        storage = storage_at(address, device, math.prod(shape) * dtype.itemsize)
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape)


def run_kernel(
    a: Any,
    weights: Sequence[Any],
    linear: bool,
    epilogue: str,
    operands: Sequence[Any],
    db: str | None,
    search: str | None = None,
    fusion: Fusion | None = None,
) -> Any:
    """`epilogue(a @ B)` for plain tensors that nothing is watching, or None if no kernel serves it.

    `a` is a matrix, a batch of them like B, or contiguous. Several weights give their results side by side,
    and their operands are a bias for each. PyTorch multiplies them as one if no kernel does. With `search`,
    the options of one as JSON, a miss tunes the range of M around it.
    """
    try:
        dtype = a.dtype
        setting = fp32_precision("cuda" if a.is_cuda else "mkldnn", "matmul") if dtype is _FLOAT32 else None
        key: tuple[Any, ...] = (linear, epilogue, db, search, setting, len(weights))
        further: Sequence[Any] = ()
        addresses = []
        if fusion:
            further = fusion.tensors
            key += (*fusion.fields.values(),)
        for each in (tensors := (a, *weights, *further, *operands)):
            if disguised(each):
                return None
            key += (each.shape, each.stride(), each.dtype, each.device)
            addresses.append(each.data_ptr())
    except RuntimeError:  # a sparse or nested tensor has no strides or no address
        return None
    route = _routes.get(key)
    if route is None:
        if not all(map(readable, tensors)):
            return None
        capturing = a.is_cuda and torch.cuda.is_current_stream_capturing()
        with loading_during_capture() if capturing else nullcontext():
            route = _find_route(
                a, weights, linear, epilogue, operands, db, None if capturing else search, fusion or Fusion()
            )
        if not (capturing and search):  # so that a later call can start the search
            remember(_routes, key, route)
    if len(weights) > 1:
        if not in_a_row(weights) or (operands and not in_a_row(operands)):
            return None
        del addresses[2 : 1 + len(weights)], addresses[3 + len(further) :]  # the first stands for them all
    c = None
    if route.launch and all(addresses):
        if route.copies_a:
            a = a.contiguous()
            addresses[0] = a.data_ptr()
        if (c := route.launch(*addresses)) is None:
            return None
    elif len(weights) > 1 and route.workload and all(addresses) and not further:
        n, k = route.workload.n, route.workload.k
        wide = (
            tensor_at(at, shape, dtype, a.device)
            for at, shape in zip(addresses[1:], ((n, k), (n,)), strict=False)
        )
        c = torch.nn.functional.linear(a, *wide)
    if route.tally and route.workload:
        route.tally.calls += 1
        if recordings:
            note_call(route.workload)
    return c


def _find_route(
    a: Any,
    weights: Sequence[Any],
    linear: bool,
    epilogue: str,
    operands: Sequence[Any],
    db: str | None,
    search: str | None,
    fusion: Fusion,
) -> _Route:
    left, right = stand_in(a.shape, a.stride(), dtype=a.dtype), right_factor(weights, linear)
    workload = workload_of(left, right, epilogue, a.device, **fusion.fields)
    if (
        workload is None
        or not _go_together(workload, a, weights, linear, operands)
        or not _fits(fusion, a, weights)
    ):
        return _Route()
    if search:
        choice_of = partial(choice_for, device=a.device, db=db)
        tune_missing({workload: 1}, a.device, db, choice_of, bucket_of, **json.loads(search))
    workload = as_tuned(workload, a.device, db)
    choice = choice_for(workload, a.device, db)
    if kernel := choice.kernel:
        wanted = kernel.workload.with_extents({ROWS: workload.m}).operands
        for candidate in (left, left.contiguous()):
            views = _product(candidate, right)
            same_layout = views.workload.layout == workload.layout
            if same_layout and _lies_as(wanted["a"], views.a) and _lies_as(wanted["b"], views.b):
                launch = launcher(kernel, workload, (*a.shape[:-1], workload.n), a.dtype, a.device)
                return _Route(
                    workload, tally_for(workload, str(a.device), choice), launch, candidate is not left
                )
        return _Route()
    return _Route(workload, tally_for(workload, str(a.device), choice))


def _go_together(
    workload: Matmul, a: Any, weights: Sequence[Any], linear: bool, operands: Sequence[Any]
) -> bool:
    """A kernel trusts its addresses, so anything amiss is left for PyTorch to compute or to refuse."""
    if any((each.dtype, each.device) != (a.dtype, a.device) for each in (*weights, *operands)):
        return False
    if not all(each.is_contiguous() for each in operands):
        return False
    if (
        not (a.is_contiguous() or a.ndim == weights[0].ndim <= 3)
        or a.shape[: weights[0].ndim - 2] != (weights[0].shape[:-2])
    ):
        return False
    sizes = [each.data_bytes for each in workload.epilogue_operands]
    if len(weights) == 1:
        return weights[0].ndim in (2, a.ndim) and sizes == [each.nbytes for each in operands]
    alike = all(each.is_contiguous() and each.shape[1:] == (workload.k,) for each in weights)
    biases = [(len(each),) for each in weights] if workload.epilogue == ("bias",) else []
    return linear and alike and len(sizes) == bool(biases) and biases == [each.shape for each in operands]


def _fits(fusion: Fusion, a: Any, weights: Sequence[Any]) -> bool:
    if any((each.dtype, each.device) != (a.dtype, a.device) for each in fusion.tensors):
        return False
    ups = [] if fusion.up is None else [(fusion.up.shape, fusion.up.stride())]
    if ups != ([(each.shape, each.stride()) for each in weights] if fusion.gate else []):
        return False
    return fusion.norm is None or (fusion.norm.shape == a.shape[-1:] and fusion.norm.is_contiguous())


def _lies_as(operand: Operand, view: Any) -> bool:
    steps = zip(view.shape, view.stride(), operand.strides, strict=True)
    return all(extent == 1 or found == wanted for extent, found, wanted in steps)


def built_default(workload: Workload, ranged: Workload, device: Any) -> Kernel:
    """A checked default kernel for `ranged`, which serves the untuned `workload`. Building one needs TVM."""
    try:
        from metasched.sources.defaults import default_kernel
    except ModuleNotFoundError as error:
        raise NotTunedError(f"{workload} is not tuned, and building a kernel needs {error.name}") from error
    return default_kernel(ranged, resolve_target(str(device)))
