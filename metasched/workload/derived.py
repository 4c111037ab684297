"""Workloads that follow from another: its buckets of M, its gradients, and its truncation."""

from dataclasses import replace
from typing import Any

from metasched.errors import InputError
from metasched.integers import whole_number
from metasched.workload.matmul import Matmul

# Up to 16 rows a product takes as long as reading B. Further on, one tile shape serves a factor of 4 well.
_FIRST_BUCKET, _BUCKET_GROWTH = 16, 4


def buckets(workload: Matmul) -> list[Matmul]:
    """A range of M, cut at 16, 64, 256 and so on, so that each part gets a kernel that suits it."""
    least, edge, found = workload.min_m or workload.m, _FIRST_BUCKET, []
    while least <= workload.m:
        # A last bucket of a few rows would not be worth a search.
        most = edge if workload.m > edge * 1.25 else workload.m
        if least <= most:
            found.append(replace(workload, min_m=least, m=most))
            least = most + 1
        edge *= _BUCKET_GROWTH
    return found


def _lying_as(workload: Matmul, sources: str) -> dict[str, Any]:
    """Pitches and batch strides that put `a`, `b` and `c` where these three operands of `workload` are."""
    found: dict[str, Any] = {}
    for name, source in zip("abc", sources, strict=True):
        operand = workload.operands[source]
        found |= {f"ld{name}": operand.pitch, f"stride_{name}": operand.stride}
    return found


def truncated(workload: Matmul, length: int, dimensions: str = "m") -> Matmul:
    """The first `length` of M, N or K, or of several as in `"mn"`, inside the full-size buffers."""
    names = set(str(dimensions).lower().replace(",", "").replace(" ", ""))
    if not names or not names <= set("mnk"):
        raise InputError(f"the dimensions to truncate are among m, n and k, as in mn; not {dimensions!r}")
    length = whole_number("the sequence length", length, most=min(getattr(workload, name) for name in names))
    if workload.quantized:
        if names != {"m"}:
            raise InputError(f"{workload} is quantised, so N and K cannot be truncated")
        return replace(workload, m=length)
    return replace(workload, **_lying_as(workload, "abc"), **dict.fromkeys(names, length))  # type: ignore[arg-type]


def backward(workload: Matmul) -> tuple[Matmul, Matmul]:
    """`dA += dC @ B.T` and `dB += A.T @ dC`, where each gradient is stored as its operand is.

    So the gradient of a transposed operand is the transposed product, whose factors change places.
    """
    if not workload.in_type.is_float or workload.out_dtype != workload.dtype:
        raise InputError(f"gradients need one floating-point dtype for A, B and C, and {workload} has none")
    if workload.quantized:
        raise InputError(f"{workload} is quantised, and has no backward pass")
    if workload.min_m:
        raise InputError("a range of M has no backward pass, because dB sums over M; give one M")
    if any(workload.operands[name].overlaps_itself for name in "ab"):
        raise InputError(f"{workload} shares an input across its batch, so that gradient is no plain product")
    m, n, k = workload.m, workload.n, workload.k
    a, b = workload.layout[0], workload.layout[1]
    turned = {"n": "t", "t": "n"}

    def product(sizes: tuple[int, int, int], layout: str, sources: str) -> Matmul:
        return Matmul(
            *sizes,
            batch=workload.batch,
            dtype=workload.dtype,
            layout=layout,
            precision=workload.precision,
            accumulate=True,
            **_lying_as(workload, sources),
        )

    return (
        product((m, k, n), "n" + turned[b], "cba") if a == "n" else product((k, m, n), b + "t", "bca"),
        product((k, n, m), turned[a] + "n", "acb") if b == "n" else product((n, k, m), "t" + a, "cab"),
    )
