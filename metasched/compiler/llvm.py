"""Compiles a program for this machine's CPU."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import tvm
from tvm import tirx

from metasched.errors import BuildError
from metasched.runtime.artifact import Artifact
from metasched.spaces.base import Program
from metasched.spaces.fast_math import expand_for_cpu
from metasched.target import Target

_HOST_SOURCE = Path(__file__).parent.parent / "runtime/cpu_host.c"


def compile_for_cpu(program: Program, target: Target) -> Artifact:
    ((name, function),) = program.functions.items()
    llvm = tvm.target.Target(
        {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": target.cores}
    )
    lower, finalise, _ = tirx.get_tir_pipeline(program.pipeline)
    module = tvm.IRModule({name: function.with_attr("global_symbol", name)})
    lowered = lower(tirx.transform.BindTarget(llvm.with_host(llvm))(module))[name]
    # A kernel takes addresses, not DLTensors, so nothing else says where its temporaries are allocated.
    lowered = lowered.with_body(tirx.AttrStmt("default", "device_id", 0, expand_for_cpu(lowered.body)))
    library = tvm.get_global_func("target.build.llvm")(finalise()(tvm.IRModule({name: lowered})), llvm)
    source = library.inspect_source("ll")
    linker = shutil.which("cc")
    if linker is None:
        return Artifact(name, "ll", source, source.encode())  # slower to load: LLVM finishes it then
    with tempfile.TemporaryDirectory(prefix="metasched-") as folder:
        library.write_to_file(f"{folder}/kernel.o")
        Path(folder, "host.o").write_bytes(_host_object(linker))
        # Without -Bsymbolic, a TVM in the same process would lend the kernel its own functions.
        _run(
            linker,
            "-shared",
            "-Wl,-Bsymbolic",
            "-o",
            "kernel.so",
            "kernel.o",
            "host.o",
            "-lm",
            "-pthread",
            cwd=folder,
        )
        return Artifact(name, "so", source, Path(folder, "kernel.so").read_bytes())


@functools.cache
def _host_object(compiler: str) -> bytes:
    """The threads and the Python entry point, which every kernel carries."""
    with tempfile.TemporaryDirectory(prefix="metasched-") as folder:
        _run(compiler, "-O2", "-fPIC", "-c", "-o", "host.o", str(_HOST_SOURCE), cwd=folder)
        return Path(folder, "host.o").read_bytes()


def _run(*command: str, cwd: str) -> None:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise BuildError(f"linking failed: {done.stderr.strip()}")
