"""An exported kernel: its name, its C signature, and what the manifest says of it."""

from dataclasses import dataclass
from typing import Any

from metasched.records import Record
from metasched.runtime.artifact import GPU_ALIGNMENT, WORKSPACE, Artifact
from metasched.workload import Workload
from metasched.workload.formats import PACKING_VERSION


@dataclass(frozen=True)
class Entry:
    workload: Workload
    record: Record
    artifact: Artifact

    @property
    def symbol(self) -> str:
        return self.workload.symbol

    @property
    def on_gpu(self) -> bool:
        return self.record.target.kind == "cuda"

    @property
    def parameters(self) -> dict[str, str]:
        """C types by name, in order."""
        found = {
            name: "void*" if each.written else "const void*" for name, each in self.workload.operands.items()
        }
        found |= dict.fromkeys(self.workload.run_time_extents, "int64_t")
        return found | ({WORKSPACE: "void*", "stream": "void*"} if self.on_gpu else {})

    @property
    def signature(self) -> str:
        return f"int {self.symbol}({', '.join(f'{kind} {name}' for name, kind in self.parameters.items())})"

    @property
    def alignments(self) -> dict[str, int]:
        """In bytes, for each pointer that is used."""
        sizes = {name: operand.dtype.size for name, operand in self.workload.operands.items()}
        sizes |= {WORKSPACE: 1} if self.artifact.workspace_bytes else {}
        return dict.fromkeys(sizes, GPU_ALIGNMENT) if self.on_gpu else sizes

    @property
    def source_file(self) -> str:
        return f"{self.symbol}.{'cu' if self.on_gpu else 'll'}"

    def describe(self) -> dict[str, Any]:
        operands = {
            name: {"dtype": each.dtype.name, "shape": each.shape, "strides": each.steps}
            | ({"format": each.packed.format.name, "packing_version": PACKING_VERSION} if each.packed else {})
            for name, each in self.workload.operands.items()
        }
        parameters = [
            {"name": name, "type": kind, **operands.get(name, {})}
            | ({"alignment": self.alignments[name]} if name in self.alignments else {})
            for name, kind in self.parameters.items()
        ]
        stored = self.record.to_json()
        return {
            "symbol": self.symbol,
            "parameters": parameters,
            "workspace_bytes": self.artifact.workspace_bytes,
            "source": f"source/{self.source_file}",
        } | {name: stored[name] for name in ("workload", "seconds", "baseline", "space", "decisions")}
