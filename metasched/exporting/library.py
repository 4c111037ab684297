"""Writes the sources of an exported library, and compiles them."""

import shutil
import subprocess
from importlib import resources
from pathlib import Path

from metasched.compiler.nvrtc import include_folders
from metasched.errors import BuildError
from metasched.exporting.c_source import callers, header
from metasched.exporting.entries import Entry

HEADER, LIBRARY = "kernels.h", "libkernels.so"


def c_compiler() -> str:
    if (compiler := shutil.which("cc")) is None:
        raise BuildError("exporting needs a C compiler named cc; install gcc")
    return compiler


def write_library(entries: list[Entry], folder: Path) -> None:
    source, on_gpu = folder / "source", entries[0].on_gpu
    source.mkdir()
    support = resources.files(__package__).joinpath(f"{'cuda' if on_gpu else 'cpu'}_support.h")
    (folder / HEADER).write_text(header(entries))
    abi = "" if on_gpu else resources.files("metasched.runtime").joinpath("cpu_abi.h").read_text()
    (source / "support.h").write_text(abi + support.read_text())
    (source / "callers.c").write_text(callers(entries, HEADER))
    # TVM's symbols stay inside, where they cannot clash with a TVM in the same process.
    public = "".join(f"{entry.symbol}; " for entry in entries)
    (source / "exports.map").write_text(f"{{ global: {public}local: *; }};\n")
    for entry in entries:
        (_write_cubin if on_gpu else _write_object)(entry, source)

    command = [c_compiler(), "-O2", "-fPIC", "-shared", "-o", f"../{LIBRARY}", "callers.c"]
    command += ["-Wl,--version-script=exports.map", "-Wl,--no-undefined"]
    if on_gpu:
        command += [*(f"-I{each}" for each in include_folders()), "-ldl", "-pthread"]
    else:
        command += [*(f"{entry.symbol}.o" for entry in entries), "-fopenmp", "-lm"]
    if (done := subprocess.run(command, cwd=source, capture_output=True, text=True)).returncode:
        raise BuildError(f"compiling the library failed: {done.stderr.strip()[-600:]}")


def _write_cubin(entry: Entry, source: Path) -> None:
    (source / entry.source_file).write_text(entry.artifact.source)
    (source / f"{entry.symbol}.cubin").write_bytes(entry.artifact.binary)


def _write_object(entry: Entry, source: Path) -> None:
    import tvm_ffi

    from metasched.spaces import SPACES

    record, path = entry.record, source / entry.source_file
    # Two workloads that differ in strides alone can have kernels of one name.
    path.write_text(
        entry.artifact.source.replace(f"__tvm_ffi_{entry.artifact.name}", f"__tvm_ffi_{entry.symbol}")
    )
    tvm_ffi.load_module(str(path), keep_module_alive=False).write_to_file(str(path.with_suffix(".o")))
    if record.space in SPACES:
        (function,) = (
            SPACES[record.space].program(entry.workload, record.target, record.decisions).functions.values()
        )
        path.with_suffix(".tir").write_text(function.script())
