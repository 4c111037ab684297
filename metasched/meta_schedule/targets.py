"""From a TVM target, which describes code, to one of ours, which names a device."""

import platform
from contextlib import suppress
from dataclasses import replace
from typing import Any

import tvm

from metasched.errors import TargetError
from metasched.hardware import host_cpu, local_gpus
from metasched.target import Target, generic_gpu


def device_of(target: Any, named: Target | None = None) -> Target:
    """`named` if the code is for it; else this machine's device if it is; else a stand-in for one."""
    if target.kind.name == "llvm":
        return named if named and named.kind == "cpu" else _cpu(target.attrs)
    if target.kind.name != "cuda":
        raise TargetError(f"the target is {target.kind.name}, and only llvm and cuda can be stored")
    arch = str(target.attrs.get("arch", "sm_50"))
    unknown = Target("cuda", "generic", arch, 1)
    candidates = [named, *local_gpus()] if named else local_gpus()
    with suppress(TargetError):
        candidates.append(generic_gpu("sm_90a" if unknown.sm == 90 else f"sm_{unknown.sm}"))
    return next((each for each in candidates if each.sm == unknown.sm), unknown)


def _cpu(attributes: Any) -> Target:
    host = host_cpu()
    cores = max(1, int(attributes.get("num-cores", host.cores)))
    machine = str(attributes.get("mtriple", platform.machine())).partition("-")[0]
    model = str(attributes.get("mcpu", "generic"))
    if machine == platform.machine() and model in ("generic", tvm.target.codegen.llvm_get_system_cpu()):
        return replace(host, cores=cores)
    return Target("cpu", model, machine[:32], cores)
