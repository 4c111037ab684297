"""What one warp does with a stage, for each way in which weights are stored.

The weights are the instruction's A, so a run is padded to an *octet* of 8 rows, and no further.
"""

from abc import ABC, abstractmethod
from typing import Any

from metasched.codegen.ampere.row_loader import RowSource, within
from metasched.codegen.emit import Expr, Thread, all_of, assign, ptx, registers, u32, unrolled, variable
from metasched.codegen.fragments import FRAGMENT_COLUMNS, Fragments
from metasched.codegen.packed_decoders import Decoder, ScalingDecoder
from metasched.codegen.packed_fragments import MMA_K, PackedRegisters, lane_words, row_scales, scale_rows
from metasched.codegen.values import VECTOR_BYTES, global_address, wide
from metasched.kinds.grouped.spaces.mma.plan import ProductPlan
from metasched.kinds.grouped.spaces.mma.runs import Matrix, Run, Scales, load_element, weight_row
from metasched.workload import DTYPES
from metasched.workload.formats import TILE_ROWS
from metasched.workload.quantized import SCALE_BLOCK

_INSTRUCTION_BYTES = 32  # of a row, along K


class WarpProduct(ABC):
    """A *block* of its sums is one tile of one half. It takes the `part`-th chunk of each stage."""

    def __init__(self, plan: ProductPlan, thread: Thread, run: Run, first_tile: Expr, part: Expr) -> None:
        self.plan, self.thread, self.run, self.first_tile, self.part = plan, thread, run, first_tile, part
        self.tiles, self.dtype = plan.tiling.tiles, plan.workload.in_type
        self.sums = self._cleared("sums", plan.halves * self.tiles)

    @abstractmethod
    def source(self, name: str, half: int) -> RowSource:
        """For every buffer of a stage but the activations'."""

    @abstractmethod
    def multiply(self, stage: Expr) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """Applies the scales that hold for all of K."""

    def column(self, tile: int, lower: int) -> Expr:
        """One of the two that this lane holds of a tile, counted from the block's first."""
        return (self.first_tile + tile) * TILE_ROWS + self.thread.lane // 4 + 8 * lower

    def row(self, octet: Expr, second: int) -> Expr:
        return octet * FRAGMENT_COLUMNS + self.thread.lane % 4 * 2 + second

    def _cleared(self, name: str, blocks: int) -> Fragments:
        found = Fragments.allocate(name, "float32", blocks, self.plan.octets * FRAGMENT_COLUMNS, TILE_ROWS)
        found.clear()
        return found

    def _buffer(self, name: str, block: Expr) -> Expr:
        """Where the block's half of a buffer lies in a stage."""
        return self.plan.offset(name) + block // self.tiles * self.plan.buffers[name, 0].byte_count

    def _read_activations(self, stage: Expr, first: Expr, instructions: int) -> Any:
        """B's registers from the chunk's `first` instruction on: two for each octet and instruction."""
        plan, lane, pitch = self.plan, self.thread.lane, self.plan.buffers["activations", 0].pitch
        words = registers("activations", plan.octets * instructions * 2, "uint32")
        own = lane % min(plan.rows, 8) * pitch + lane // 8 * VECTOR_BYTES
        start = stage + u32(own + self.part * (plan.tiling.chunk * self.dtype.size))
        with unrolled("octet", plan.octets) as octet, unrolled("pair", instructions // 2) as pair:
            moved = octet * FRAGMENT_COLUMNS * pitch + (first + 2 * pair) * _INSTRUCTION_BYTES
            found = (words[2 * (octet * instructions + 2 * pair) + index] for index in range(4))
            at = start + u32(plan.offset("activations") + moved)
            ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16", *found, at)
        return words

    def _mma(self, sums: Fragments, block: Expr, a: list[Expr], b: Any, instruction: Expr, of: int) -> None:
        k, narrow = _INSTRUCTION_BYTES // self.dtype.size, self.dtype.ptx
        with unrolled("octet", self.plan.octets) as octet:
            places, first = sums.places(block, octet), 2 * (octet * of + instruction)
            name = f"mma.sync.aligned.m16n8k{k}.row.col.f32.{narrow}.{narrow}.f32"
            ptx(name, *places, *a, b[first], b[first + 1], *places)


class DenseProduct(WarpProduct):
    def source(self, name: str, half: int) -> RowSource:
        plan, run, (operand, n, k), size = self.plan, self.run, self.plan.product, self.dtype.size
        if plan.workload.layout == "nt":
            rows, first = Matrix(operand, k, self.dtype), wide(run.group) * n
            return RowSource(
                lambda row: rows.address(self.thread, first + wide(weight_row(plan, run, half, row))),
                size * plan.tile_k,
                exists=within(size * k, size * plan.tile_k),
            )
        rows, first = Matrix(operand, n, self.dtype), wide(run.group) * k
        return RowSource(
            lambda row: rows.address(self.thread, first + wide(row), half * plan.half_n + run.column),
            size * n * plan.tile_k,
            exists=lambda step, row, byte: all_of(
                k % plan.tile_k == 0 or step * plan.tile_k + row < k,
                plan.half_n % plan.columns == 0 or run.column + byte // size < plan.half_n,
            ),
        )

    def _read_weights(self, stage: Expr, block: Expr, instruction: Expr) -> list[Expr]:
        plan, lane, size = self.plan, self.thread.lane, self.dtype.size
        pitch, turned = plan.buffers["weights", 0].pitch, plan.workload.layout == "nn"
        row_step, k_step = (size, pitch) if turned else (pitch, size)
        vector = VECTOR_BYTES // size
        # Eight lanes point at the rows of each of A's four matrices.
        row = self.first_tile * TILE_ROWS + lane // 8 % 2 * 8
        own = (
            row * row_step + (self.part * plan.tiling.chunk + lane // 16 * vector) * k_step + lane % 8 * pitch
        )
        moved = block % self.tiles * TILE_ROWS * row_step + instruction * 2 * vector * k_step
        array, at = (
            registers("weights", 4, "uint32"),
            stage + u32(own) + u32(self._buffer("weights", block) + moved),
        )
        words = [array[index] for index in range(4)]
        ptx(f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * turned}.shared.b16", *words, at)
        return words

    def multiply(self, stage: Expr) -> None:
        with unrolled("pair", self.plan.tiling.chunk // (2 * MMA_K)) as pair:
            b = self._read_activations(stage, 2 * pair, 2)
            with unrolled("part", 2) as part, unrolled("block", self.sums.blocks) as block:
                self._mma(self.sums, block, self._read_weights(stage, block, 2 * pair + part), b, part, 2)


class Fp8Product(DenseProduct):
    """Tensor cores keep about 14 bits of an fp8 sum, so each 128 of K are added up on the CUDA cores."""

    def source(self, name: str, half: int) -> RowSource:
        if name == "weights":
            return super().source(name, half)
        scales, step_bytes = Scales(self.plan, self.thread, self.run), self.plan.buffers[name, 0].row_bytes
        first = scales.of_row if name == "row_scales" else lambda tile: scales.of_column(tile * TILE_ROWS)
        return RowSource(first, step_bytes, exists=within(4 * scales.blocks, step_bytes), piece=4)

    def multiply(self, stage: Expr) -> None:
        plan, steps, of = self.plan, self.plan.tiling.chunk // SCALE_BLOCK, SCALE_BLOCK // _INSTRUCTION_BYTES
        with unrolled("step", steps) as step:

            def scale(name: str, row: Expr) -> Expr:
                if (name, 0) not in plan.buffers:
                    return 1.0
                at = plan.offset(name) + row * plan.buffers[name, 0].pitch + 4 * (self.part * steps + step)
                return load_element(stage + u32(at), DTYPES["float32"], "shared")

            b = self._read_activations(stage, step * of, of)
            with unrolled("block", self.sums.blocks) as block:
                short, of_tile = self._cleared("short", 1), scale("scales", self.first_tile + block)
                with unrolled("part", of) as part:
                    self._mma(short, 0, self._read_weights(stage, block, step * of + part), b, part, of)
                with unrolled("octet", plan.octets) as octet:
                    factors = [of_tile * scale("row_scales", self.row(octet, second)) for second in (0, 1)]
                    for place, total in enumerate(self.sums.places(block, octet)):
                        assign(total, total + short.places(0, octet)[place] * factors[place % 2])

    def finish(self) -> None:
        if self.plan.workload.scaling == "block":
            return
        scales, single = Scales(self.plan, self.thread, self.run), DTYPES["float32"]
        columns = [
            [load_element(scales.of_column(self.column(tile, lower)), single) for lower in (0, 1)]
            for tile in range(self.tiles)
        ]
        with unrolled("octet", self.plan.octets) as octet:
            rows = [load_element(scales.of_row(self.row(octet, second)), single) for second in (0, 1)]
            for tile, pair in enumerate(columns):
                for place, total in enumerate(self.sums.places(tile, octet)):
                    assign(total, total * rows[place % 2] * pair[place // 2])


class PackedProduct(WarpProduct):
    def __init__(self, plan: ProductPlan, thread: Thread, run: Run, first_tile: Expr, part: Expr) -> None:
        super().__init__(plan, thread, run, first_tile, part)
        assert plan.packing
        self.packing, self.form = plan.packing, plan.packing.format
        # E2M1 codes come in short groups, and their products with a scale are exact in 16 bits.
        self.decoder = (ScalingDecoder if self.form.code == "e2m1" else Decoder)(self.form, self.dtype, True)

    def _tile_address(self, half: int, tile: Expr) -> Expr:
        plan = self.plan
        row = wide(self.run.group) * plan.product.n + wide(weight_row(plan, self.run, half, tile * TILE_ROWS))
        return global_address(
            self.thread.addresses[plan.product.operand], row // TILE_ROWS * self.packing.tile_words, 4
        )

    def source(self, name: str, half: int) -> RowSource:
        step_bytes = self.plan.buffers[name, half].row_bytes
        first, words = (
            (self.packing.scales_at, self.form.step_scale_words)
            if name == "scales"
            else (0, self.form.step_words)
        )
        return RowSource(
            lambda tile: global_address(self._tile_address(half, tile), first, 4),
            step_bytes,
            exists=within(4 * words * self.packing.steps, step_bytes),
            piece=min(4 * words, VECTOR_BYTES),
        )

    def _read_weights(self, stage: Expr, step: Expr) -> PackedRegisters:
        """One of the packing's steps, for each block."""
        plan, form, lane = self.plan, self.form, self.thread.lane
        found = PackedRegisters.allocate("weights", self.packing, self.sums.blocks)
        with unrolled("block", self.sums.blocks) as block:

            def at(name: str, step_words: int, word: Expr) -> Expr:
                if not step_words:
                    return None
                pitch, first_step = plan.buffers[name, 0].pitch, self.part * (plan.tiling.chunk // form.step)
                own = self.first_tile * pitch + 4 * (first_step * step_words + word)
                return (
                    stage
                    + u32(own)
                    + u32(self._buffer(name, block) + block % self.tiles * pitch + 4 * step * step_words)
                )

            scale = lane // 4 * lane_words(form)[1] if form.block_rows == 1 else 0
            found.load_shared(
                block, at("weights", form.step_words, 4 * lane), at("scales", form.step_scale_words, scale)
            )
        return found

    def multiply(self, stage: Expr) -> None:
        form, decoder, groups = self.form, self.decoder, max(self.form.step_groups, 1)
        of, scales_sums = form.step // MMA_K, bool(form.group) and not isinstance(decoder, ScalingDecoder)
        with unrolled("step", self.plan.tiling.chunk // form.step) as step:
            weights, b = self._read_weights(stage, step), self._read_activations(stage, step * of, of)
            with unrolled("group", groups) as group, unrolled("block", self.sums.blocks) as block:
                scales, zeros = weights.group(decoder, block, group) if form.group else ([None] * 2,) * 2
                sums, own = (self._cleared("short", 1), 0) if scales_sums else (self.sums, block)
                with unrolled("part", of // groups) as part:
                    instruction = group * (of // groups) + part
                    self._mma(
                        sums,
                        own,
                        weights.fragment(decoder, block, instruction, zeros, scales),
                        b,
                        instruction,
                        of,
                    )
                if scales_sums:
                    with unrolled("octet", self.plan.octets) as octet:
                        for place, total in enumerate(self.sums.places(block, octet)):
                            assign(total, total + sums.places(0, octet)[place] * scales[place // 2])

    def finish(self) -> None:
        for block in range(self.sums.blocks):
            half, tile = divmod(block, self.tiles)
            at = variable("tile", self._tile_address(half, self.first_tile + tile))
            scales = row_scales(self.packing, at, self.thread.lane) if self.form.row_scales else None
            scale_rows(self.sums, block, scales, self.decoder.headroom)
