"""How one product of a grouped workload is cut up. A block takes a *run* of one group's rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from metasched.codegen.ampere.row_loader import SharedRows
from metasched.codegen.emit import WARP
from metasched.codegen.fragments import FRAGMENT_COLUMNS
from metasched.integers import ceil_div
from metasched.workload import Experts
from metasched.workload.formats import TILE_ROWS, Packing
from metasched.workload.quantized import SCALE_BLOCK
from metasched.workload.routed import Product, Routed

Buffer = tuple[str, int]  # its name and its half


class Tiling(NamedTuple):
    """The decisions that each product has for itself."""

    tiles: int  # of 16 rows of weights, for one warp; as many again for a gate's other half
    across: int  # warps that take different weights, and share the activations
    deep: int  # warps that take different chunks of K
    chunk: int  # the K that a warp takes of each stage
    stages: int


@dataclass(frozen=True)
class ProductPlan:
    workload: Routed
    product: Product
    tiling: Tiling
    rows: int  # the longest run
    # Warps form teams, each with a run and stages of its own, whose results the block adds up.
    teams: int = 1
    blocks_per_sm: int = 1  # the compiler leaves registers for this many
    stream_input: int = 0  # the weights are the first to leave L2

    @property
    def gated(self) -> bool:
        return isinstance(self.workload, Experts) and self.product == self.workload.products[0]

    @property
    def interleaved(self) -> bool:
        return self.gated and isinstance(self.workload, Experts) and self.workload.interleaved

    @property
    def halves(self) -> int:
        """The gate's rows and up's lie apart, and a block takes the same rows of both."""
        return 2 if self.gated and not self.interleaved else 1

    @property
    def half_n(self) -> int:
        return self.product.n // self.halves

    @property
    def packing(self) -> Packing | None:
        return self.workload.operands[self.product.operand].packed

    @property
    def columns(self) -> int:
        """A block's rows of weights in each half, which are columns of the product."""
        return self.tiling.across * self.tiling.tiles * TILE_ROWS

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.half_n, self.columns)

    @property
    def octets(self) -> int:
        return ceil_div(self.rows, FRAGMENT_COLUMNS)

    @property
    def team_threads(self) -> int:
        return self.tiling.across * self.tiling.deep * WARP

    @property
    def threads(self) -> int:
        return self.teams * self.team_threads

    @property
    def tile_k(self) -> int:
        return self.tiling.deep * self.tiling.chunk

    @property
    def steps(self) -> int:
        return ceil_div(self.product.k, self.tile_k)

    @cached_property
    def buffers(self) -> dict[Buffer, SharedRows]:
        """Those of a stage."""
        size, tiles = self.workload.in_type.size, self.columns // TILE_ROWS
        found = {"weights": SharedRows(self.columns, size * self.tile_k)}
        if self.workload.layout == "nn":
            found = {"weights": SharedRows(self.tile_k, size * self.columns)}
        if self.packing:
            form = self.packing.format
            found = {
                name: SharedRows(tiles, 4 * words * (self.tile_k // form.step), padded=False)
                for name, words in (("weights", form.step_words), ("scales", form.step_scale_words))
                if words
            }
        if self.workload.in_type.scaled and self.workload.scaling == "block":
            for name, count in (("scales", tiles), ("row_scales", self.rows)):
                found[name] = SharedRows(count, 4 * (self.tile_k // SCALE_BLOCK), padded=False)
        by_half = {(name, half): rows for name, rows in found.items() for half in range(self.halves)}
        return by_half | {("activations", 0): SharedRows(self.rows, size * self.tile_k)}

    def offset(self, name: str, half: int = 0) -> int:
        earlier = list(self.buffers.values())[: list(self.buffers).index((name, half))]
        return sum(each.byte_count for each in earlier)

    @cached_property
    def stage_bytes(self) -> int:
        return sum(each.byte_count for each in self.buffers.values())

    @property
    def sum_row_bytes(self) -> int:
        """The padding puts the rows that one instruction touches into different banks."""
        return 4 * (self.halves * self.columns + 4)

    @property
    def sum_bytes(self) -> int:
        return self.tiling.deep * self.rows * self.sum_row_bytes

    @property
    def team_bytes(self) -> int:
        """A team's shared memory holds its stages, and at the end its sums."""
        return max(min(self.tiling.stages, self.steps) * self.stage_bytes, self.sum_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.teams * self.team_bytes
