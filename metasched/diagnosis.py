"""Tries each thing that tuning relies on, in workers, so that a broken install cannot crash this."""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from metasched.baselines import library_version
from metasched.compiler.nvrtc import check_architecture, install_remedy, nvrtc_version, pytorch_conflict
from metasched.database.locations import database_url, sqlite_file
from metasched.database.store import Database, Location
from metasched.errors import MetaschedError, summary
from metasched.hardware import host_cpu, local_gpu
from metasched.measure.preflight import check_cuda_compiler
from metasched.measure.runner_client import RunnerClient
from metasched.paths import cache_folder, default_database, is_server
from metasched.remote.connection import Connection
from metasched.runtime.artifact import Artifact
from metasched.target import Target, generic_gpu
from metasched.version import check_tvm, tool_versions
from metasched.workers.worker import Worker
from metasched.workload import Matmul

_PROBE = Matmul(64, 64, 64, dtype="float16")
_PROBE_SECONDS, _SERVER_SECONDS = 120, 10


@dataclass(frozen=True)
class Finding:
    check: str
    state: Literal["ok", "missing", "failed"]  # what is `missing` is optional
    detail: str


class Prober:
    """Lives in a worker."""

    def build(self, target: Target) -> Artifact:
        from metasched.compiler.builder import Builder
        from metasched.tuning.sampling import sample

        (candidate,) = sample(_PROBE, target, 1)
        return Builder().build(_PROBE, target, candidate.space, candidate.decisions)


def diagnose(db: Location = None) -> list[Finding]:
    prober = Worker("metasched.diagnosis:Prober")

    def build(target: Target) -> Artifact:
        artifact: Artifact = prober.call("build", target, timeout=_PROBE_SECONDS)
        return artifact

    def run_kernel(target: Target) -> str:
        if target.kind == "cuda":
            check_architecture(target.arch)
        with closing(RunnerClient(target)) as runner:
            if error := runner.screen(_PROBE, build(target)).error:
                raise MetaschedError(f"a test kernel failed on {target}: {error}")
        return f"{target}: a test kernel builds and is right"

    def compile_cuda() -> str:
        check_cuda_compiler()
        build(generic_gpu("sm_90a"))
        return f"NVRTC {nvrtc_version()} compiles a test kernel"

    try:
        return [
            _attempt("TVM", _tvm, required=True),
            _attempt("CPU", lambda: run_kernel(host_cpu()), required=True),
            _attempt("database", lambda: _database(db), required=True),
            _attempt("kernel cache", lambda: _writable(cache_folder(), "METASCHED_CACHE")),
            _attempt("linker", _linker),
            _attempt("NumPy's BLAS", _blas),
            _attempt("CUDA compiler", compile_cuda),
            _attempt("GPU", lambda: run_kernel(local_gpu(0))),
            _attempt("cuBLAS", _cublas),
            _attempt("PyTorch", _pytorch),
            _attempt("XGBoost", _xgboost),
            _attempt("Ray", lambda: _extra("ray", "tune on a cluster")),
        ]
    finally:
        prober.stop()


def _attempt(check: str, probe: Callable[[], str], required: bool = False) -> Finding:
    try:
        return Finding(check, "ok", probe())
    except Exception as error:
        return Finding(check, "failed" if required else "missing", summary(error))


def _tvm() -> str:
    check_tvm()
    return (
        ", ".join(f"{name} {version}" for name, version in tool_versions().items() if "tvm" in name)
        or "found"
    )


def _database(db: Location) -> str:
    if is_server(location := db or default_database()):
        server = Connection(str(location), seconds=_SERVER_SECONDS)
        return f"{server.url}: a server with {len(list(server.pages('/v1/devices', {})))} devices"
    if Database.exists(db):
        with Database(db) as database:
            return f"{database.name}: {sum(each.trials for each in database.stats())} trials"
    file = sqlite_file(database_url(db or default_database())) or Path()
    _writable(file.parent, "METASCHED_DB")
    return f"{file} will be created"


def _writable(folder: Path, variable: str) -> str:
    try:
        tempfile.TemporaryFile(dir=next(each for each in (folder, *folder.parents) if each.exists())).close()
    except OSError as error:
        raise MetaschedError(f"cannot write to {folder} ({error.strerror}); set {variable}") from error
    return str(folder)


def _linker() -> str:
    if linker := shutil.which("cc"):
        return linker
    raise MetaschedError("CPU kernels work without one, but load more slowly; install gcc")


def _blas() -> str:
    if pinned := [name for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE") if name in os.environ]:
        raise MetaschedError(
            f"{' and '.join(pinned)} may slow NumPy and flatter our kernels; unset to compare"
        )
    return str(library_version(host_cpu()))


def _cublas() -> str:
    try:
        if version := library_version(generic_gpu("sm_90a")):
            return version
    except ImportError:
        pass
    raise MetaschedError(f"GPU results will have no baseline; {install_remedy()}")


def _pytorch() -> str:
    if conflict := pytorch_conflict():
        raise MetaschedError(conflict)
    return _extra("torch", "pass tensors to kernels")


def _xgboost() -> str:
    """Its two distributions install the same files, and pip does not notice."""
    versions = {}
    for name in ("xgboost", "xgboost-cpu"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    if not versions:
        raise MetaschedError("the evolutionary search needs it: pip install xgboost-cpu")
    if len(versions) > 1:
        raise MetaschedError(
            f"xgboost-cpu shares files with your xgboost {versions['xgboost']}. Either serves metasched; "
            "to keep yours: pip uninstall -y xgboost-cpu && "
            f"pip install --force-reinstall --no-deps xgboost=={versions['xgboost']}"
        )
    return " ".join(versions.popitem())


def _extra(name: str, use: str) -> str:
    try:
        return f"{metadata.version(name)}, to {use}"
    except metadata.PackageNotFoundError:
        raise MetaschedError(f"only needed to {use}: pip install '.[{name}]'") from None
