"""The table that hipblaslt-bench prints, which is column-major."""

from collections.abc import Mapping
from typing import Any

from metasched.errors import InputError
from metasched.shape_files.traces import blas

HEADER = {"transb", "m", "n", "k", "compute_type", "d_type"}
_ACTIVATIONS = {"": "", "none": "", "relu": "relu", "gelu": "gelu_tanh", "swish": "silu"}
_SCALINGS = {"0": None, "1": None, "2": "row"}  # no scale, a scalar, a vector


def named_values(cells: Mapping[str, str]) -> dict[str, Any]:
    def is_set(name: str) -> bool:
        return cells.get(name, "").lower().strip("0.,") not in ("", "false")

    if unsupported := [name for name in ("grouped_gemm", "swizzle_a", "swizzle_b", "amaxd") if is_set(name)]:
        raise InputError(f"{unsupported[0]} is not supported")
    if (activation := cells.get("activation_type", "").lower()) not in _ACTIVATIONS:
        raise InputError(f"the activation {activation} is not supported")
    scale_a, scale_b = (
        _SCALINGS.get(cells.get(name, "").partition(".")[0] or "0", name) for name in ("scalea", "scaleb")
    )
    if scale_a != scale_b:
        raise InputError(f"scaleA={cells.get('scalea')} with scaleB={cells.get('scaleb')} is not supported")
    values = {name: cells.get(name) for name in ("m", "n", "k", "lda", "ldb", "stride_a", "stride_b")}
    values |= {"ldc": cells.get("ldd"), "stride_c": cells.get("stride_d"), "batch": cells.get("batch_count")}
    values["layout"] = (cells["transa"] + cells["transb"]).lower()
    # Early releases print one type for all the operands.
    a, b, d = ((cells.get(f"{name}_type") or cells["d_type"]).lower().removesuffix("_r") for name in "abd")
    return {
        **blas.transposed(values),
        **blas.types(a, b, d, tf32="xf32" in cells["compute_type"].lower()),
        **blas.epilogue(
            cells.get("alpha") or 1, cells.get("beta") or 0, is_set("bias_vector"), _ACTIVATIONS[activation]
        ),
        "scaling": scale_a,
    }
