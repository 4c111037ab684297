"""What the stages of tuning one workload share."""

import math
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING

from metasched.baselines import baselines_of
from metasched.database import Database
from metasched.errors import BuildError, MachineError
from metasched.measure.runner_client import RunnerClient
from metasched.measure.runner_pool import RunnerCall, Runners, T
from metasched.records import Decisions, Measurement, Record, Status, Timing, VendorCall
from metasched.runtime.artifact import Artifact
from metasched.target import Target
from metasched.workers.builder_pool import Builders
from metasched.workload import Workload

if TYPE_CHECKING:
    from metasched.spaces import Space
    from metasched.strategies import Candidate


def _timed_as(timing: Timing, call: RunnerCall[T], runner: RunnerClient) -> T:
    runner.timing = timing
    return call(runner)


@dataclass(frozen=True)
class TuningTask:
    workload: Workload
    target: Target
    database: Database
    builders: Builders
    runners: Runners
    own_spaces: Mapping[str, "Space"]  # the user's, which builders cannot find by name
    timing: Timing = Timing.IN_CONTEXT
    longest_race: float = math.inf  # seconds

    def default_calls(self) -> list[VendorCall]:
        baselines = baselines_of(self.workload)
        if self.timing is Timing.AMONG_PYTORCH and (call := baselines.pytorch_call(self.workload)):
            return [call]
        return baselines.default_calls(self.workload, self.target)

    def fastest_trials(self, count: int) -> list[Record]:
        """Of those that were timed as this task times."""
        return self.database.fastest_trials(self.workload, self.target, count, timing=self.timing)

    def on_runner(self, call: RunnerCall[T]) -> Future[T]:
        return self.runners.submit(partial(_timed_as, self.timing, call))

    def library(self) -> str | None:
        """The name and version of the library that it races."""
        return self.on_runner(RunnerClient.library).result()

    def build(self, space: str, decisions: Decisions) -> Future[Artifact]:
        return self.builders.submit(self.workload, self.target, self.own_spaces.get(space, space), decisions)

    def build_each(self, candidates: Iterable["Candidate"]) -> dict[Future[Artifact], "Candidate"]:
        return {self.build(each.space.name, each.decisions): each for each in candidates}

    def prepare(self) -> None:
        """Sets up operands and references ahead of the first kernel."""
        self.on_runner(methodcaller("prepare", self.workload)).result()

    def screen(self, source: Artifact | VendorCall) -> Future[Measurement]:
        return self.on_runner(methodcaller("screen", self.workload, source))

    def screen_built(self, build: Future[Artifact]) -> Future[Measurement]:
        """Waits for the build, whose failure is a measurement too."""
        try:
            artifact = build.result()
        except MachineError:
            raise
        except BuildError as error:
            failed: Future[Measurement] = Future()
            failed.set_result(Measurement(Status.BUILD_ERROR, error=str(error)))
            return failed
        return self.screen(artifact)
