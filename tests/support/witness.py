"""Notes when and where a cluster builds and measures. As a script, it is a second driver."""

import json
import os
import signal
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

from processes import wait_for

from metasched import Matmul, tune

WORKLOAD = Matmul(12, 10, 14)


@contextmanager
def noted(folder, activity, driver):
    """Nodes share this machine's clock."""
    start = time.monotonic()
    yield
    note = {"activity": activity, "driver": driver, "start": start, "end": time.monotonic()}
    with open(Path(folder, "notes"), "a") as file:
        file.write(json.dumps(note | {"node": int(os.environ["TEST_NODE"])}) + "\n")


def read_notes(folder):
    return [json.loads(line) for line in Path(folder, "notes").read_text().splitlines()]


def kill_once(folder, name, pid):
    with suppress(FileExistsError):
        Path(folder, name).touch(exist_ok=False)
        os.kill(pid, signal.SIGKILL)
        time.sleep(60)


def _noted_task(folder, driver, task, runner):
    with noted(folder, "measure", driver):
        time.sleep(0.05)  # long enough for an overlap to show
        return task(runner)


@contextmanager
def watching_devices(folder, driver, alter=lambda device, task: task):
    from metasched.cluster.device import RayDevice

    run = RayDevice.run

    def watched(device, task):
        return run(device, partial(_noted_task, str(folder), driver, alter(device, task)))

    with mock.patch.object(RayDevice, "run", watched):
        yield


def watched_space(folder, driver, copies, faults=("none",), fatal=None):
    """Building copy `fatal` kills its Ray worker, once."""
    from planted import Copies

    class Watched(Copies):
        def lower(self, workload, target, decisions, name):
            if decisions["copy"] == fatal:
                kill_once(folder, "killed a build", os.getppid())
            with noted(folder, "build", driver):
                time.sleep(0.05)
                return super().lower(workload, target, decisions, name)

    return Watched(copies, faults)


def tune_beside_another(address, folder, driver, *_):
    """The drivers meet at the start and half way. Their batches differ, so they fall out of step."""

    def meet(progress):
        if progress.phase == "sampling":
            place = "half way" if progress.trials >= 6 else "the start"
            Path(folder, f"{driver} at {place}").touch()
            wait_for(lambda: len(list(Path(folder).glob(f"* at {place}"))) == 2, 300)

    options = {
        "trials": 12,
        "trials_per_iter": 3 if driver == "first" else 4,
        "spaces": [watched_space(folder, driver, 12)],
    }
    with watching_devices(folder, driver):
        return tune(WORKLOAD, "2 threads", db=":memory:", ray=address, progress=meet, **options)


if __name__ == "__main__":
    sys.modules["torch"] = None
    import witness  # so that what is pickled has a module that nodes can import

    print(witness.tune_beside_another(*sys.argv[1:]).trials)
