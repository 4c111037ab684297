"""An exported kernel: its name, its C signature, and what the manifest says of it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from metasched.records import Record
from metasched.runtime.artifact import GPU_ALIGNMENT, ROWS, WORKSPACE, Artifact
from metasched.workload import Matmul


@dataclass(frozen=True)
class Entry:
    symbol: str
    workload: Matmul
    record: Record
    artifact: Artifact

    @property
    def on_gpu(self) -> bool:
        return self.record.target.kind == "cuda"

    @property
    def parameters(self) -> dict[str, str]:
        """C types by name, in order."""
        found = {name: "void*" if name == "c" else "const void*" for name in self.workload.operands}
        found |= {ROWS: "int64_t"} if self.workload.min_m else {}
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
            name: {"dtype": each.dtype.name, "shape": each.shape, "strides": each.strides[3 - each.rank :]}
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


def symbols(workloads: Iterable[Matmul]) -> list[str]:
    """The workload's name, which outlasts tuning it again. Strides and constants are not in it, so count."""
    seen: Counter[str] = Counter()
    found = []
    for workload in workloads:
        seen[workload.name] += 1
        found.append(workload.name + (f"_v{seen[workload.name]}" if seen[workload.name] > 1 else ""))
    return found
