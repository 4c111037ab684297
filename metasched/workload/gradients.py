"""The backward products of a `Matmul`, whose class imports this."""

from typing import Any

from metasched.errors import InputError


def lying_as(workload: Any, sources: str) -> dict[str, Any]:
    """Pitches and batch strides that put `a`, `b` and `c` where these three operands of `workload` are."""
    found: dict[str, Any] = {}
    for name, source in zip("abc", sources, strict=True):
        operand = workload.operands[source]
        found |= {f"ld{name}": operand.pitch, f"stride_{name}": operand.stride}
    return found


def matmul_gradients(workload: Any) -> tuple[Any, Any]:
    """`dA += dC @ B.T` and `dB += A.T @ dC`, where each gradient is stored as its operand is.

    So the gradient of a transposed operand is the transposed product, whose factors change places.
    """
    if not workload.in_type.is_float or workload.out_dtype != workload.dtype:
        raise InputError(f"gradients need one floating-point dtype for A, B and C, and {workload} has none")
    if workload.quantized:
        raise InputError(f"{workload} is quantised, and has no backward pass")
    if workload.fusions:
        raise InputError(
            f"the backward pass of {workload} is no plain product; leave out the gate and the norm"
        )
    if workload.min_m:
        raise InputError("a range of M has no backward pass, because dB sums over M; give one M")
    if any(workload.operands[name].overlaps_itself for name in "ab"):
        raise InputError(f"{workload} shares an input across its batch, so that gradient is no plain product")
    m, n, k = workload.m, workload.n, workload.k
    a, b = workload.layout[0], workload.layout[1]
    turned = {"n": "t", "t": "n"}

    def product(sizes: tuple[int, int, int], layout: str, sources: str) -> Any:
        return type(workload)(
            *sizes,
            batch=workload.batch,
            dtype=workload.dtype,
            layout=layout,
            precision=workload.precision,
            accumulate=True,
            **lying_as(workload, sources),
        )

    return (
        product((m, k, n), "n" + turned[b], "cba") if a == "n" else product((k, m, n), b + "t", "bca"),
        product((k, n, m), turned[a] + "n", "acb") if b == "n" else product((n, k, m), "t" + a, "cab"),
    )
