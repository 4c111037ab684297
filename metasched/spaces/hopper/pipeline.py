"""The barriers between the warp that loads and the warps that multiply."""

from tvm.script import tirx as script
from tvm.script.ir_builder import tirx as T

from metasched.spaces.gpu.emit import (
    Expr,
    Thread,
    assign,
    loop,
    ptx,
    ptx_value,
    u32,
    unrolled,
    variable,
    when,
)
from metasched.spaces.hopper.plan import Plan

_WARPS_A_CONSUMER = 4
_WAIT = r"""
__device__ __forceinline__ void await_phase(unsigned barrier, unsigned parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               " @!done bra again; }" :: "r"(barrier), "r"(parity) : "memory");
}
"""


def await_phase(barrier: Expr, parity: Expr) -> None:
    """Returns once the barrier's phase of this parity is over; a new barrier counts as past phase 1."""
    T.evaluate(script.cuda.func_call("await_phase", barrier, u32(parity), source_code=_WAIT))


class Pipeline:
    """A ring of stages, and one thread's place in it. A stage is *full* once loaded, *empty* once read."""

    def __init__(self, plan: Plan, thread: Thread) -> None:
        self.plan, self.thread = plan, thread
        self.stage, self.phase = variable("stage", 0), variable("phase", 0)

    def _barrier(self, index: Expr) -> Expr:
        return self.thread.shared + u32(self.plan.barriers_offset + index * 8)

    def full(self, stage: Expr) -> Expr:
        return self._barrier(stage)

    def empty(self, stage: Expr) -> Expr:
        return self._barrier(self.plan.stages + stage)

    def _turn(self, consumer: Expr) -> Expr:
        return self._barrier(2 * self.plan.stages + consumer)

    def initialise(self) -> None:
        """By one thread."""
        plan = self.plan
        # A multicast writes into every block of the cluster, so all their readers must be done.
        readers = _WARPS_A_CONSUMER * plan.consumers_a_tile * plan.multicast
        with unrolled("stage", plan.stages) as stage:
            ptx("mbarrier.init.shared.b64", self.full(stage), u32(1))
            ptx("mbarrier.init.shared.b64", self.empty(stage), u32(readers))
        for consumer in (0, 1) if plan.pingpong or plan.skew else ():
            ptx("mbarrier.init.shared.b64", self._turn(consumer), u32(_WARPS_A_CONSUMER))
        ptx("fence.mbarrier_init.release.cluster")

    def advance(self) -> None:
        assign(self.stage, self.stage + 1)
        with when(self.stage == self.plan.stages):
            assign(self.stage, 0)
            assign(self.phase, self.phase ^ 1)

    def skip(self, steps: Expr) -> None:
        reached = variable("reached", self.stage + steps)
        assign(self.phase, self.phase ^ (reached // self.plan.stages % 2))
        assign(self.stage, reached % self.plan.stages)

    def acquire(self) -> None:
        """The producer waits for room, and says how many bytes will fill it."""
        await_phase(self.empty(self.stage), self.phase ^ 1)
        ptx("mbarrier.arrive.expect_tx.shared.b64", self.full(self.stage), u32(self.plan.stage_bytes))

    def drain(self) -> None:
        """The producer waits for every stage's last readers, whose signals must find this block alive."""
        with loop("stage", self.plan.stages):
            await_phase(self.empty(self.stage), self.phase ^ 1)
            self.advance()

    def await_data(self) -> None:
        await_phase(self.full(self.stage), self.phase)

    def release(self, stage: Expr) -> None:
        lane = self.thread.lane
        with when(lane < self.plan.multicast):
            if self.plan.multicast == 1:
                ptx("mbarrier.arrive.shared.b64", self.empty(stage), u32(1))
            else:
                remote = ptx_value("mapa.shared::cluster.u32", "uint32", self.empty(stage), u32(lane))
                ptx("mbarrier.arrive.shared::cluster.b64", remote)

    def await_turn(self, consumer: Expr, parity: Expr) -> None:
        """Ping-pong consumers read the ring in turn: a parity cannot tell this lap from the next but one."""
        await_phase(self._turn(consumer), parity)

    def pass_turn(self, consumer: Expr) -> None:
        with when(self.thread.lane == 0):
            ptx("mbarrier.arrive.shared.b64", self._turn(1 - consumer), u32(1))
