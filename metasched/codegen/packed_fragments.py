"""Packed weights as the A operand of tensor cores: from words in a lane's registers to 16-bit fragments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx

from metasched.codegen.emit import Expr, assign, ptx, registers, u32, unrolled, when
from metasched.codegen.fragments import Fragments
from metasched.codegen.packed import scale_in_step
from metasched.codegen.packed_decoders import Decoder as Decoder
from metasched.codegen.packed_decoders import ScalingDecoder
from metasched.codegen.values import global_address
from metasched.workload.formats import Packing, WeightFormat

MMA_K = 16


@dataclass(frozen=True)
class PackedRegisters:
    """A lane's share of some steps of some tiles. A *slot* is one step of one tile."""

    packing: Packing
    slots: int
    codes: Any
    scales: Any

    @classmethod
    def allocate(cls, name: str, packing: Packing, slots: int) -> Self:
        codes, scales = lane_words(packing.format)
        arrays = (registers(name, max(1, slots * count), "uint32") for count in (codes, scales))
        return cls(packing, slots, *arrays)

    def load(self, slot: Expr, tile_address: Expr, step: Expr, lane: Expr) -> None:
        """From global memory. The codes are read once, so they stay out of L1."""
        codes, scales = lane_words(self.packing.format)
        for first in range(0, codes, 4):
            words = (self.codes[slot * codes + first + index] for index in range(4))
            at = _codes_address(self.packing, tile_address, step, first, lane)
            ptx("ld.global.nc.L1::no_allocate.v4.b32", *words, at)
        if scales:
            words = (self.scales[slot * scales + index] for index in range(scales))
            at = _scales_address(self.packing, tile_address, step, lane)
            ptx(f"ld.global.nc{f'.v{scales}' * (scales > 1)}.b32", *words, at)

    def load_shared(self, slot: Expr, codes_at: Expr, scales_at: Expr) -> None:
        """From shared memory, at the addresses of this lane's first words."""
        codes, scales = lane_words(self.packing.format)
        for first in range(0, codes, 4):
            words = (self.codes[slot * codes + first + index] for index in range(4))
            ptx("ld.shared.v4.b32", *words, codes_at + u32(first * 32 * 4))
        if scales:
            words = (self.scales[slot * scales + index] for index in range(scales))
            ptx(f"ld.shared{f'.v{scales}' * (scales > 1)}.b32", *words, scales_at)

    def take(self, other: "PackedRegisters") -> None:
        arrays = (self.codes, other.codes), (self.scales, other.scales)
        for (own, theirs), count in zip(arrays, lane_words(self.packing.format), strict=True):
            if count:
                with unrolled("i", self.slots * count) as index:
                    assign(own[index], theirs[index])

    def group(self, decoder: Decoder, slot: Expr, group: Expr) -> tuple[list[Expr], list[Expr]]:
        """The scales and the zero points of a step's `group`-th group, for the lane's two rows."""
        form, scales, zeros = self.packing.format, [], []
        for lower in (0, 1):
            at, shift = scale_in_step(form, 0, lower, group)  # the lane holds its own pair's only
            word = self.scales[slot * lane_words(form)[1] + at]
            scales.append(decoder.scale(word, shift))
            zeros.append(decoder.zero_point(word, lower) if form.scale == "affine" else None)
        return scales, zeros

    def scaled_fragment(self, decoder: ScalingDecoder, slot: Expr, instruction: Expr) -> list[Expr]:
        """The compiler shares the work on a group's scales among its instructions."""
        if not (group := self.packing.format.group):
            return self.fragment(decoder, slot, instruction, [None, None])
        scales, zeros = self.group(decoder, slot, instruction * MMA_K // group)
        return self.fragment(decoder, slot, instruction, zeros, scales)

    def fragment(
        self,
        decoder: Decoder,
        slot: Expr,
        instruction: Expr,
        zeros: Sequence[Expr],
        scales: Sequence[Expr] = (None, None),
    ) -> list[Expr]:
        """A's four registers for a step's `instruction`-th 16 of K."""
        pairs = 16 // self.packing.format.bits
        first = slot * lane_words(self.packing.format)[0] + instruction * (4 // pairs)
        return [
            decoder.weights(self.codes[first + r // pairs], r % pairs, scales[r % 2], zeros[r % 2])
            for r in range(4)
        ]


def _codes_address(packing: Packing, tile_address: Expr, step: Expr, word: int, lane: Expr) -> Expr:
    """That of the vector that starts with this `word` of the lane's."""
    return global_address(tile_address, step * packing.format.step_words + word * 32 + lane * 4, 4)


def _scales_address(packing: Packing, tile_address: Expr, step: Expr, lane: Expr) -> Expr:
    form = packing.format
    own = lane // 4 * lane_words(form)[1] if form.block_rows == 1 else 0
    return global_address(tile_address, packing.scales_at + step * form.step_scale_words + own, 4)


@dataclass(frozen=True)
class StagedSlots:
    """Slots on their way to a warp's registers, through shared memory: codes, and then scales."""

    packing: Packing

    @property
    def slot_bytes(self) -> int:
        return 4 * (self.packing.format.step_words + 8 * lane_words(self.packing.format)[1])

    def _places(self, memory: Expr, slot: Expr, lane: Expr) -> tuple[Expr, Expr]:
        form, start = self.packing.format, memory + u32(slot * self.slot_bytes)
        return start + u32(16 * lane), start + u32(4 * (form.step_words + lane // 4 * lane_words(form)[1]))

    def request(self, memory: Expr, slot: Expr, tile_address: Expr, step: Expr, lane: Expr) -> None:
        packing, (codes, scales) = self.packing, lane_words(self.packing.format)
        for_codes, for_scales = self._places(memory, slot, lane)
        for first in range(0, codes, 4):
            source = _codes_address(packing, tile_address, step, first, lane)
            ptx("cp.async.cg.shared.global", for_codes + u32(first * 32 * 4), source, 16)
        if scales:
            with when(lane % 4 == 0):  # four lanes share them
                source = _scales_address(packing, tile_address, step, lane)
                ptx("cp.async.ca.shared.global", for_scales, source, 4 * scales)

    def read(self, memory: Expr, into: PackedRegisters, lane: Expr) -> None:
        with unrolled("slot", into.slots) as slot:
            into.load_shared(slot, *self._places(memory, slot, lane))


def lane_words(form: WeightFormat) -> tuple[int, int]:
    """The words of codes and of scales that a lane holds for one step of one tile."""
    return form.step_words // 32, form.step_scale_words // (8 if form.block_rows == 1 else 1)


def row_scales(packing: Packing, tile_address: Expr, lane: Expr) -> list[Expr]:
    """Those of the lane's two rows."""
    words = registers("row_scales", 2, "uint32")
    at = global_address(tile_address, packing.row_scales_at + lane // 4 * 2, 4)
    ptx("ld.global.nc.v2.b32", words[0], words[1], at)
    return [tirx.reinterpret("float32", words[index]) for index in range(2)]


def scale_rows(sums: Fragments, block: int, scales: Sequence[Expr] | None, headroom: int = 0) -> None:
    """Gives one block of sums what its fragments left out. `scales` are those of the lane's two rows."""
    if not scales and not headroom:
        return
    with unrolled("octet", sums.groups) as group:
        for place, total in enumerate(sums.places(block, group)):
            whole = total * 2.0**headroom if headroom else total
            assign(total, whole * scales[place // 2] if scales else whole)
