"""The two cases on which every matmul kernel is checked, and how far it may stray on each.

The exact case has small integers, so that one wrong element shows. The random case has full-precision
values, so that sums kept in too few bits show. An output passes if it lies between the reference minus
and plus the tolerance, each rounded to the output's type.
"""

import itertools
import math
from collections.abc import Iterable

import numpy as np

from metasched.baselines.numpy_matmul import NumpyMath
from metasched.measure.cases import Case, Draw, Verdict
from metasched.workload import Matmul, Operand, OperandRole, Step, dtype_of
from metasched.workload.epilogue import gate_steps

_DEVIATIONS = 6  # that a sum of random terms stays within
_ROOM_OF_A_GATE = 64  # the product of two such sums still fits float16


INPUTS = ("a", "b", "up", "norm")  # the operands of the inputs' type


def row_factors(case: Case) -> tuple[float, ...]:
    """Before a norm, the rows of A take these factors in turn, so that one row's scale fits no other.

    The random case starts so small that epsilon matters, and the exact case so large that it hardly does.
    """
    return tuple(2.0 ** (3 * place + (1 if case.draws["a"].integers else -9)) for place in range(4))


def wrong_elements(case: Case, count: int, position: tuple[int, ...], found: float, expected: float) -> str:
    return (
        f"{count} wrong element{'s' * (count > 1)} on {case.name} inputs; "
        f"C{list(map(int, position))} is {found:.9g}, not {expected:.9g}"
    )


def stray_writes(count: int) -> str:
    return f"wrote {count} byte{'s' * (count > 1)} outside C"


def _signed(operand: Operand) -> bool:
    return operand.dtype.signed and operand.role is not OperandRole.SCALE


def exact_case(workload: Matmul) -> Case:
    # Sums stay where the output holds every integer, with room left for the epilogue's operands.
    room = 2 ** min(workload.out_type.digits, workload.product_type.digits + 8, 12) / 2
    room = min(room, _ROOM_OF_A_GATE) if workload.gate else room
    signed, k = workload.in_type.signed, workload.k
    budget = (
        (room / _DEVIATIONS * 2) ** 2 / k if signed else room / k
    )  # of one product's mean square, or mean
    limit = max(1, min(4, int(budget**0.25 if signed else budget**0.5)))
    inputs = Draw(limit, True, signed, min(1.0, math.sqrt(budget)))
    draws = {
        name: inputs if name in INPUTS else Draw(2, True, _signed(operand))
        for name, operand in workload.operands.items()
    }
    largest = 2 * room * (4 if workload.scaling == "block" else 1)  # both factors have scales up to 2
    error = 0.0
    if workload.norm:
        # A row of equal magnitudes becomes the norm's weights, times a factor that is nearly 1.
        draws["a"] = Draw(1, True, True)
        rounded = min(workload.norm / 4, 2 * workload.product_type.epsilon)
        error = largest * (rounded + workload.accumulator.epsilon * (16 + k / 4))
    return Case("small-integer", 1, draws, _after_epilogue(workload, draws, error, largest))


def random_case(workload: Matmul, tensor_cores: bool) -> Case:
    def draw(operand: Operand) -> Draw:
        dtype = operand.dtype
        if dtype.is_float:
            return Draw(1.0, False, _signed(operand))
        # Integer outputs wrap, so any value is fair; sums that become floats must not have wrapped.
        return Draw(127 if workload.out_type.is_float else 2**dtype.digits - 1, True, dtype.signed)

    draws = {name: draw(operand) for name, operand in workload.operands.items()}
    k, accumulator = workload.k, workload.accumulator
    products = dtype_of("fp8") if workload.rounds_activations else workload.product_type
    largest = draws["a"].limit ** 2 * (2 * math.sqrt(k) + 1 if workload.in_type.signed else k)
    # K roundings of a sum of size sqrt(K) that cancel like a random walk.
    error = 4 * accumulator.epsilon * (k + 4)
    if tensor_cores and products.tensor_core_sm and accumulator.size == 4:
        error += accumulator.epsilon * k * largest / 4  # tensor cores truncate, which does not cancel
    if tensor_cores and products.product_digits:
        error += 2 * 2.0**-products.product_digits * largest
    if workload.norm:  # a kernel may round the normalised A, as a model does
        error += largest * (2 * workload.in_type.epsilon + accumulator.epsilon * (8 + math.sqrt(k)))
    if not accumulator.is_float:
        error = workload.epilogue_type.epsilon * largest
    return Case("random", 2, draws, _after_epilogue(workload, draws, error, largest))


def _after_epilogue(workload: Matmul, draws: dict[str, Draw], error: float, largest: float) -> float:
    """Carries a bound on the error of sums up to `largest` through every step."""
    if not workload.out_type.is_float:
        return 0.0
    if workload.gate:
        slope, reached = _growth(gate_steps(workload.gate)[0], largest, 0.0)
        rounding = 16 * workload.epilogue_type.epsilon * largest * reached
        error, largest = error * (slope * (largest + error) + reached) + rounding, largest * reached
    for step in workload.steps:
        operand = draws[step.operand].limit if step.operand else 0.0
        growth, reached = _growth(step, largest, operand)
        rounding = 16 * workload.epilogue_type.epsilon * max(largest, reached)
        if step.op.name == "cast":
            # An exact value rounds alike on both sides; an inexact one may round the other way.
            error += 2 * step.arguments[0].epsilon * largest if error else 0.0
        elif error or not step.exact:
            error = error * growth + rounding
        largest = reached
    return error


def _growth(step: Step, largest: float, operand: float) -> tuple[float, float]:
    """The step's steepest slope and largest result, found on a grid that is finest near zero."""
    if step.op.name == "cast":
        return 1.0, largest
    half = np.geomspace(1e-3, max(largest, 1.0), 400)
    grid = np.concatenate([-half[::-1], half])
    results = [step(NumpyMath(), grid, {step.operand or "": value}) for value in (-operand, operand)]
    slopes = itertools.chain.from_iterable(np.abs(np.diff(result) / np.diff(grid)) for result in results)
    return 1.01 * float(max(slopes)), float(np.abs(results).max())


def shorter_workloads(workload: Matmul) -> list[Matmul]:
    """Where a kernel for a range of M is checked as well: at its least M, and at an odd one inside."""
    if not workload.min_m:
        return []
    return [
        workload.at(m)
        for m in sorted({workload.min_m, (workload.min_m + workload.m) // 2 | 1} - {workload.m})
    ]


def first_fault(at_most: Verdict, shorter: Iterable[tuple[int, Verdict]]) -> Verdict:
    """Of the verdicts at each M. The later ones are not worked out once there is a fault."""
    faults = (
        Verdict(f"with M = {m}: {each.fault}", each.relative_error) for m, each in shorter if each.fault
    )
    return at_most if at_most.fault else next(faults, at_most)
