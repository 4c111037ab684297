"""Compiles a program for a GPU, which need not be present: TVM writes CUDA C, and NVRTC assembles it."""

import os
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from metasched.compiler.nvrtc import compile_cubin
from metasched.runtime.artifact import Artifact, Launch
from metasched.spaces.base import Program
from metasched.target import Target

_DEPENDENT = "tirx.use_programtic_dependent_launch"  # as TVM spells it
_SHARED = "tirx.use_dyn_shared_memory"


def compile_for_gpu(program: Program, target: Target) -> Artifact:
    gpu = tvm.target.Target({"kind": "cuda", "arch": target.arch}, host="llvm")
    lower, _, finalise = tirx.get_tir_pipeline(program.pipeline)
    kernels, launches = {}, []
    with gpu:
        for name, function in program.functions.items():
            module = tvm.IRModule({name: function.with_attr("global_symbol", name)})
            module = lower(tirx.transform.BindTarget(gpu)(module))
            kernel = kernels[f"{name}_kernel"] = module[f"{name}_kernel"]
            launches.append(_launch(module[name], kernel))
        source = _cuda_source(finalise()(tvm.IRModule(kernels)), gpu)
    cubin, _ = compile_cubin(source, target.arch)
    name = list(program.functions)[-1]
    maps = dict(program.tensor_maps)
    return Artifact(name, "cubin", source, cubin, tuple(launches), maps, program.workspace_bytes)


def _cuda_source(kernels: Any, gpu: Any) -> str:
    # Where a driver is present TVM would also compile, slowly and with fast math. Only builders get here.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    return str(tvm.get_global_func("target.build.cuda")(kernels, gpu).inspect_source())


def _launch(host: Any, kernel: Any) -> Launch:
    """Reads the launch's sizes off the host's call, where they follow the kernel's own arguments."""
    calls: list[Any] = []

    def note(call: Any) -> None:
        if getattr(call.op, "name", "").endswith("call_ffi_kernel"):
            calls.append(call)

    tvm_ffi.structural_walk(host.body, (tvm.ir.Call, note))
    (call,) = calls
    tags = [str(tag) for tag in kernel.attrs["tirx.kernel_launch_params"]]
    values = list(call.args)[1 + len(kernel.params) :]
    sizes = {tag: int(value) for tag, value in zip((t for t in tags if t != _DEPENDENT), values, strict=True)}
    return Launch(
        kernel=str(kernel.attrs["global_symbol"]),
        arguments=tuple(
            parameter.name.removesuffix("_ptr").removesuffix("_old") for parameter in kernel.params
        ),
        grid=tuple(sizes.get(f"blockIdx.{axis}", 1) for axis in "xyz"),
        block=tuple(sizes.get(f"threadIdx.{axis}", 1) for axis in "xyz"),
        cluster=sizes.get("clusterCtaIdx.x", 1),
        shared_bytes=sizes.get(_SHARED, 0),
        dependent=_DEPENDENT in tags,
    )
