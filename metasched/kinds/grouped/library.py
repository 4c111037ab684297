"""A grouped workload as users write it with NumPy or PyTorch: a loop over the groups that have rows."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from metasched.baselines.numpy_matmul import NumpyMath, array_at
from metasched.errors import InputError
from metasched.kinds.grouped.cases import scaled_rows, spread
from metasched.kinds.grouped.gating import gated
from metasched.kinds.grouped.routings import bounds_of
from metasched.quantization import PackedWeight
from metasched.quantization.activations import rounded_activations
from metasched.runtime.artifact import ROWS
from metasched.workload import Experts, GroupedMatmul, Operand
from metasched.workload.experts import CLAMPED, Gate
from metasched.workload.formats import TILE_ROWS
from metasched.workload.routed import Product, Routed

Arrays = Mapping[str, Any]


class NumpyLibrary(NumpyMath):
    """Narrow inputs are widened first, because NumPy has BLAS only from float32 up."""

    def view(self, address: int, operand: Operand) -> Any:
        return array_at(address, operand).reshape(operand.shape)

    def factor(self, array: Any) -> Any:
        return array.astype(np.float32, copy=False)

    def at_most(self, x: Any, limit: float) -> Any:
        return np.minimum(x, limit)

    def gated(self, gate: Gate, g: Any, up: Any) -> Any:
        return gated(gate, self, g, up)

    def zeros(self, *shape: int) -> Any:
        return np.zeros(shape, np.float32)

    def multiply(self, a: Any, b: Any, out: Any) -> None:
        np.matmul(self.factor(a), self.factor(b), out=out, casting="unsafe")


class TorchLibrary:
    """In the operands' own dtype, as transformers runs it."""

    def __init__(self) -> None:
        import torch

        from metasched.baselines.torch_matmul import tensor_at

        self.view, self.zeros = tensor_at, torch.zeros
        self.multiply, self.sigmoid = lambda a, b, out: torch.mm(a, b, out=out), torch.sigmoid
        gelu = torch.nn.functional.gelu
        self._activations = {
            "silu": torch.nn.functional.silu,
            "gelu": gelu,
            "gelu_tanh": functools.partial(gelu, approximate="tanh"),
        }

    def factor(self, tensor: Any) -> Any:
        return tensor

    def at_most(self, x: Any, limit: float) -> Any:
        return x.clamp(max=limit)

    def gated(self, gate: Gate, g: Any, up: Any) -> Any:
        activation = self._activations.get(gate.name)
        return activation(g) * up if activation else gated(gate, self, g, up)


def clamp_of(module: Any) -> tuple[Any, Any]:
    """The alpha and the limit of transformers' experts, under the names that models use. No limit is 0."""
    alpha = getattr(module, "alpha", None) or getattr(module, "swiglu_alpha", None) or 1.0
    return alpha, getattr(module, "limit", None) or getattr(module, "swiglu_limit", None) or 0.0


def gate_of(module: Any) -> tuple[str, bool] | None:
    """Of transformers' experts: the activation, and whether gate and up alternate.

    A model may define any gate, so ours are tried. None if it is none of them.
    """
    import torch

    sizes = torch.logspace(-2, 6, 64, dtype=torch.float64, device="cpu")
    values = torch.cat([-sizes, sizes])
    g, up = (each.flatten()[None] for each in torch.meshgrid(values, values[::9], indexing="ij"))
    names = ["silu", "gelu", "gelu_tanh"]
    alpha, limit = map(float, clamp_of(module))
    with suppress(InputError):  # there is no limit, or none that a kernel takes
        names += [str(Gate.parse(Gate(CLAMPED, alpha, limit, offset))) for offset in (1.0, 0.0)]
    for interleaved in (False, True):
        sums = torch.stack([g, up], -1).flatten(1) if interleaved else torch.cat([g, up], 1)
        try:
            theirs = module._apply_gate(sums)
        except (RuntimeError, TypeError, ValueError):  # it has weights of its own, say
            return None
        for name in names:
            if theirs.shape == g.shape and torch.allclose(
                theirs, TorchLibrary().gated(Gate.parse(name), g, up), 1e-6, 1e-6
            ):
                return name, interleaved
    return None


def _rounded(workload: Routed, rows: Any) -> Any:
    return rounded_activations(rows, str(workload.scaling)) if workload.rounds else rows


def _runs(ends: Any, rows: int) -> Iterator[tuple[int, slice]]:
    """Of the groups that have rows."""
    bounds = bounds_of(ends, rows)
    return (
        (group, slice(*bounds[group : group + 2].tolist()))
        for group in np.flatnonzero(np.diff(bounds)).tolist()
    )


class EachGroup:
    workspace_bytes = 0

    def __init__(self, name: str, workload: Routed, library: NumpyLibrary | TorchLibrary) -> None:
        self.name, self._workload, self._library = name, workload, library
        self._decoded: dict[tuple[int, int], Any] = {}  # by the packed weights' address, and the group

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], object]:
        workload = self._workload.with_extents({ROWS: addresses.get(ROWS, 0)})
        arrays = {name: self._library.view(addresses[name], each) for name, each in workload.operands.items()}
        compute: Any = self._layer if isinstance(workload, Experts) else self._grouped
        call = functools.partial(compute, workload, arrays)
        if workload.weights:
            call()  # decodes what this routing needs, which is not to be timed
        return call

    def _matrix(self, workload: Routed, arrays: Arrays, product: Product, group: int) -> Any:
        """[K,N], however it is stored."""
        stored, tiles = arrays[product.operand], product.n // TILE_ROWS
        if isinstance(workload, GroupedMatmul) and workload.in_type.scaled:
            block = workload.scale_height, workload.scale_width(product.k)
            scales = spread(arrays["scale_b"][group], *block, stored.shape[1:])
            return (stored[group].astype(np.float32) * scales).T
        if not workload.weights:
            return stored[group].T if workload.layout == "nt" else stored[group]
        if (key := (stored.ctypes.data, group)) not in self._decoded:
            words = stored[group * tiles :][:tiles]
            self._decoded[key] = PackedWeight(workload.weights, (product.n, product.k), words).dequantize().T
        return self._decoded[key]

    def _grouped(self, workload: Routed, arrays: Arrays) -> None:
        a = scaled_rows(workload, arrays, np.float32) if workload.in_type.scaled else arrays["a"]
        a, c, done = _rounded(workload, a), arrays["c"], 0
        for group, rows in _runs(np.asarray(arrays["ends"]), len(a)):
            if workload.layout == "tn":
                c[done:group], done = 0, group + 1
                self._library.multiply(a[rows].T, arrays["b"][rows], c[group])
            else:
                done = rows.stop
                self._library.multiply(
                    a[rows], self._matrix(workload, arrays, workload.products[0], group), c[rows]
                )
        c[done:] = 0

    def _layer(self, workload: Experts, arrays: Arrays) -> None:
        library, ids, inner, gate = (
            self._library,
            np.asarray(arrays["ids"]).ravel(),
            workload.inner,
            workload.gate,
        )
        slots = np.flatnonzero((ids >= 0) & (ids < workload.experts))
        slots = slots[np.argsort(ids[slots], kind="stable")]
        results, shares = (
            library.zeros(workload.slots, workload.hidden),
            arrays["routing_weights"].reshape(-1, 1),
        )

        def projected(a: Any, product: Product, expert: int) -> Any:
            a = _rounded(workload, a)
            sums = library.factor(a) @ library.factor(self._matrix(workload, arrays, product, expert))
            return sums + library.factor(arrays[f"{product.operand}_bias"][expert]) if workload.bias else sums

        for expert, rows in _runs(np.bincount(ids[slots]).cumsum(), len(slots)):
            own = slots[rows]
            sums = projected(arrays["x"][own // workload.top_k], workload.products[0], expert)
            halves = (
                (sums[:, ::2], sums[:, 1::2]) if workload.interleaved else (sums[:, :inner], sums[:, inner:])
            )
            results[own] = projected(library.gated(gate, *halves), workload.products[1], expert) * shares[own]
        arrays["y"][...] = results.reshape(workload.tokens, workload.top_k, -1).sum(1)

    def close(self) -> None:
        self._decoded.clear()
