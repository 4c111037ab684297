"""The barriers between the warp that loads and the warps that multiply."""

from dataclasses import dataclass

from tvm.script import tirx as script
from tvm.script.ir_builder import tirx as T

from metasched.codegen.emit import (
    Expr,
    Thread,
    assign,
    loop,
    ptx,
    ptx_value,
    sync_warp,
    u32,
    unrolled,
    variable,
    when,
)

WARPGROUP = 128  # threads
WGMMA_ROWS = 64
_WARPS_A_CONSUMER = 4
BARRIER_BYTES = 8
_WAIT = r"""
__device__ __forceinline__ void await_phase(unsigned barrier, unsigned parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               " @!done bra again; }" :: "r"(barrier), "r"(parity) : "memory");
}
"""


def await_phase(barrier: Expr, parity: Expr) -> None:
    """Returns once the barrier's phase of this parity is over; a new barrier counts as past phase 1."""
    T.evaluate(script.cuda.func_call("await_phase", barrier, u32(parity), source_code=_WAIT))


@dataclass(frozen=True)
class ConsumerLayout:
    """How the warpgroups that multiply share out a block's tiles."""

    warpgroups: int
    blocks: int  # the 64-row instructions of each
    pingpong: bool  # each takes whole tiles, so that one multiplies while the other stores

    @property
    def per_tile(self) -> int:
        return 1 if self.pingpong else self.warpgroups

    @property
    def tile_m(self) -> int:
        return WGMMA_ROWS * self.blocks * self.per_tile

    @property
    def threads(self) -> int:
        return WARPGROUP * self.warpgroups

    def first_row(self, consumer: Expr) -> Expr:
        """Where a consumer's part of the tile starts."""
        return 0 if self.pingpong else consumer * (self.blocks * WGMMA_ROWS)


def barrier_bytes(stages: int) -> int:
    """The shared memory of a `Pipeline`: two barriers a stage, and two for the consumers' turns."""
    return BARRIER_BYTES * (2 * stages + 2)


class Pipeline:
    """A ring of stages, and one thread's place in it. A stage is *full* once loaded, *empty* once read."""

    def __init__(
        self, thread: Thread, stages: int, stage_bytes: int, barriers_offset: int, multicast: int
    ) -> None:
        self.thread, self.stages, self.stage_bytes = thread, stages, stage_bytes
        self.barriers_offset, self.multicast = barriers_offset, multicast
        self.stage, self.phase = variable("stage", 0), variable("phase", 0)

    def _barrier(self, index: Expr) -> Expr:
        return self.thread.shared + u32(self.barriers_offset + index * BARRIER_BYTES)

    def full(self, stage: Expr) -> Expr:
        return self._barrier(stage)

    def empty(self, stage: Expr) -> Expr:
        return self._barrier(self.stages + stage)

    def _turn(self, consumer: Expr) -> Expr:
        return self._barrier(2 * self.stages + consumer)

    def initialise(self, consumers: int, take_turns: bool, writers: int = 1, other_readers: int = 0) -> None:
        """One thread calls this. `consumers` warpgroups read each stage, and `other_readers` warps.

        A stage is full once `writers` threads have arrived, the producer among them.
        """
        # A multicast writes into every block of the cluster, so all their readers must be done.
        readers = _WARPS_A_CONSUMER * consumers * self.multicast + other_readers
        with unrolled("stage", self.stages) as stage:
            ptx("mbarrier.init.shared.b64", self.full(stage), u32(writers))
            ptx("mbarrier.init.shared.b64", self.empty(stage), u32(readers))
        for consumer in (0, 1) if take_turns else ():
            ptx("mbarrier.init.shared.b64", self._turn(consumer), u32(_WARPS_A_CONSUMER))
        ptx("fence.mbarrier_init.release.cluster")

    def advance(self) -> None:
        assign(self.stage, self.stage + 1)
        with when(self.stage == self.stages):
            assign(self.stage, 0)
            assign(self.phase, self.phase ^ 1)

    def skip(self, steps: Expr) -> None:
        reached = variable("reached", self.stage + steps)
        assign(self.phase, self.phase ^ (reached // self.stages % 2))
        assign(self.stage, reached % self.stages)

    def acquire(self) -> None:
        """The producer waits for room, and says how many bytes will fill it."""
        self.await_room()
        self.expect(self.stage_bytes)

    def await_room(self) -> None:
        await_phase(self.empty(self.stage), self.phase ^ 1)

    def expect(self, byte_count: Expr) -> None:
        """The producer's arrival. The stage is full once TMA has written this many bytes."""
        ptx("mbarrier.arrive.expect_tx.shared.b64", self.full(self.stage), u32(byte_count))

    def contribute(self) -> None:
        """The arrival of another warp of writers, once all its lanes have stored their part."""
        sync_warp()
        with when(self.thread.lane == 0):
            ptx("mbarrier.arrive.shared.b64", self.full(self.stage), u32(1))

    def drain(self) -> None:
        """The producer waits for every stage's last readers, whose signals must find this block alive."""
        with loop("stage", self.stages):
            self.await_room()
            self.advance()

    def await_data(self) -> None:
        await_phase(self.full(self.stage), self.phase)

    def release(self, stage: Expr) -> None:
        lane = self.thread.lane
        with when(lane < self.multicast):
            if self.multicast == 1:
                ptx("mbarrier.arrive.shared.b64", self.empty(stage), u32(1))
            else:
                remote = ptx_value("mapa.shared::cluster.u32", "uint32", self.empty(stage), u32(lane))
                ptx("mbarrier.arrive.shared::cluster.b64", remote)

    def await_turn(self, consumer: Expr, parity: Expr) -> None:
        """Ping-pong consumers must take turns, because a barrier's parity cannot tell laps two apart."""
        await_phase(self._turn(consumer), parity)

    def pass_turn(self, consumer: Expr) -> None:
        with when(self.thread.lane == 0):
            ptx("mbarrier.arrive.shared.b64", self._turn(1 - consumer), u32(1))
