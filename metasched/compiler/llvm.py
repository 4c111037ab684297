"""Compiles a program for this machine's CPU."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import tvm
from tvm import tirx

from metasched.codegen.fast_math import expand_for_cpu
from metasched.errors import ToolchainError
from metasched.runtime.artifact import Artifact
from metasched.spaces.base import Program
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
        arguments = ["-shared", "-Wl,-Bsymbolic", "kernel.o", "host.o", "-lm", "-pthread"]
        return Artifact(name, "so", source, _output_of(linker, arguments, Path(folder, "kernel.so")))


@functools.cache
def _host_object(compiler: str) -> bytes:
    """The threads and the Python entry point, which every kernel carries."""
    with tempfile.TemporaryDirectory(prefix="metasched-") as folder:
        return _output_of(compiler, ["-O2", "-fPIC", "-c", str(_HOST_SOURCE)], Path(folder, "host.o"))


def _output_of(compiler: str, arguments: list[str], output: Path) -> bytes:
    """A shared library may leave symbols undefined, so no kernel can make this fail."""
    command = [compiler, "-o", output.name, *arguments]
    try:
        done = subprocess.run(command, cwd=output.parent, capture_output=True, text=True, errors="replace")
    except OSError as error:
        cause = str(error)
    else:
        if done.returncode:
            cause = done.stderr.strip()[-600:] or f"exit code {done.returncode}"
        elif output.exists() and (binary := output.read_bytes()).startswith(b"\x7fELF"):
            return binary
        else:
            cause = "it wrote no machine code"
    raise ToolchainError(f"linking failed: {cause}; mend {compiler}, then run the same command again")
