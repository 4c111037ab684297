"""Whatever happens to the kernel cache, it gives the right kernel or none."""

import os
import zlib

import pytest

from metasched.compiler.cache import DiskCache
from metasched.runtime.artifact import Artifact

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
