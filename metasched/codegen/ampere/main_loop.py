"""The loops over K, in which every warp both loads and multiplies."""

from itertools import chain

from metasched.codegen.ampere.fma import WarpFma
from metasched.codegen.ampere.loader import Burst, Ring
from metasched.codegen.ampere.mma import WarpMma
from metasched.codegen.emit import assign, loop, variable

_BURSTS = 4  # each costs three idle instructions, and two hide too little


def multiply_stages(ring: Ring, warp: WarpMma | WarpFma) -> None:
    ring.fill()
    with loop("step", ring.steps) as step:
        ring.await_oldest()
        ring.refill(step)
        warp.multiply(ring.addresses(step))


def multiply_between_copies(ring: Ring, warp: WarpFma) -> None:
    """Spreads a stage's copies among its multiply-adds, which must be unrolled whole.

    Copies and reads share a queue, so right after the barrier every warp's first read would wait for them.
    """
    apart = warp.order.unroll // _BURSTS
    ring.fill()
    with loop("step", ring.steps) as step:

        def refill(k: int) -> None:
            if k % apart == 0:
                ring.refill_in_part(step, Burst(k // apart, _BURSTS))

        ring.await_oldest()
        warp.multiply(ring.addresses(step), refill)
    ring.drain()


def multiply_overlapped(ring: Ring, warp: WarpMma) -> None:
    """The barrier falls before a stage's last part, so that the tensor cores have work while it is passed."""
    ring.fill()
    ring.await_oldest()
    carried = warp.read(ring.addresses(0), 0)
    carried = [[variable("fragment", value) for value in fragment] for fragment in carried]
    with loop("step", ring.steps) as step:
        ring.refill(step)
        current, addresses = carried, ring.addresses(step)
        for part in range(1, warp.parts + 1):
            if part == warp.parts:
                ring.await_oldest()
                addresses = ring.addresses(step + 1)  # after the last step this reads what nobody uses
            following = warp.read(addresses, part % warp.parts)
            warp.multiply_fragments(current)
            current = following
        for place, value in zip(chain(*carried), chain(*current), strict=True):
            assign(place, value)
