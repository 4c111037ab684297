"""Loops and temporaries of the CPU kernels. Every index has 64 bits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from metasched.codegen.emit import Expr, cast, cpu_loop
from metasched.integers import ceil_div

_PARALLEL_ELEMENTS = 1 << 15  # fewer are copied sooner than the threads are woken
_LINE_FLOATS = 16


def i64(value: Expr) -> Expr:
    return cast(value, "int64")


def named(value: Expr) -> Expr:
    """Evaluates `value` once, here."""
    return T.Bind(value)


def worth_threads(elements: int) -> Any:
    """The kind of loop for copying this many."""
    return T.parallel if elements >= _PARALLEL_ELEMENTS else T.serial


def array(count: int, dtype: str = "float32", on_stack: bool = False) -> Any:
    notes = {"disable_lower_builtin": tirx.const(1)} if on_stack else None  # or TVM takes it from the heap
    return T.alloc_buffer((i64(count),), dtype, layout=None, annotations=notes)


def put(buffer: Any, at: Expr, value: Expr) -> None:
    T.buffer_store(buffer, cast(value, str(buffer.dtype)), [i64(at)])


def tiles(first: Expr, count: Expr, sizes: Sequence[int]) -> Iterator[tuple[Expr, int]]:
    """Covers `count` with as many tiles of each size as fit. Yields a start inside each size's loop."""
    for size in sizes:
        with cpu_loop(count // size) as tile:
            yield first + tile * size, size
        first, count = first + count // size * size, count % size


def sizes_that_occur(extent: int, sizes: Sequence[int]) -> list[int]:
    found = []
    for size in sizes:
        found += [size] * (extent >= size)
        extent %= size
    return found


def columns(count: int, lanes: int) -> Iterator[Expr]:
    """Yields a column inside a loop of whole vectors, and one inside a loop over the rest."""
    if count >= lanes:
        with cpu_loop(count // lanes) as vector, cpu_loop(lanes, T.vectorized) as lane:
            yield vector * lanes + lane
    if count % lanes:
        with cpu_loop(count % lanes) as column:
            yield count - count % lanes + column


@dataclass(frozen=True)
class Matrix:
    """A float32 temporary."""

    buffer: Any
    rows: int
    pitch: int

    @classmethod
    def allocate(cls, rows: int, width: int) -> Self:
        # An odd number of cache lines, so that the rows of a tile do not crowd into one set of the cache.
        pitch = (ceil_div(width, _LINE_FLOATS) | 1) * _LINE_FLOATS
        return cls(array(rows * pitch), rows, pitch)

    def __getitem__(self, at: tuple[Expr, Expr]) -> Expr:
        return self.buffer[at[0] * self.pitch + at[1]]

    def __setitem__(self, at: tuple[Expr, Expr], value: Expr) -> None:
        put(self.buffer, at[0] * self.pitch + at[1], value)
