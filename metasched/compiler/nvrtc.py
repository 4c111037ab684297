"""CUDA C to a cubin, with NVRTC."""

import functools
import importlib.util
import os
import shutil
from importlib import metadata
from pathlib import Path
from typing import Any

from metasched.errors import BuildError, ToolchainError

# TVM's preamble includes these from libcu++, which would take longer to parse than a kernel to compile.
_SMALL_HEADERS = {
    "cuda/std/cstdint": """#pragma once
namespace cuda { namespace std {
using int8_t = signed char; using int16_t = short; using int32_t = int; using int64_t = long long;
using uint8_t = unsigned char; using uint16_t = unsigned short; using uint32_t = unsigned;
using uint64_t = unsigned long long;
} }
struct alignas(64) CUtensorMap { unsigned long long opaque[16]; };
""",
    "cuda/std/type_traits": """#pragma once
namespace cuda { namespace std {
template <class, class> constexpr bool is_same_v = false;
template <class T> constexpr bool is_same_v<T, T> = true;
template <class, class> struct is_same; template <class> struct is_integral;
template <class> struct is_signed; template <class> struct is_unsigned;
template <class> struct is_floating_point; template <bool, class> struct enable_if;
template <bool, class, class> struct conditional;
} }
""",
}


def pytorch_conflict() -> str | None:
    """If the installed PyTorch is built for CUDA 12, what that means and what to do."""
    try:
        torch = metadata.distribution("torch")
    except metadata.PackageNotFoundError:
        return None
    if "+cu12" not in torch.version and not any("-cu12" in each for each in torch.requires or ()):
        return None
    return (
        f"PyTorch {torch.version} is built for CUDA 12, and GPU kernels need CUDA 13's packages; install a "
        "CUDA 13 build of PyTorch and then the cuda extra, or tune in an environment without PyTorch"
    )


def install_remedy() -> str:
    return pytorch_conflict() or "install the cuda extra: pip install '.[cuda]'"


def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise ToolchainError(f"NVRTC cannot be loaded; {install_remedy()}") from error
    return nvrtc


@functools.cache
def nvrtc_version() -> str:
    _, major, minor = _bindings().nvrtcVersion()
    return f"{major}.{minor}"


def check_architecture(arch: str) -> None:
    _, known = _bindings().nvrtcGetSupportedArchs()
    if arch.rstrip("af") not in (names := [f"sm_{each}" for each in known]):
        raise ToolchainError(
            f"NVRTC {nvrtc_version()} does not know {arch}, and compiles for {', '.join(names)} only; "
            "use one of those GPUs, or --target cpu"
        )


@functools.cache
def include_folders() -> list[Path]:
    """Where cuda_fp16.h and what it includes are: NVIDIA's wheels first, then a toolkit."""
    wheels = importlib.util.find_spec("nvidia")
    roots = [Path(path, "cu13") for path in (wheels and wheels.submodule_search_locations) or ()]
    roots += [Path(os.environ[name]) for name in ("CUDA_PATH", "CUDA_HOME") if os.environ.get(name)]
    if nvcc := shutil.which("nvcc"):
        roots.append(Path(nvcc).resolve().parent.parent)
    folders = [
        root / part for root in (*roots, Path("/usr/local/cuda")) for part in ("include", "include/cccl")
    ]
    return [folder for folder in folders if folder.is_dir()]


def compile_cubin(source: str, arch: str) -> tuple[bytes, str]:
    """The cubin and the compiler's log. Fast math stays off: it flushes denormals and loosens division."""
    check_architecture(arch)
    nvrtc = _bindings()
    names = [name.encode() for name in _SMALL_HEADERS]
    texts = [text.encode() for text in _SMALL_HEADERS.values()]
    status, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names)
    if status:
        raise ToolchainError(f"NVRTC could not start: {status.name}")
    try:
        options = [f"--gpu-architecture={arch}", "--std=c++17", "-default-device", "--disable-warnings"]
        options += ["--ptxas-options=-v", *(f"-I{folder}" for folder in include_folders())]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        raw_log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, raw_log)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status:
            errors = [line for line in log.splitlines() if "error" in line or "fatal" in line]
            message = f"NVRTC: {' | '.join(errors[:3]) or status.name}"
            if "open source file" in log:
                raise ToolchainError(f"{message}; {install_remedy()}")
            if status != nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION:
                raise ToolchainError(message)
            raise BuildError(message)
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
