"""What a tiling needs of a multiprocessor, and a rough time, which only steers the search."""

import functools
import math
from collections import Counter

from metasched.codegen.emit import WARP
from metasched.codegen.packed_fragments import MMA_K, lane_words
from metasched.integers import ceil_div, round_up
from metasched.kinds.grouped.spaces.mma.plan import ProductPlan
from metasched.spaces.occupancy import MOST_REGISTERS, REGISTER_FILE, resident_blocks
from metasched.target import Target
from metasched.workload.quantized import SCALE_BLOCK
from metasched.workload.routed import Routed

_MOST_THREADS, _MOST_BLOCKS = 1024, 16
# These were fitted to timings on an H100 and an H200.
_LATENCY = 800.0  # of device memory under load
_BYTES_A_CYCLE = 19.0  # from device memory, as one multiprocessor sees it
_L2_BYTES_A_CYCLE = 36.0
_PAGE_BYTES = 6.0  # each visit to a row of weights costs as much as this many more bytes
_STEP, _ENDING = 20.0, 60.0  # a warp's instructions around each stage, and after the last
_CYCLES_AN_INSTRUCTION = 1.0  # of one warp
_TAIL = 0.4  # the part of a block's life for which the last ones keep the GPU half empty
_GAP = 1500.0  # from one block's last bytes to the next one's first, unless other blocks fill it
_OVERLAP = 5.0  # the greater, the better the costs hide each other
_DECODING = {"uint4": 9, "int8": 10, "e4m3": 18, "e2m1": 14}  # instructions for one fragment of weights


def registers(plan: ProductPlan) -> int:
    blocks, fragments = plan.halves * plan.tiling.tiles, 4 * plan.octets + 8
    if plan.packing:
        form = plan.packing.format
        fragments = blocks * sum(lane_words(form)) + plan.octets * (4 + form.step // 8)
    if plan.workload.in_type.scaled:
        fragments += 10 * plan.octets
    # A thread keeps an address for each of the rows that it copies.
    addresses = sum(2 * ceil_div(8 * rows.count, plan.team_threads) for rows in plan.buffers.values())
    return round_up(28 + 4 * blocks * plan.octets + fragments + addresses, 8)


def obstacle(plan: ProductPlan, target: Target) -> str | None:
    if plan.threads > _MOST_THREADS:
        return "too many threads"
    if registers(plan) > min(MOST_REGISTERS, REGISTER_FILE // plan.threads):
        return "the sums and the fragments do not fit in registers"
    if plan.packing and plan.tiling.chunk % plan.packing.format.step:
        return "a warp takes whole steps of the packing"
    if plan.workload.in_type.scaled and plan.tiling.chunk % SCALE_BLOCK:
        return "a warp takes whole blocks of fp8"
    return "the stages do not fit in shared memory" if plan.shared_bytes > target.shared_bytes else None


def resident(plan: ProductPlan, target: Target) -> int:
    return min(resident_blocks(target, plan.threads, registers(plan), plan.shared_bytes), _MOST_BLOCKS)


@functools.lru_cache(maxsize=256)
def expected_runs(workload: Routed, rows: int) -> float:
    """A group's count is taken as normal around its mean."""
    tokens, runs = workload.rows[-1], 0.0
    for chance, groups in Counter(workload.chances).items():
        mean, spread = tokens * chance, math.sqrt(tokens * chance * (1 - chance)) + 1e-9
        later = mean / rows - 0.5
        if spread < rows:
            edges = range(rows, int(mean + 4 * spread) + 1, rows)
            later = sum(math.erfc((edge + 0.5 - mean) / spread / math.sqrt(2)) / 2 for edge in edges)
        runs += groups * (1 - (1 - chance) ** tokens + max(later, 0))
    return runs


def least_cycles(workload: Routed, target: Target) -> float:
    return workload.bytes_moved / (target.cores * _BYTES_A_CYCLE) + 2 * _LATENCY


def cycles(plan: ProductPlan, target: Target, direct: bool) -> float:
    """The busiest multiprocessor's bytes, instructions and waits for memory, which partly overlap."""
    workload, tiling = plan.workload, plan.tiling
    runs = workload.slots if direct else expected_runs(workload, plan.rows)
    blocks = runs / plan.teams * plan.column_tiles / target.cores
    busiest = math.ceil(blocks) if blocks < 4 else blocks + 0.5
    at_once = min(resident(plan, target), busiest)

    weights = workload.operands[plan.product.operand].data_bytes / workload.group_count
    visit = plan.buffers["weights", 0].row_bytes
    memory = workload.busy_groups * weights * (1 + _PAGE_BYTES / visit) / target.cores / _BYTES_A_CYCLE
    activations = 2 * workload.slots / runs * plan.product.k
    fetched = busiest * plan.teams * (weights / plan.column_tiles + activations) / _L2_BYTES_A_CYCLE

    fragments = plan.halves * tiling.tiles * tiling.chunk // MMA_K
    each = 2.0 + 5 * plan.octets
    if plan.packing:
        form = plan.packing.format
        scaling = (6 + 4 * plan.octets) * MMA_K / form.group if form.group > 32 or form.code == "uint4" else 2
        each = max(each, 1.3 * _DECODING[form.code] + scaling + 2 * plan.octets)
    step = _STEP + fragments * each + 4 * plan.stage_bytes / (16 * plan.team_threads)
    step += plan.octets * tiling.chunk / 8
    ending = _ENDING + plan.halves * tiling.tiles * plan.octets * 16
    issue = busiest * plan.threads / WARP * (plan.steps * step + ending) / 4

    ahead = min(tiling.stages - 1, plan.steps)
    alone = _CYCLES_AN_INSTRUCTION * step
    life = 1.5 * _LATENCY + 2 * ending + max(plan.steps / ahead * _LATENCY, _LATENCY + plan.steps * alone)
    waits = life * max(1, busiest / at_once)
    total = sum(part**_OVERLAP for part in (memory, fetched, issue, waits)) ** (1 / _OVERLAP)
    # After the last bytes arrive, a stage is still to be multiplied.
    return float(total + alone + _TAIL * life + _GAP * (busiest / at_once - 1) / at_once)
