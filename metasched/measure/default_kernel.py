"""A kernel without a search: the one that the spaces think likeliest, checked as every candidate is.

This runs in a worker, so a kernel that crashes takes no user's program with it.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from metasched.compiler.builder import Builder
from metasched.errors import BuildError
from metasched.measure.harness import open_harness
from metasched.records import Decisions
from metasched.runtime.artifact import Artifact
from metasched.runtime.executable import load_executable
from metasched.spaces import SPACES, Space
from metasched.target import Target
from metasched.workload import Workload

_TRIES = 2  # in each space


def _likeliest(workload: Any, target: Target) -> Iterator[tuple[Space, Decisions]]:
    offered = [each for each in SPACES.values() if each.suits(workload) and each.share(workload, target)]
    for space in sorted(offered, key=lambda each: -each.share(workload, target)):
        for sketch in sorted(space.sketches(workload, target), key=lambda each: -each.weight)[:_TRIES]:
            chosen = {name: max(values, key=values.__getitem__) for name, values in sketch.choices.items()}
            yield space, {**sketch.fixed, **chosen}


class DefaultKernels:
    def checked(self, workload: Workload, target: Target) -> Artifact:
        faults = []
        with closing(open_harness(workload, target)) as harness:
            for space, decisions in _likeliest(workload, target):
                try:
                    artifact = Builder().build(workload, target, space, decisions)
                except BuildError as error:
                    faults.append(str(error))
                    continue
                with closing(load_executable(artifact, workload, target)) as executable:
                    found = [
                        fault for case in harness.cases if (fault := harness.check(executable, case).fault)
                    ]
                if not found:
                    return artifact
                faults += found
        raise BuildError(
            f"no default kernel works for {workload}: {faults[0] if faults else 'no space has one'}"
        )
