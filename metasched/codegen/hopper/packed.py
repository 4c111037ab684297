"""Packed weights as `wgmma`'s A. TMA brings codes and scales into the stages, and each warp decodes its own
16 rows into registers.

The kernel computes the transpose of C: a tile's rows are those of the weights, and its columns are tokens.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from tvm import tirx

from metasched.codegen.emit import (
    Expr,
    Thread,
    assign,
    i32,
    loop,
    ptx,
    registers,
    u32,
    unrolled,
    variable,
    when,
)
from metasched.codegen.fragments import Fragments
from metasched.codegen.hopper.pipeline import WGMMA_ROWS, Pipeline
from metasched.codegen.hopper.tma import TmaLoad, TmaLoader
from metasched.codegen.hopper.wgmma import MainLoop, SharedOperand
from metasched.codegen.inputs import Input
from metasched.codegen.packed_decoders import ScalingDecoder
from metasched.codegen.packed_fragments import (
    MMA_K,
    PackedRegisters,
    lane_words,
    row_scales,
    scale_rows,
)
from metasched.codegen.shared_tile import SharedTile, Stage
from metasched.codegen.tile_scheduler import Tile, Work
from metasched.codegen.values import VECTOR_BYTES
from metasched.integers import round_up
from metasched.runtime.artifact import TensorMap
from metasched.workload import DType
from metasched.workload.formats import TILE_ROWS, Packing, WeightFormat

# A TMA box is at most 256 elements wide, so codes are loaded as the widest elements that there are.
MOST_CODE_BYTES = 256 * 8
_VECTOR_WORDS = VECTOR_BYTES // 4  # a box starts and ends on multiples of 16 bytes
_BOX_ALIGNMENT, _SWIZZLE_ALIGNMENT = 128, 1024


def stage_format(form: WeightFormat, tile_k: int) -> WeightFormat:
    """A stage that holds part of a group is read as if that part were the group."""
    return replace(form, group=min(form.group, tile_k))


@dataclass(frozen=True)
class PackedBox(SharedTile):
    """The codes or the scales of `extent` rows of weights, with one row of words for each of their tiles."""

    swizzled: bool = False
    scales: bool = False

    @property
    def packing(self) -> Packing:
        assert self.source.stored.packed is not None
        return self.source.stored.packed

    @property
    def step_words(self) -> int:
        form = self.packing.format
        return form.step_scale_words if self.scales else form.step_words

    @property
    def words(self) -> int:
        """Those of one tile."""
        step = self.packing.format.step
        covered = max(self.tile_k, step) if self.scales else self.tile_k
        return round_up(self.step_words * covered // step, _VECTOR_WORDS)

    def first_word(self, step: Expr) -> Expr:
        """Where a step of the kernel starts in a tile's codes or scales."""
        if self.scales:
            return step * self.tile_k // self.packing.format.step * self.step_words
        return step * self.words

    @property
    def loaded_bytes(self) -> int:
        return self.extent // TILE_ROWS * self.words * 4

    @property
    def byte_count(self) -> int:
        return round_up(self.loaded_bytes, _BOX_ALIGNMENT)

    @property
    def element_words(self) -> int:
        return 1 if self.scales else 2

    def tensor_map(self, l2_promotion: int) -> TensorMap:
        packing, stored = self.packing, self.source.stored
        return TensorMap(
            buffer=stored.name,
            offset=self.source.byte_offset + 4 * packing.scales_at * self.scales,
            element_type="INT32" if self.scales else "INT64",
            extents=(packing.steps * self.step_words // self.element_words, packing.tiles, stored.batch),
            strides=(4 * stored.pitch, 4 * (stored.stride or stored.pitch)),
            box=(self.words // self.element_words, self.extent // TILE_ROWS, 1),
            swizzle_bytes=0,
            l2_promotion_bytes=l2_promotion,
        )


@dataclass(frozen=True)
class PackedStage(Stage):
    """The activations under the name `columns`, and then each weight's codes and scales."""

    weights: Mapping[str, Input]

    @classmethod
    def of(cls, activations: SharedTile, weights: Mapping[str, Input], tile_m: int) -> "PackedStage":
        """It holds `tile_m` rows of each of `weights`, which have one format. `tile_k` is 64, 128 or 256."""
        buffers = {"columns": activations}
        for name, weight in weights.items():
            codes = buffers[f"{name}_codes"] = PackedBox(weight, tile_m, activations.tile_k)
            if codes.packing.format.group:
                buffers[f"{name}_scales"] = replace(codes, scales=True)
        return cls(buffers, weights)

    @cached_property
    def boxes(self) -> dict[str, PackedBox]:
        return {name: each for name, each in self.buffers.items() if isinstance(each, PackedBox)}

    @property
    def byte_count(self) -> int:
        return round_up(super().byte_count, _SWIZZLE_ALIGNMENT)

    @property
    def loaded_bytes(self) -> int:
        """What a `Pipeline` must expect, which leaves out the padding."""
        return self.buffers["columns"].byte_count + sum(box.loaded_bytes for box in self.boxes.values())

    def weight_loads(self, evict_first: bool = False) -> list[TmaLoad]:
        """Neighbouring steps' scales share a cache line, which should stay until they have all been read."""
        return [TmaLoad(name, 0, 1, evict_first and not box.scales) for name, box in self.boxes.items()]

    def weight_maps(self, l2_promotion: int) -> dict[str, TensorMap]:
        return {
            load.map_name: self.boxes[load.buffer].tensor_map(l2_promotion) for load in self.weight_loads()
        }


class PackedLoader(TmaLoader):
    """Past K and N it loads zero bits, which every format reads as the weight 0."""

    def boxes(self, load: TmaLoad, tile: Tile, step: Expr) -> Iterator[tuple[Expr, list[Expr]]]:
        box = self.stage.buffers[load.buffer]
        if not isinstance(box, PackedBox):
            yield from super().boxes(load, tile, step)
            return
        first = box.first_word(step) // _VECTOR_WORDS * (_VECTOR_WORDS // box.element_words)
        group = tile.group if box.source.stored.batch > 1 else 0
        yield self.stage.offset(load.buffer), list(map(i32, (first, tile.row // TILE_ROWS, group)))


def decoding_registers(form: WeightFormat, tile_k: int, blocks: int, depth: int) -> int:
    """What a `PackedMainLoop` needs beside its sums: a stage's words, the scales in use, and two batches."""
    form = stage_format(form, tile_k)
    scales = 4 * bool(form.group) + 2 * form.row_scales
    return blocks * (sum(lane_words(form)) * tile_k // form.step + scales + 2 * 4 * depth)


class PackedMainLoop(MainLoop):
    """Multiplies `blocks` times 64 rows of each weight, from `first_row` on, by the stage's activations.

    With two weights their blocks alternate in the sums. A *batch* is `depth` times 16 of K. One is decoded
    while the tensor cores read the registers of the last, so a stage must hold an even number of them.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        stage: PackedStage,
        first_row: Expr,
        blocks: int,
        dtype: DType,
        depth: int,
    ) -> None:
        thread: Thread = pipeline.thread
        self.thread, self.stage, self.depth = thread, stage, depth
        self.activations = SharedOperand(thread, stage, "columns")
        box = next(iter(stage.boxes.values()))
        self.packing, self.tile_k = box.packing, box.tile_k
        self.form = stage_format(self.packing.format, self.tile_k)
        self.decoder = ScalingDecoder(self.form, dtype)
        count = blocks * len(stage.weights)
        super().__init__(pipeline, self.activations, [self.activations], count, dtype, self.packing.k)
        self.own_tile = first_row // TILE_ROWS + thread.warp % 4
        self.lane_addresses = {name: self._lane_address(name) for name in stage.boxes}

    def _lane_address(self, name: str) -> Expr:
        """That of this lane's first word in the first stage."""
        box, lane = self.stage.boxes[name], self.thread.lane
        if box.scales:
            word = lane // 4 * lane_words(self.form)[1] if self.form.block_rows == 1 else 0
        else:
            word = lane * _VECTOR_WORDS
        offset = self.stage.offset(name) + 4 * (self.own_tile * box.words + word)
        return variable("own_words", self.thread.shared + u32(offset))

    def _blocks(self) -> Iterator[tuple[int, str, int]]:
        """Each block of the sums, its weight, and how many tiles it lies below this warp's first."""
        for block in range(self.blocks):
            below, which = divmod(block, len(self.stage.weights))
            yield block, list(self.stage.weights)[which], below * WGMMA_ROWS // TILE_ROWS

    def start(self, work: Work) -> None:
        self.first_step, self.row_scales = work.first_step, {}
        for block, name, below in self._blocks() if self.form.row_scales else ():
            # Past the last tile it is read again, for sums that are never stored.
            tile = tirx.min(work.tile.row // TILE_ROWS + self.own_tile + below, self.packing.tiles - 1)
            address = self.stage.weights[name].address(self.thread, work.tile.group, tile, 0)
            self.row_scales[block] = row_scales(self.packing, address, self.thread.lane)

    def run(self, steps: Expr, after_issue: Callable[[Expr], None] = lambda step: None) -> list[Fragments]:
        pipeline, previous = self.pipeline, variable("previous", 0)
        with loop("step", steps) as step:
            pipeline.await_data()
            words = self._read(pipeline.stage, self.first_step + step)
            with unrolled("batch", self.tile_k // MMA_K // self.depth) as batch:
                self._issue_batch(words, batch, first=step == 0)
                # The batch before is then done, and its registers may take the next.
                ptx("wgmma.wait_group.sync.aligned", 1)
                with when(tirx.all(batch == 0, step > 0)):
                    pipeline.release(previous)
            after_issue(step)
            assign(previous, pipeline.stage)
            pipeline.advance()
        self._drain(previous)
        for block in range(self.blocks):
            scale_rows(self.sums[0], block, self.row_scales.get(block), self.decoder.headroom)
        return self.sums

    def _read(self, stage: Expr, step: Expr) -> PackedRegisters:
        """All of this lane's words in a stage, so that only the first batch waits for shared memory."""
        form, per_block = self.form, self.tile_k // self.form.step
        words = PackedRegisters.allocate("words", replace(self.packing, format=form), self.blocks * per_block)

        def address(name: str, below: int, word: Expr) -> Expr:
            box = self.stage.boxes[name]
            if box.step_words % _VECTOR_WORDS:  # then the box may start before the step does
                word = word + box.first_word(step) % _VECTOR_WORDS
            return self.lane_addresses[name] + u32(
                stage * self.stage.byte_count + 4 * (below * box.words + word)
            )

        with unrolled("own", per_block) as own:
            for block, name, below in self._blocks():
                codes = address(f"{name}_codes", below, own * form.step_words)
                scales = address(f"{name}_scales", below, own * form.step_scale_words) if form.group else None
                words.load_shared(block * per_block + own, codes, scales)
        return words

    def _issue_batch(self, words: PackedRegisters, batch: Expr, first: Expr) -> None:
        per_block, per_step = self.tile_k // self.form.step, self.form.step // MMA_K
        decoded = registers("decoded", self.depth * self.blocks * 4, "uint32")

        def places(part: Expr, block: Expr) -> list[Expr]:
            return [decoded[(part * self.blocks + block) * 4 + index] for index in range(4)]

        with unrolled("part", self.depth) as part, unrolled("block", self.blocks) as block:
            at = batch * self.depth + part
            fragment = words.scaled_fragment(self.decoder, block * per_block + at // per_step, at % per_step)
            for place, value in zip(places(part, block), fragment, strict=True):
                assign(place, value)
        ptx("wgmma.fence.sync.aligned")
        sums, narrow = self.sums[0], self.dtype.ptx
        count = sums.count // self.blocks
        with unrolled("part", self.depth) as part, unrolled("block", self.blocks) as block:
            at = batch * self.depth + part
            ptx(
                f"wgmma.mma_async.sync.aligned.m64n{self.activations.tile.extent}k{MMA_K}.f32.{narrow}.{narrow}",
                *(sums.values[block * count + index] for index in range(count)),
                *places(part, block),
                *self.activations.arguments(self.pipeline.stage, 0, at * MMA_K),
                tirx.any(tirx.Not(first), at > 0),  # the first instruction overwrites the sums
                *(1, 1),
                *self.activations.transpose_flags,
            )
        ptx("wgmma.commit_group.sync.aligned")
