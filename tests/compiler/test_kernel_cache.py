"""Whatever happens to the kernel cache, it gives the right kernel or none."""

import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import cloudpickle
import pytest
import tir_functions

import metasched
from metasched.compiler.cache import DiskCache, generator_fingerprint, generator_sources, kernel_cache_key
from metasched.runtime.artifact import Artifact
from metasched.target import generic_gpu
from metasched.version import tool_versions
from metasched.workload import as_workload

KEY, OTHER_KEY = "a" * 64, "b" * 64
KERNEL, OTHER_KERNEL = (Artifact(name, "so", "source", os.urandom(2000)) for name in ("one", "other"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("METASCHED_CACHE", str(tmp_path / "cache"))
    cache = DiskCache()
    cache.put(KEY, KERNEL)
    cache.put(OTHER_KEY, OTHER_KERNEL)
    return cache


DAMAGE = {
    "empty": lambda data, other: b"",
    "half written": lambda data, other: data[: len(data) // 2],
    "zeroed": lambda data, other: bytes(len(data)),
    "one bit": lambda data, other: data[:900] + bytes([data[900] ^ 1]) + data[901:],
    "edited": lambda data, other: zlib.compress(zlib.decompress(data)[:-1]),
    "another kernel": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_missed_and_then_mended(damage, cache):
    entry = cache.folder / KEY
    entry.write_bytes(DAMAGE[damage](entry.read_bytes(), (cache.folder / OTHER_KEY).read_bytes()))
    assert cache.get(KEY) is None
    cache.put(KEY, KERNEL)
    assert (cache.get(KEY), cache.get(OTHER_KEY)) == (KERNEL, OTHER_KERNEL)


@pytest.mark.parametrize("kind", ["link", "pipe", "folder"])
def test_what_is_no_entry_does_no_harm_and_comes_to_none(kind, cache, tmp_path):
    (precious := tmp_path / "thesis").write_text("mine")
    (notes := cache.folder / "notes.txt").write_text("mine")
    (entry := cache.folder / KEY).unlink()
    {"link": lambda path: path.symlink_to(precious), "pipe": os.mkfifo, "folder": os.mkdir}[kind](entry)
    assert cache.get(KEY) is None
    cache.put(KEY, KERNEL)
    assert cache.get(KEY) == (None if kind == "folder" else KERNEL)
    cache.trim(0)
    assert cache.get(OTHER_KEY) is None
    assert precious.read_text() == notes.read_text() == "mine"


def test_a_file_in_the_place_of_the_folder_is_left_alone(tmp_path, monkeypatch):
    (file := tmp_path / "file").write_text("mine")
    monkeypatch.setenv("METASCHED_CACHE", str(file))
    cache = DiskCache()
    cache.put(KEY, KERNEL)
    cache.trim(0)
    assert (cache.get(KEY), file.read_text()) == (None, "mine")


PACKAGE = Path(metasched.__file__).parent
WHAT_A_BUILDER_IMPORTS = """
import sys
sys.modules["torch"] = None
import cloudpickle
from metasched.compiler.builder import Builder

for order in cloudpickle.load(sys.stdin.buffer):
    Builder().build(*order)
print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("metasched")), sep="\\n")
"""


def test_the_fingerprint_covers_all_that_a_builder_imports(cpu):
    matmul, function = metasched.Matmul(64, 64, 64, dtype="f16"), as_workload(tir_functions.select())
    orders = [
        (workload, target, candidate.space.name, dict(candidate.decisions))
        for workload, target in [(matmul, cpu), (matmul, generic_gpu("sm_90a")), (function, cpu)]
        for candidate in metasched.sample(workload, target, 1)
    ]
    listing = subprocess.check_output(
        [sys.executable, "-c", WHAT_A_BUILDER_IMPORTS], input=cloudpickle.dumps(orders)
    )
    imported = {Path(line).resolve() for line in listing.decode().splitlines()}
    assert len(imported) > 30
    assert imported - {path.resolve() for path in generator_sources(PACKAGE)} == set()


def test_the_fingerprint_follows_new_code_and_ignores_the_command_line(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "package", ignore=shutil.ignore_patterns("__pycache__"))
    fingerprint = generator_fingerprint.__wrapped__
    (package / "cli" / "new.py").write_text("x = 1")
    assert fingerprint(package) == generator_fingerprint()
    (new := package / "new" / "deep" / "module.py").parent.mkdir(parents=True)
    new.write_text("x = 1")
    added = fingerprint(package)
    new.write_text("x = 2")
    assert len({generator_fingerprint(), added, fingerprint(package)}) == 3


@pytest.mark.parametrize(
    ("tool", "changed"),
    [
        ("numpy", set()),
        ("nvidia-cublas", set()),
        ("nvidia-cuda-nvrtc", {"cuda"}),
        ("apache-tvm", {"cpu", "cuda"}),
    ],
)
def test_only_a_targets_compilers_are_in_its_keys(tool, changed, cpu, monkeypatch):
    def keys():
        targets = cpu, generic_gpu("sm_90a")
        return {(each.kind, kernel_cache_key(metasched.Matmul(8, 8, 8), each, "s", {})) for each in targets}

    before = keys()
    monkeypatch.setitem(tool_versions(), tool, "99")
    assert {kind for kind, _ in keys() - before} == changed
