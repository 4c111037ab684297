"""What the readers share."""

from typing import Any, ClassVar, Protocol

import torch

from metasched.errors import InputError
from metasched.integers import ceil_div
from metasched.quantization import PackedWeight, pack

# A weight, and the order of its columns among the input's if that is not their own.
Layer = tuple[PackedWeight, Any]


class Reader(Protocol):
    marker: ClassVar[set[str]]  # a module with one of these tensors is quantised

    def read(self, tensors: dict[str, Any]) -> Layer:
        """Takes the tensors that it understands out of the dict."""


def require(supported: bool, what: str) -> None:
    if not supported:
        raise InputError(f"{what} is not supported")


def nibbles(words: Any) -> Any:
    """Along the last axis, lowest first, each in a uint8."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def int4_layer(codes: Any, scales: Any, zeros: Any, group: int, group_of: Any = None) -> Layer:
    """A larger group than any format has is stored as several alike. `group_of` gives each column's group."""
    k, order = codes.shape[1], None
    size = next((size for size in (128, 64, 32) if group % size == 0 and k % size == 0), 0)
    require(size > 0, f"int4 in groups of {group} with K = {k}")
    if scales.shape[1] != ceil_div(k, group):
        raise InputError(
            f"it has {scales.shape[1]} scales a row, which groups of {group} do not give for K = {k}"
        )
    in_order = torch.arange(k) // group
    # With activation order a group's columns lie anywhere. Sorting them brings each group together.
    if group_of is not None and not torch.equal(group_of.long(), in_order):
        groups, order = group_of.long().sort(stable=True)
        require(torch.equal(groups, in_order), "an activation order whose groups differ in size")
        codes = codes[:, order]
    own = in_order[::size]
    return pack(f"int4:g{size}", codes, scales[:, own], None if zeros is None else zeros[:, own]), order


def fp8_weight(codes: Any, scales: Any, in_blocks: bool) -> PackedWeight:
    require(codes.dtype is torch.float8_e4m3fn, f"a weight of dtype {codes.dtype}")
    return pack("fp8:b128" if in_blocks else "fp8", codes, scales)
