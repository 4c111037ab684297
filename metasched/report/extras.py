"""The parts of a report that the database does not hold: sources, and the peaks of devices."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from metasched.compiler.cache import DiskCache, kernel_cache_key
from metasched.errors import MetaschedError, summary
from metasched.hardware import host_cpu, local_gpus, usable_cpus
from metasched.records import Record
from metasched.runtime.artifact import Artifact
from metasched.target import Target
from metasched.tuning.roofline import Roofline, multiplied_type
from metasched.workers.builder_pool import BuilderPool
from metasched.workload import Workload

Json = dict[str, Any]
_MOST_BUILDERS, _SOURCE_LENGTH = 8, 250_000
log = logging.getLogger("metasched")


def _source(artifact: Artifact) -> Json:
    return {
        "language": "CUDA C++" if artifact.format == "cubin" else "LLVM IR",
        "text": artifact.source[:_SOURCE_LENGTH],
        "cut": len(artifact.source) > _SOURCE_LENGTH,
    }


def cached_source(record: Record) -> Json | None:
    artifact = DiskCache().get(
        kernel_cache_key(record.workload, record.target, record.space, record.decisions)
    )
    return _source(artifact) if artifact else None


def sources_of(records: Sequence[Record]) -> list[Json]:
    """Those that are not in the cache are built. One that cannot be says why."""

    def outcome(build: Future[Artifact]) -> Json:
        try:
            return _source(build.result())
        except MetaschedError as error:
            return {"absent": summary(error, 300)}

    with BuilderPool(min(usable_cpus(), _MOST_BUILDERS)) as builders:
        builds = [builders.submit(each.workload, each.target, each.space, each.decisions) for each in records]
        return [outcome(build) for build in builds]


def local_roofline(target: Target) -> Roofline | None:
    """What is known of the target, or else what it shows, if it is a device of this machine."""
    if known := Roofline.known(target):
        return known
    try:
        here = [each for each in ([host_cpu()] if target.kind == "cpu" else local_gpus()) if each == target]
        return Roofline.of(here[0]) if here else None
    except MetaschedError as error:
        log.warning("the peaks of %s are unknown: %s", target, error)
        return None


def roof_of(workload: Workload, target: Target, roofline: Roofline | None) -> Json:
    if multiplied_type(workload) is None:
        return {"absent": "Peaks depend on the dtype, and are drawn for matmuls only."}
    if roofline is None:
        device = "CPU's peaks are measured on it" if target.kind == "cpu" else "GPU's peaks are not listed"
        return {"absent": f"This {device}, and are unknown on the machine that made this report."}
    return {
        "flops": roofline.peak_flops(workload),
        "bytes": roofline.bytes_per_second,
        "origin": roofline.origin,
    }
