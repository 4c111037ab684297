"""A compiled kernel, with all that is needed to run it."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Literal, Self

from metasched.workload.operand import ROWS as ROWS  # a 64-bit argument, which is bound as the addresses are

WORKSPACE = "workspace"  # an argument `workspace_<n>` lies n bytes into it
# TMA and vector loads need 16-byte addresses.
GPU_ALIGNMENT = 16
# In place of a stream, for a CPU kernel: it runs on the threads of PyTorch's operators.
TORCH_THREADS = -1


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor, but for its address. Dimensions run from the innermost."""

    buffer: str
    offset: int  # bytes
    element_type: str
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # bytes, for all dimensions but the innermost
    box: tuple[int, ...]
    swizzle_bytes: int
    l2_promotion_bytes: int
    run_time_rows: bool = False  # the second extent is the call's M

    @property
    def swizzle_name(self) -> str:
        return f"CU_TENSOR_MAP_SWIZZLE_{f'{self.swizzle_bytes}B' if self.swizzle_bytes else 'NONE'}"

    @property
    def promotion_name(self) -> str:
        size = self.l2_promotion_bytes
        return f"CU_TENSOR_MAP_L2_PROMOTION_{f'L2_{size}B' if size else 'NONE'}"


@dataclass(frozen=True)
class Launch:
    kernel: str
    arguments: tuple[str, ...]  # names of operands, of tensor maps, `workspace` or `m`
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: int
    shared_bytes: int
    dependent: bool  # may start while the kernel before it drains


@dataclass(frozen=True)
class Artifact:
    name: str
    format: Literal["cubin", "so", "ll"]
    source: str
    binary: bytes
    launches: tuple[Launch, ...] = ()
    tensor_maps: dict[str, TensorMap] = field(default_factory=dict)
    workspace_bytes: int = 0
    index_limits: dict[str, int] = field(default_factory=dict)  # the greatest value that an operand may hold

    @property
    def temporaries(self) -> dict[str, int]:
        """The arguments that lie in the workspace, and how many bytes into it."""
        names = sorted({name for launch in self.launches for name in launch.arguments})
        return {name: int(at) for name in names if (at := name.removeprefix(f"{WORKSPACE}_")).isdecimal()}

    def to_bytes(self) -> bytes:
        """A checksum line, a JSON line, then the binary."""
        header = {name: value for name, value in asdict(self).items() if name != "binary"}
        content = json.dumps(header).encode() + b"\n" + self.binary
        return hashlib.sha256(content).hexdigest().encode() + b"\n" + content

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        checksum, _, content = data.partition(b"\n")
        if hashlib.sha256(content).hexdigest().encode() != checksum:
            raise ValueError("the compiled kernel is damaged")
        line, _, binary = content.partition(b"\n")
        header = json.loads(
            line,
            object_hook=lambda found: {k: tuple(v) if isinstance(v, list) else v for k, v in found.items()},
        )
        header["launches"] = tuple(Launch(**launch) for launch in header["launches"])
        header["tensor_maps"] = {name: TensorMap(**found) for name, found in header["tensor_maps"].items()}
        return cls(binary=binary, **header)
