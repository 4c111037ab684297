"""What the stages of tuning one workload share."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from operator import methodcaller
from typing import TYPE_CHECKING

from metasched.database import Database
from metasched.errors import BuildError, MachineError
from metasched.measure.runner_pool import Runners
from metasched.records import Decisions, Measurement, Status, VendorCall
from metasched.runtime.artifact import Artifact
from metasched.target import Target
from metasched.workers.builder_pool import Builders
from metasched.workload import Workload

if TYPE_CHECKING:
    from metasched.spaces import Space


@dataclass(frozen=True)
class TuningTask:
    workload: Workload
    target: Target
    database: Database
    builders: Builders
    runners: Runners
    own_spaces: Mapping[str, "Space"]  # the user's, which builders cannot find by name

    def build(self, space: str, decisions: Decisions) -> Future[Artifact]:
        return self.builders.submit(self.workload, self.target, self.own_spaces.get(space, space), decisions)

    def prepare(self) -> None:
        """Sets up operands and references ahead of the first kernel."""
        self.runners.submit(methodcaller("prepare", self.workload)).result()

    def screen(self, source: Artifact | VendorCall) -> Future[Measurement]:
        return self.runners.submit(methodcaller("screen", self.workload, source))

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
