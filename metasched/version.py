"""The versions of this package and of the tools that shape a kernel."""

import functools

VERSION = "0.1.0"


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
