"""The command line with cheap kernels, for tests that stop it.

`stoppable.py PHASE FOLDER ARGUMENTS...` hangs in that phase once FOLDER holds a file `hang`.
Without arguments, each line of stdin is the arguments of a run in a fork, which saves loading TVM again.
"""

import json
import os
import sys
import time
from pathlib import Path

sys.modules["torch"] = None

from planted import FAULTS, Copies  # noqa: E402

import metasched.cli  # noqa: E402
import metasched.spaces  # noqa: E402
import metasched.tuning.search  # noqa: E402
import metasched.tuning.tuner  # noqa: E402


class Hanging(Copies):
    def __init__(self, phase, folder):
        super().__init__(4000)
        self.phase, self.folder = phase, Path(folder)

    def hangs(self, phase):
        if hanging := phase == self.phase and (self.folder / "hang").exists():
            (self.folder / "hanging").touch()
        return hanging

    def reject(self, workload, target, decisions):
        if self.hangs("sampling"):
            time.sleep(0.005)  # for each of some thousand draws
            return "hanging"
        return None

    def lower(self, workload, target, decisions, name):
        if self.hangs("building"):
            time.sleep(600)
        fault = "endless loop" if self.hangs("measuring") else "none"
        return super().lower(workload, target, {"fault": FAULTS.index(fault)}, name)


def run(phase, folder, *arguments):
    metasched.spaces.select_spaces = metasched.strategies.base.select_spaces = lambda _: [
        Hanging(phase, folder)
    ]
    sys.argv[1:] = [*arguments, "--space", "planted"]
    metasched.cli.main()


def serve_forks():
    """Prints each run's process id, and then its exit code."""
    for line in sys.stdin:
        log, *arguments = json.loads(line)
        if not (child := os.fork()):
            for stream in (1, 2):
                os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
            run("none", ".", *arguments)
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    run(*sys.argv[1:]) if sys.argv[1:] else serve_forks()
