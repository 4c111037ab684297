"""Version 1 of the packing, to words and back. Users store it, so it never changes.

Codes lie in the order of the A operand of `mma.sync.m16n8k16`, which is also that of `wgmma`. K keeps its
order, because `wgmma` reads the activations from shared memory as they are.

* For each 16 of K, lane `l` has four registers. Register `r` holds the row `l // 4 + 8 * (r % 2)`, at
  `k = 2 * (l % 4) + 8 * (r // 2)` and the next.
* A word holds four such pairs of 4-bit codes, or two of 8-bit codes. A pair's two codes lie 16 bits apart, so
  one shift and one mask bring both into the halves of a register.
* A lane's next four words lie together, and those of the 32 lanes follow each other: one load of a warp.
* Scales lie by `l // 4`, then by group, then for the upper row and the lower: one load of a lane.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from metasched.workload.formats import TILE_ROWS, Packing, WeightFormat


@dataclass(frozen=True)
class Parts:
    """Some rows of a weight as bits, with one row of `scales` for each."""

    codes: Any  # uint8 [rows, K]
    scales: Any  # uint8 or uint32 [rows, groups]; None without groups
    row_scales: Any  # float32 [rows]; None without them


@functools.cache
def _code_order(form: WeightFormat) -> Any:
    """For each code of a step as it is stored, its place in the step's 16 rows."""
    pairs = 16 // form.bits  # in a word
    load, lane, word, second, pair = np.indices((form.step_words // 128, 32, 4, 2, pairs))
    instruction, register = np.divmod((4 * load + word) * pairs + pair, 4)
    row = lane // 4 + 8 * (register % 2)
    k = 16 * instruction + 8 * (register // 2) + 2 * (lane % 4) + second
    return (row * form.step + k).ravel()


def _padded(array: Any, shape: tuple[int, ...]) -> Any:
    missing = [(0, wanted - found) for wanted, found in zip(shape, array.shape, strict=True)]
    return array if array.shape == shape else np.pad(array, missing)


def to_words(packing: Packing, parts: Parts) -> Any:
    """Rows past N and columns past K are zero bits, which every format reads as the weight 0."""
    form, tiles, steps = packing.format, packing.tiles, packing.steps
    words = np.zeros((tiles, packing.tile_words), np.int32)

    def place(first: int, part: Any) -> None:
        flat = np.ascontiguousarray(part).reshape(tiles, -1).view(np.int32)
        words[:, first : first + flat.shape[1]] = flat

    codes = _padded(parts.codes, (tiles * TILE_ROWS, steps * form.step))
    codes = codes.reshape(tiles, TILE_ROWS, steps, -1).swapaxes(1, 2).reshape(tiles, steps, -1)
    order = _code_order(form)
    if form.bits == 4:
        place(0, codes.take(order[::2], axis=2) | codes.take(order[1::2], axis=2) << 4)
    else:
        place(0, codes.take(order, axis=2))
    if form.row_scales:
        by_row = _padded(parts.row_scales, (tiles * TILE_ROWS,))
        place(packing.row_scales_at, by_row.reshape(tiles, 2, 8).swapaxes(1, 2))
    if form.block_rows > 1:
        place(packing.scales_at, parts.scales[::TILE_ROWS])
    elif form.group:
        scales = _padded(parts.scales, (tiles * TILE_ROWS, steps * form.step_groups))
        place(packing.scales_at, scales.reshape(tiles, 2, 8, steps, -1).transpose(0, 3, 2, 4, 1))
    return words


def from_words(packing: Packing, words: Any) -> Parts:
    form, tiles, steps, n = packing.format, packing.tiles, packing.steps, packing.n

    def part(first: int, end: int, dtype: Any) -> Any:
        return np.ascontiguousarray(words[:, first:end]).view(dtype)

    stored = part(0, packing.row_scales_at, np.uint8).reshape(tiles, steps, -1)
    if form.bits == 4:
        stored = np.stack([stored & 15, stored >> 4], axis=-1).reshape(tiles, steps, -1)
    codes = stored.take(np.argsort(_code_order(form)), axis=2).reshape(tiles, steps, TILE_ROWS, -1)
    codes = codes.swapaxes(1, 2).reshape(tiles * TILE_ROWS, -1)[:n, : packing.k]
    scales = row_scales = None
    if form.row_scales:
        row_scales = part(packing.row_scales_at, packing.scales_at, np.float32)
        row_scales = row_scales.reshape(tiles, 8, 2).swapaxes(1, 2).ravel()[:n]
    if form.group:
        scales = part(packing.scales_at, packing.scales_end, f"u{form.scale_bytes}")
        if form.block_rows > 1:
            scales = scales.repeat(TILE_ROWS, axis=0)
        else:
            scales = scales.reshape(tiles, steps, 8, -1, 2).transpose(0, 4, 2, 1, 3)
        scales = scales.reshape(tiles * TILE_ROWS, -1)[:n, : packing.scales_shape[1]]
    return Parts(codes, scales, row_scales)
