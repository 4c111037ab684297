"""Workloads that follow from another: its buckets of M, its gradients, and its truncation."""

from dataclasses import replace
from typing import TypeVar

from metasched.errors import InputError
from metasched.integers import whole_number
from metasched.workload.base import Workload
from metasched.workload.gradients import lying_as
from metasched.workload.matmul import Matmul

# Up to 16 rows a product takes as long as reading B. Further on, one tile shape serves a factor of 4 well.
_FIRST_BUCKET, _BUCKET_GROWTH = 16, 4

AnyKind = TypeVar("AnyKind", bound=Workload)


def buckets(workload: AnyKind) -> list[AnyKind]:
    """A range of M, cut at 16, 64, 256 and so on, so that each part gets a kernel that suits it."""
    if (rows := workload.rows) is None:
        return [workload]
    least, edge, found = rows[0], _FIRST_BUCKET, []
    while least <= rows[-1]:
        # A last bucket of a few rows would not be worth a search.
        most = edge if rows[-1] > edge * 1.25 else rows[-1]
        if least <= most:
            found.append(workload.with_rows(least, most))
            least = most + 1
        edge *= _BUCKET_GROWTH
    return found


def truncated(workload: Matmul, length: int, dimensions: str = "m") -> Matmul:
    """The first `length` of M, N or K, or of several as in `"mn"`, inside the full-size buffers."""
    if not isinstance(workload, Matmul):
        raise InputError(f"only a matmul can be truncated; give {workload} a range of rows instead")
    names = set(str(dimensions).lower().replace(",", "").replace(" ", ""))
    if not names or not names <= set("mnk"):
        raise InputError(f"the dimensions to truncate are among m, n and k, as in mn; not {dimensions!r}")
    length = whole_number("the sequence length", length, most=min(getattr(workload, name) for name in names))
    if workload.quantized:
        if names != {"m"}:
            raise InputError(f"{workload} is quantised, so N and K cannot be truncated")
        return replace(workload, m=length)
    return replace(workload, **lying_as(workload, "abc"), **dict.fromkeys(names, length))  # type: ignore[arg-type]


def backward(workload: AnyKind) -> tuple[AnyKind, ...]:
    """The products that give the gradients of a workload's two factors."""
    return workload.gradients()
