"""The versions of this package and of the tools that shape a kernel."""

import functools

from metasched.errors import TuningError

VERSION = "0.2.0"
SUPPORTED_TVM_FFI = "0.1.14"


@functools.cache
def tool_versions() -> dict[str, str]:
    """Read from package metadata, so that nothing heavy is imported."""
    from importlib import metadata

    versions = {"metasched": VERSION}
    for package in ("apache-tvm", "apache-tvm-ffi", "numpy", "nvidia-cuda-nvrtc", "nvidia-cublas"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def check_tvm() -> None:
    found = tool_versions().get("apache-tvm-ffi", SUPPORTED_TVM_FFI)
    if not found.startswith(SUPPORTED_TVM_FFI):
        raise TuningError(
            f"TVM crashes with apache-tvm-ffi {found}; pip install 'apache-tvm-ffi==0.1.14.post1'"
        )
