"""Kernels that no search of ours proposes: traces from elsewhere."""

import importlib
import json
import zlib
from typing import Any

from tvm import s_tir

from metasched.errors import BuildError, summary
from metasched.kinds.function.spaces.space import FunctionSpace
from metasched.kinds.function.wrapping import function_module
from metasched.records import Decisions
from metasched.target import Target
from metasched.workload import Function

# Six bytes are exact in any reader of JSON.
_WORD_BYTES = 6
_LONGEST_TRACE = 1 << 24
# Such an annotation holds source code, or names a file of it, which would be linked into the kernel.
_CODE_IMPORT = "pragma_import_"


def apply_trace(module: Any, trace_json: str) -> Any:
    """The schedule after a stored trace. Raises `BuildError` if that does not fit the module."""
    sch = s_tir.Schedule(module, seed=1, error_render_level="fast")
    try:
        steps, decisions = trace = json.loads(trace_json)
        # TVM takes a decision's position on trust.
        if not all(type(position) is int and 0 <= position < len(steps) for position, _ in decisions):
            raise ValueError("a decision belongs to no instruction")
        if _CODE_IMPORT in json.dumps(steps):
            raise ValueError("it imports foreign code")
        if any(kind == "Tensorize" for kind, *_ in steps):
            importlib.import_module("tvm.s_tir.tensor_intrin")
        s_tir.Trace.apply_json_to_schedule(trace, sch)
    except Exception as error:  # TVM raises many types for a trace that is not its own
        raise BuildError(f"the trace cannot be replayed: {summary(error, 200)}") from error
    return sch


class Recorded(FunctionSpace):
    """A record must build from its decisions alone, so here they are the trace itself, compressed."""

    name = "recorded"

    @staticmethod
    def decisions(trace_json: str) -> Decisions:
        packed = zlib.compress(trace_json.encode(), 9)
        words = (packed[at : at + _WORD_BYTES] for at in range(0, len(packed), _WORD_BYTES))
        return {f"w{number}": int.from_bytes(word, "little") for number, word in enumerate(words)}

    def replay(self, workload: Function, target: Target, decisions: Decisions) -> Any:
        try:
            count = sum(name.startswith("w") for name in decisions)
            words = (decisions[f"w{number}"].to_bytes(_WORD_BYTES, "little") for number in range(count))
            trace_json = zlib.decompressobj().decompress(b"".join(words), _LONGEST_TRACE).decode()
        except (KeyError, OverflowError, ValueError, zlib.error) as error:
            raise BuildError("these decisions hold no trace; the record is damaged") from error
        return apply_trace(function_module(workload), trace_json)
