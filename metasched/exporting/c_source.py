"""The C header of an exported library, and the functions that call its kernels."""

from collections.abc import Iterable, Iterator

from metasched.exporting.entries import Entry
from metasched.runtime.artifact import ROWS, WORKSPACE, TensorMap
from metasched.workload.formats import PACKING_VERSION

_PREAMBLE = """\
// Kernels for {target}. Each returns 0, or -1 for a null or unaligned pointer or an M outside its range.
// {failures}
#pragma once
#include <stdint.h>
#ifdef __cplusplus
extern "C" {{
#endif
"""
_FAILURES = {
    False: "-2 means that memory ran out.",
    True: "Anything else is a CUresult. A CUDA context must be current, and `stream` is a CUstream of it.",
}


def header(entries: list[Entry]) -> str:
    lines = [_PREAMBLE.format(target=entries[0].record.target.arch, failures=_FAILURES[entries[0].on_gpu])]
    for entry in entries:
        lines.append(f"// {entry.workload}")
        for name, operand in entry.workload.operands.items():
            lines.append(
                f"//   {name}: {operand.dtype.name}{list(operand.shape)}, strides {list(operand.steps)}"
                + f"; {operand.packed} in packing version {PACKING_VERSION}" * bool(operand.packed)
            )
        if entry.on_gpu:
            lines.append(f"//   workspace: {entry.artifact.workspace_bytes} bytes of device memory")
        lines.append(f"{entry.signature};\n")
    return "\n".join([*lines, "#ifdef __cplusplus", "}", "#endif", ""])


def callers(entries: list[Entry], header_name: str) -> str:
    lines = [f'#include "../{header_name}"', '#include "support.h"']
    for entry in entries:
        declaration, body = (_gpu_data(entry), _gpu_call(entry)) if entry.on_gpu else _cpu_call(entry)
        lines += [
            "",
            declaration,
            f"{entry.signature} {{",
            *(f"  {line}" for line in (*_checks(entry), *body)),
            "}",
        ]
    return "\n".join([*lines, ""])


def _checks(entry: Entry) -> Iterator[str]:
    for name, alignment in entry.alignments.items():
        yield f"if (!{name} || (uintptr_t){name} % {alignment}) return -1;"
    for name, allowed in entry.workload.run_time_extents.items():
        yield f"if ({name} < {allowed[0]} || {name} > {allowed[-1]}) return -1;"


def _listed(values: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def _cpu_call(entry: Entry) -> tuple[str, list[str]]:
    values = [f"POINTER({name})" for name in entry.workload.operands]
    values += [f"INTEGER({name})" for name in entry.workload.run_time_extents]
    return f"Packed __tvm_ffi_{entry.symbol};", [
        f"Value arguments[] = {_listed(values)}, result = {{0}};",
        f"return __tvm_ffi_{entry.symbol}(0, arguments, {len(values)}, &result) ? -2 : 0;",
    ]


def _gpu_data(entry: Entry) -> str:
    return f'EMBED({entry.symbol}_cubin, "{entry.symbol}.cubin");'


def _gpu_call(entry: Entry) -> list[str]:
    artifact = entry.artifact
    lines = [f"static Cubin cubin = {{{entry.symbol}_cubin}};"]
    lines += [f"void* {name} = (char*){WORKSPACE} + {at};" for name, at in artifact.temporaries.items()]
    for name, tensor_map in artifact.tensor_maps.items():
        lines += [f"CUtensorMap {name};", f"TRY(encode(&{name}, {_map_arguments(tensor_map)}));"]
    for launch in artifact.launches:
        sizes = _listed(launch.grid), _listed(launch.block), launch.cluster, launch.shared_bytes
        plan = _listed((f'"{launch.kernel}"', *sizes, int(launch.dependent)))
        pointers = _listed(f"&{name}" for name in launch.arguments)
        lines.append(f"TRY(launch(&cubin, (Launch){plan}, (void*[]){pointers}, stream));")
    return [*lines, "return 0;"]


def _map_arguments(found: TensorMap) -> str:
    extents = [found.extents[0], ROWS if found.run_time_rows else found.extents[1], found.extents[2]]
    return ", ".join(
        [
            f"CU_TENSOR_MAP_DATA_TYPE_{found.element_type}",
            f"(char*){found.buffer} + {found.offset}",
            f"(cuuint64_t[]){_listed(extents)}",
            f"(cuuint64_t[]){_listed(found.strides)}",
            f"(cuuint32_t[]){_listed(found.box)}",
            found.swizzle_name,
            found.promotion_name,
        ]
    )
