"""A decode kernel's decisions, and the sizes that follow from them."""

from dataclasses import dataclass

from metasched.codegen.fragments import FRAGMENT_COLUMNS
from metasched.codegen.packed_decoders import Decoder, ScalingDecoder
from metasched.codegen.packed_fragments import StagedSlots
from metasched.codegen.values import VECTOR_BYTES
from metasched.integers import ceil_div, round_up
from metasched.workload import Matmul
from metasched.workload.formats import TILE_ROWS, Packing


@dataclass(frozen=True)
class Plan:
    workload: Matmul
    tiles: int  # of 16 rows of weights, in a block. They share each fragment of activations
    octets: int  # of 8 rows of activations, in a block. They share each decoded fragment of weights
    warps: int
    chunk: int  # the K that a warp requests at once
    ahead: int  # the next chunk's weights are requested before this one's are used, not after
    blocks_per_sm: int = 1  # the compiler leaves registers for this many
    pdl: int = 0
    lean: int = 0  # integers take fewer instructions, and E2M1 codes take their scales in 16 bits
    stages: int = 0  # chunks in flight to a warp's shared memory; with 0, weights go straight to registers

    @property
    def packing(self) -> Packing:
        packing = self.workload.operands["b"].packed
        assert packing is not None
        return packing

    @property
    def decoder(self) -> Decoder:
        """Groups of E2M1 codes are short, and their products with a scale are exact in 16 bits."""
        form = self.packing.format
        kind = ScalingDecoder if self.lean and form.code == "e2m1" else Decoder
        return kind(form, self.workload.in_type, bool(self.lean))

    @property
    def streams(self) -> int:
        """The tiles that a block reads. With a gate, those of its second weight follow those of the first."""
        return self.tiles * len(self.workload.weight_names)

    @property
    def rows(self) -> int:
        return min(self.workload.m, self.octets * FRAGMENT_COLUMNS)

    @property
    def columns(self) -> int:
        return self.tiles * TILE_ROWS

    @property
    def down(self) -> int:
        return ceil_div(self.workload.m, self.rows)

    @property
    def across(self) -> int:
        return ceil_div(self.workload.n, self.columns)

    @property
    def steps(self) -> int:
        """Those of the packing, in a chunk."""
        return self.chunk // self.packing.format.step

    @property
    def chunks(self) -> int:
        return ceil_div(self.workload.k, self.chunk)

    # Both paddings put the rows that one instruction touches into different banks.
    @property
    def row_bytes(self) -> int:
        return 2 * self.chunk + VECTOR_BYTES

    @property
    def sum_row_bytes(self) -> int:
        return 4 * (self.streams * TILE_ROWS + 4)

    @property
    def stage_bytes(self) -> int:
        """A chunk of activations, and after it any weights that are staged."""
        slots = self.streams * self.steps * bool(self.stages)
        return self.rows * self.row_bytes + slots * StagedSlots(self.packing).slot_bytes

    @property
    def warp_bytes(self) -> int:
        """A warp's shared memory holds its stages, and at the end its sums."""
        return round_up(
            max(max(self.stages, 1) * self.stage_bytes, self.rows * self.sum_row_bytes), VECTOR_BYTES
        )

    @property
    def shared_bytes(self) -> int:
        return self.warps * self.warp_bytes
