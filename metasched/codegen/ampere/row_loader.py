"""Copies rows to shared memory with `cp.async`. Each has an address of its own, so they may be gathered."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from metasched.codegen.emit import Expr, all_of, cast, i32, ptx, ptx_value, u32, variable, when
from metasched.codegen.values import VECTOR_BYTES, global_address, wide
from metasched.integers import ceil_div, round_up

_LINE_BYTES = 128


@dataclass(frozen=True)
class SharedRows:
    """A buffer of one stage."""

    count: int
    row_bytes: int
    padded: bool = True  # so that the eight rows which `ldmatrix` reads fall into different banks

    @property
    def pitch(self) -> int:
        return self.row_bytes + VECTOR_BYTES * self.padded

    @property
    def byte_count(self) -> int:
        return round_up(self.count * self.pitch, VECTOR_BYTES)


@dataclass(frozen=True)
class RowSource:
    """Where a buffer's rows come from."""

    address: Callable[[Expr], Expr]  # of a row in the first step
    step_bytes: int  # from one step to the next
    wanted: Callable[[Expr], Expr] = lambda row: True  # other rows are left as they are
    # Given the step, the row and the byte within the step: whether it exists. If not, it becomes zero.
    exists: Callable[[Expr, Expr, Expr], Expr] = lambda step, row, byte: True
    piece: int = VECTOR_BYTES  # rows start and end on multiples of this


def within(row_bytes: int, step_bytes: int) -> Callable[[Expr, Expr, Expr], Expr]:
    """`exists` for steps that run along rows of this length."""
    return lambda step, row, byte: row_bytes % step_bytes == 0 or step * step_bytes + byte < row_bytes


def _power_of_two_from(least: int) -> int:
    return 1 << (least - 1).bit_length()


class RowLoader:
    """A thread keeps the addresses of its rows in registers, so it takes as few rows as whole lines allow."""

    def __init__(
        self, rows: SharedRows, source: RowSource, index: Expr, threads: int, policy: Expr = None
    ) -> None:
        """`threads` is a power of two, and `index` this thread's place among them. `policy` is L2's."""
        self.policy = [] if policy is None else [policy]
        self.rows, self.source, pieces = rows, source, rows.row_bytes // source.piece
        lanes = max(threads // _power_of_two_from(rows.count), _LINE_BYTES // source.piece)
        lanes = min(lanes, _power_of_two_from(pieces), threads)
        self.pass_bytes, self.rows_at_once = lanes * source.piece, threads // lanes
        self.row, self.byte = i32(u32(index) // u32(lanes)), i32(u32(index) % u32(lanes)) * source.piece
        self.place = variable("place", u32(self.row * rows.pitch + self.byte))
        self.firsts = range(0, rows.count, self.rows_at_once)
        self.addresses = [
            variable("source", global_address(source.address(self.row + first), self.byte, 1))
            for first in self.firsts
        ]

    def load(self, step: Expr, memory: Expr) -> None:
        rows, source = self.rows, self.source
        moved = variable("moved", cast(wide(step) * source.step_bytes, "uint64"))
        # Only whole vectors can pass by L1.
        level, hint = "cg" if source.piece == VECTOR_BYTES else "ca", ".L2::cache_hint" * len(self.policy)
        instruction = f"cp.async.{level}.shared.global{hint}.L2::128B"
        start = memory + self.place
        if self.policy:
            # ptxas 13.0 emits an illegal instruction for a copy with a policy whose address in shared memory
            # adds a uniform register. This changes no address, but hides the sum from it.
            start = ptx_value("min.u32", "uint32", start, u32(2**31 - 1))
        for first, address in zip(self.firsts, self.addresses, strict=True):
            row = self.row + first
            with when(
                all_of(first + self.rows_at_once <= rows.count or row < rows.count, source.wanted(row))
            ):
                for part in range(ceil_div(rows.row_bytes, self.pass_bytes)):
                    skipped = part * self.pass_bytes
                    exists = source.exists(step, row, self.byte + skipped)
                    with when(
                        skipped + self.pass_bytes <= rows.row_bytes or self.byte + skipped < rows.row_bytes
                    ):
                        ptx(
                            instruction,
                            start + u32(first * rows.pitch + skipped),
                            address + moved + cast(skipped, "uint64"),
                            source.piece,
                            *([] if exists is True else [u32(tirx.Select(exists, source.piece, 0))]),
                            *self.policy,
                        )
