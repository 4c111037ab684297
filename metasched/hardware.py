"""Finds the devices of this machine, and turns a target's name into one of them."""

import logging
import math
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

from metasched.errors import TargetError
from metasched.target import Target, generic_gpu

MAX_THREADS = 256  # that an option may ask for
# The widest that the CPU has wins: its flag in /proc/cpuinfo, our name, vector bytes, vector registers.
_INSTRUCTION_SETS = (
    ("avx512f", "avx512", 64, 32),
    ("avx2", "avx2", 32, 16),
    ("avx", "avx", 32, 16),
    ("asimd", "neon", 16, 32),
)


def resolve_target(target: str | Target, allow_absent: bool = False) -> Target:
    """`auto`, `cpu`, `cuda` or `cuda:1`; with `allow_absent` also an architecture, as `cuda:sm_90a`."""
    if isinstance(target, Target):
        return target
    name = str(target).strip().lower()
    if name == "cpu":
        return host_cpu()
    if name == "auto":
        try:
            return local_gpu(0)
        except TargetError as error:
            if os.path.exists("/dev/nvidiactl") and os.environ.get("CUDA_VISIBLE_DEVICES") is None:
                logging.getLogger("metasched").warning("using the CPU, because %s", error)
            return host_cpu()
    if match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name):
        return local_gpu(int(match[1] or 0))
    if name.startswith("cuda:sm_"):
        if allow_absent:
            return generic_gpu(name.removeprefix("cuda:"))
        raise TargetError(f"{name} names an architecture, and this needs a device; use cuda or cuda:N")
    raise TargetError(f"unknown target {target!r}; use auto, cpu, cuda or cuda:N")


def local_gpu(index: int) -> Target:
    try:
        from metasched.runtime.cuda_driver import describe_gpu
    except ImportError as error:
        raise TargetError(
            "no GPU can be used without the CUDA packages; "
            "install the cuda extra (pip install '.[cuda]'), or use --target cpu"
        ) from error
    return describe_gpu(index)


def local_gpus() -> list[Target]:
    """All that can be used, which may be none."""
    try:
        from metasched.runtime.cuda_driver import gpu_count

        count = gpu_count()
    except (ImportError, TargetError):
        return []
    gpus = []
    for index in range(count):
        with suppress(TargetError):
            gpus.append(local_gpu(index))
    return gpus


def host_cpu() -> Target:
    first_processor = _read("/proc/cpuinfo").split("\n\n")[0]
    facts = dict(re.findall(r"^(.+?)\s*:\s*(.*)$", first_processor, re.MULTILINE))
    flags = (facts.get("flags") or facts.get("Features", "")).split()
    arch, vector_bytes, registers = next(
        (row[1:] for row in _INSTRUCTION_SETS if row[0] in flags), (platform.machine(), 16, 16)
    )
    model = " ".join(facts.get("model name", platform.machine()).split())
    # Virtual machines give many generations one name.
    numbers = [facts[key] for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in facts]
    cache = re.fullmatch(r"(\d+)K", _read("/sys/devices/system/cpu/cpu0/cache/index2/size").strip())
    return Target(
        "cpu",
        f"{model} [{'.'.join(numbers)}]" if numbers else model,
        arch,
        _kernel_threads(),
        cache_bytes=int(cache[1] if cache else 512) << 10,
        vector_bytes=vector_bytes,
        vector_registers=registers,
    )


def usable_cpus() -> int:
    """Logical CPUs that this process may keep busy."""
    count = len(os.sched_getaffinity(0))
    if quota := re.fullmatch(r"(\d+) (\d+)", _read("/sys/fs/cgroup/cpu.max").strip()):
        count = min(count, math.ceil(int(quota[1]) / int(quota[2])))
    return count


def device_memory_bytes(target: Target) -> int:
    if target.kind == "cpu":
        return host_memory_bytes()
    from metasched.runtime.cuda_driver import gpu_memory_bytes

    return gpu_memory_bytes(target.index)


def host_memory_bytes() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _read("/sys/fs/cgroup/memory.max").strip()
    return min(total, int(limit)) if limit.isdigit() else total


def _kernel_threads() -> int:
    allowed = os.sched_getaffinity(0)
    if asked := os.environ.get("METASCHED_CPU_THREADS"):
        if not asked.isdecimal() or not 1 <= int(asked) <= len(allowed):
            raise TargetError(f"METASCHED_CPU_THREADS must be from 1 to {len(allowed)}, not {asked!r}")
        return int(asked)
    # Hyper-threads share their core's multipliers, so one thread a core is enough.
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return min(len({_read(topology.format(cpu)) or cpu for cpu in allowed}), usable_cpus())


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
