import os
import sys

import pytest

from metasched.errors import TargetError
from metasched.hardware import host_cpu, local_gpu


def find_gpu():
    try:
        return local_gpu(0)
    except TargetError:
        return None


def pytest_collection_modifyitems(items):
    # These mostly wait for leases, and would leave the cores idle if they came last.
    items.sort(key=lambda item: item.path.name != "test_service_jobs.py")
    if find_gpu() is None:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no CUDA GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """No test touches the user's database or cache."""
    folder = tmp_path_factory.mktemp("home")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of processes compiles the package
    os.environ["METASCHED_CACHE"] = str(folder / "cache")
    os.environ["METASCHED_RACE_TIME"] = "1ms"  # the fewest rounds; no test depends on who wins
    os.environ["METASCHED_BUILDERS"] = "1"  # each takes longer to start than a test's kernels to build
    os.environ["METASCHED_DB"] = str(folder / "default.db")


@pytest.fixture(scope="session")
def cpu():
    return host_cpu()


@pytest.fixture(scope="session")
def gpu():
    return find_gpu()


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def target(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def db(tmp_path):
    return str(tmp_path / "tuning.db")


@pytest.fixture(autouse=True)
def no_earlier_warnings():
    """A miss is warned of once in a process, so a test would depend on those that ran before it."""
    if selection := sys.modules.get("metasched.dispatch.selection"):
        selection._warned.clear()
