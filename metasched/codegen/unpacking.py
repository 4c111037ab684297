"""The kernel that writes packed weights out as a 16-bit matrix, for a dense kernel to multiply."""

from typing import Any

from tvm import tirx

from metasched.codegen.emit import (
    WARP,
    Grid,
    Thread,
    await_previous_kernel,
    build_kernel,
    sync_warp,
    u32,
    unrolled,
    variable,
    when,
)
from metasched.codegen.packed_decoders import ScalingDecoder
from metasched.codegen.packed_fragments import MMA_K, PackedRegisters, row_scales
from metasched.codegen.values import VECTOR_BYTES, global_address, load_words, store_words, wide
from metasched.integers import ceil_div
from metasched.workload import DType
from metasched.workload.formats import TILE_ROWS, Packing

_WARPS = 8


def unpacking_kernel(packing: Packing, dtype: DType, names: tuple[str, str, str], pdl: int) -> Any:
    """`names` are those of the packed weights, of the matrix and of its rows' float32 scales.

    The matrix has whole tiles and steps. It holds the groups' scales, but not the rows', which would round.
    """
    form, (source, matrix, by_row) = packing.format, names
    decoder, pieces = ScalingDecoder(form, dtype), packing.tiles * packing.steps
    row_bytes, lanes_across = (
        2 * form.step + VECTOR_BYTES,
        2 * form.step // VECTOR_BYTES,
    )  # rows miss each other's banks

    def body(thread: Thread) -> None:
        """A warp turns one step of one tile through shared memory, so that it writes whole lines."""
        lane, piece = thread.lane, variable("piece", thread.block * _WARPS + thread.warp)
        tile, step = piece // packing.steps, piece % packing.steps
        memory = variable("memory", thread.shared + u32(thread.warp * TILE_ROWS * row_bytes))
        await_previous_kernel(pdl)
        with when(piece < pieces):
            address = global_address(thread.addresses[source], wide(tile) * packing.tile_words, 4)
            words = PackedRegisters.allocate("words", packing, 1)
            words.load(0, address, step, lane)
            with unrolled("part", form.step // MMA_K) as part:
                for index, pair in enumerate(words.scaled_fragment(decoder, 0, part)):
                    row, k = lane // 4 + index % 2 * 8, part * MMA_K + index // 2 * 8 + lane % 4 * 2
                    store_words("shared", memory + u32(row * row_bytes + 2 * k), [decoder.restored(pair)], 4)
            sync_warp()
            with unrolled("sweep", TILE_ROWS * lanes_across // WARP) as sweep:
                row, byte = (sweep * WARP + lane) // lanes_across, lane % lanes_across * VECTOR_BYTES
                vector = load_words("shared", memory + u32(row * row_bytes + byte), VECTOR_BYTES)
                first = (wide(tile * TILE_ROWS + row) * packing.steps + wide(step)) * (2 * form.step)
                at = global_address(thread.addresses[matrix], first + wide(byte), 1)
                store_words("global", at, vector, VECTOR_BYTES)
            if form.row_scales:
                with when(tirx.all(step == 0, lane % 4 == 0)):
                    for lower, scale in enumerate(row_scales(packing, address, lane)):
                        at = global_address(
                            thread.addresses[by_row], tile * TILE_ROWS + lane // 4 + 8 * lower, 4
                        )
                        store_words("global", at, [tirx.reinterpret("uint32", scale)], 4)

    grid = Grid(
        ceil_div(pieces, _WARPS),
        _WARPS * WARP,
        _WARPS * TILE_ROWS * row_bytes,
        blocks_per_sm=4,
        dependent=bool(pdl),
    )
    return build_kernel(grid, names, [], body)
