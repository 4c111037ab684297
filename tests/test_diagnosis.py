"""What metasched says beside the packages and devices that users already have."""

from dataclasses import replace

import pytest
from made_up import H100

from metasched import diagnosis
from metasched.compiler import nvrtc
from metasched.errors import MetaschedError, ToolchainError
from metasched.measure import preflight


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution's metadata ahead of the real ones."""

    def add(name, version, *lines):
        (folder := tmp_path / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text("\n".join([f"Name: {name}", f"Version: {version}", *lines]))
        monkeypatch.syspath_prepend(tmp_path)

    return add


def test_two_xgboosts(install):
    install("xgboost-cpu", "3.2.0")
    install("xgboost", "3.0.1")
    with pytest.raises(MetaschedError, match=r"uninstall -y xgboost-cpu .* xgboost==3\.0\.1"):
        diagnosis._xgboost()


@pytest.mark.parametrize(
    ("version", "requires", "conflict"),
    [
        ("2.11.0+cu128", "sympy", True),
        ("2.9.1", "nvidia-nccl-cu12", True),
        ("2.11.0", "nvidia-nccl-cu13", False),
    ],
)
def test_a_pytorch_for_cuda_12(install, monkeypatch, version, requires, conflict):
    install("torch", version, f"Requires-Dist: {requires}")
    finding = diagnosis._attempt("PyTorch", diagnosis._pytorch)
    assert (finding.state, "CUDA 12" in finding.detail) == ("missing" if conflict else "ok", conflict)
    monkeypatch.setattr(preflight, "include_folders", list)
    with pytest.raises(
        ToolchainError, match="CUDA 13 build of PyTorch" if conflict else "; install the cuda extra"
    ):
        preflight.check_cuda_compiler()


def test_an_architecture_that_nvrtc_does_not_know(monkeypatch):
    future = replace(H100, arch="sm_990")
    monkeypatch.setattr(preflight, "local_gpu", lambda _: future)
    for attempt in (lambda: preflight.check_toolchain(future), lambda: nvrtc.compile_cubin("", future.arch)):
        with pytest.raises(ToolchainError, match=r"does not know sm_990, and compiles for sm_75, .*sm_90"):
            attempt()
    assert nvrtc.compile_cubin("__global__ void nothing() {}", "sm_90a")[0]
