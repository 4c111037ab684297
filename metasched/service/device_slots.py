"""The devices of this server, and the jobs that each of them can take."""

import re
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from metasched.database.job_records import Device, DeviceStatus, JobRecord
from metasched.errors import InputError, TargetError
from metasched.hardware import host_cpu, local_gpus, resolve_target
from metasched.target import Target


@dataclass(frozen=True)
class DeviceSlot:
    """Where a job can run."""

    device: Device
    helpers: tuple[Device, ...] = ()  # further devices that its jobs time kernels on
    tuner_options: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)  # of a job's process

    def suits(self, job: JobRecord) -> bool:
        return answers_to(self.device, job.target) and job.device in (None, self.device.target)

    def needs(self, known: Sequence[DeviceStatus]) -> set[str]:
        """The keys of the devices that a job holds here.

        On a CPU that is the whole machine, because a GPU's job keeps every core busy compiling.
        """
        keys = {device.key for device in (self.device, *self.helpers)}
        if self.device.target.kind == "cpu":
            keys |= {other.key for other in known if other.machine == self.device.machine}
        return keys


DeviceSlots = Callable[[], Sequence[DeviceSlot]]  # those of the moment


def answers_to(device: Device | DeviceStatus, target: str) -> bool:
    """`target` is a kind, a GPU's number as `cuda:1`, an architecture, or words of a model's name."""
    if target in ("cpu", "cuda"):
        return device.target.kind == target
    if re.fullmatch(r"cuda:[0-9]+", target):
        return device.name == target
    if re.fullmatch(r"(cuda:)?sm_\w+", target):
        return target.removeprefix("cuda:") in (device.target.arch, device.target.arch.removesuffix("a"))
    # Whole words, because `a10` is also part of `a100`.
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(target)}(?![a-z0-9])", str(device.target).lower()))


def known_target(target: str, known: Sequence[DeviceStatus]) -> str:
    """The name under which a job waits. One that no server could ever take is refused."""
    name = target.strip().lower()
    if name == "auto":
        name = "cuda" if any(device.target.kind == "cuda" for device in known) else "cpu"
    if not (name and any(answers_to(device, name) for device in known)):
        offered = "; ".join(dict.fromkeys(str(device.target) for device in known))
        remedy = f"they have {offered}" if offered else "start one with a device"
        raise TargetError(f"no server of this database has the target {target!r}; {remedy}")
    return name


def this_machine() -> str:
    """The same for containers that share a kernel, and so its hardware."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def local_slots(targets: Sequence[str], all_gpus: bool = False) -> list[DeviceSlot]:
    """For the named devices, or for all. `none` makes a server that only answers requests."""
    if "none" in targets:
        if len(targets) > 1:
            raise InputError("--target none cannot be combined with a device")
        return []
    chosen = [resolve_target(name) for name in targets] or [host_cpu(), *local_gpus()]
    devices = {device.key: device for device in map(_local_device, chosen)}
    if not all_gpus:
        return [DeviceSlot(device) for device in devices.values()]
    # A job then measures on every GPU of its model, named or not, and so holds them all.
    gpus = [_local_device(gpu) for gpu in local_gpus()]
    return [
        DeviceSlot(device, tuple(gpu for gpu in gpus if gpu.target == device.target), {"all_gpus": True})
        for device in devices.values()
    ]


def _local_device(target: Target) -> Device:
    name = "cpu" if target.kind == "cpu" else f"cuda:{target.index}"
    slot = name if target.kind == "cpu" else _pci_address(target.index)
    return Device(this_machine(), slot, socket.gethostname(), name, target)


def _pci_address(index: int) -> str:
    """CUDA_VISIBLE_DEVICES renumbers GPUs, so two servers may know one by different numbers."""
    from metasched.runtime.cuda_driver import gpu_attribute

    return ":".join(str(gpu_attribute(index, f"PCI_{part}_ID")) for part in ("DOMAIN", "BUS", "DEVICE"))
