"""A runner that a module's tests share, on each device."""

from contextlib import closing

import pytest

from metasched.measure.runner_client import RunnerClient


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def runner(device):
    with closing(RunnerClient(device)) as runner:
        yield runner
