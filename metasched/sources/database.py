"""A database as a source of kernels. It holds decisions, from which a kernel is built when it is wanted."""

from collections.abc import Iterable
from typing import Any

from metasched.database.store import Database, Location, opened
from metasched.records import Record
from metasched.runtime.artifact import Artifact
from metasched.runtime.source import Tuned, nearest
from metasched.target import Target
from metasched.workers.builder_pool import build_record
from metasched.workload import Workload


def tuned_of(database: Database, best: Record) -> Tuned:
    race = database.latest_race(best.workload, best.target)
    ids = [each.trial_id for each in race.entries if each.seconds_by_m] if race else []
    return Tuned(best, race, {each: database.trial(each) for each in ids if each and each != best.id})


class DatabaseSource:
    """It keeps no connection, so a program that uses it may fork, and the database may come and go."""

    read_only = False

    def __init__(self, db: Database | Location) -> None:
        self._db = db
        self.name = db.name if isinstance(db, Database) else Database.display_name(db)

    def find(self, device: Target, workload: Workload | None = None, **filters: Any) -> list[Tuned]:
        if not isinstance(self._db, Database) and not Database.exists(self._db):
            return []
        with opened(self._db) as database:
            records = database.best_records(workload, "cpu" if device.kind == "cpu" else device, **filters)
            return [tuned_of(database, best) for best in nearest(records, device)]

    def artifact(self, record: Record, spaces: Iterable[Any] = ()) -> Artifact:
        return build_record(record, spaces)

    def why_not(self, device: Target) -> str | None:
        return None

    def tune(self, workload: Workload, device: Target, baseline: str | None) -> None:
        from metasched.tuning.tuner import tune

        tune(workload, device, db=self._db, baseline=baseline)
