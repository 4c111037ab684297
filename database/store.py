"""The database as the rest of metasched and its users see it."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, ClassVar, Self

import sqlalchemy as sa

from metasched.database import queries
from metasched.database.connection import Connections, database_url, sqlite_file, url_name
from metasched.database.schema import library_searches, race_entries, races, targets, trials, workloads
from metasched.database.subjects import Subject, conditions, find_subjects, insert_unless_present, subject_ids
from metasched.errors import InputError, TargetError
from metasched.hardware import resolve_target
from metasched.integers import whole_number
from metasched.paths import default_database
from metasched.records import (
    Decisions,
    LibrarySearch,
    Measurement,
    Race,
    Record,
    Role,
    Status,
    Summary,
    VendorCall,
    kernel_key,
)
from metasched.target import Target
from metasched.version import tool_versions
from metasched.workload import Workload

Location = str | os.PathLike[str] | None


class Database:
    """A SQLite file or an SQLAlchemy URL; by default `$METASCHED_DB`, else a file in the user's data folder.

    Every write is committed before its method returns. In queries, `target` is a `Target`, `auto`,
    `cuda:1`, a kind (`cpu`, `cuda`), an architecture or part of a model's name, and `filters` are any
    of batch, m, n, k, dtype, out_dtype and layout.
    """

    # By this process, to any database: a kernel that was looked up before may be out of date.
    races_added: ClassVar[Counter[Workload]] = Counter()

    def __init__(self, location: Location = None) -> None:
        self._connections = Connections(database_url(location or default_database()))
        self.name = self._connections.name  # without a password

    @staticmethod
    def exists(location: Location = None) -> bool:
        """False for a SQLite file that opening would create."""
        file = sqlite_file(database_url(location or default_database()))
        return file is None or file.exists()

    @staticmethod
    def display_name(location: Location = None) -> str:
        """Without a password."""
        return url_name(database_url(location or default_database()))

    def __repr__(self) -> str:
        return f"Database({self.name!r})"

    def close(self) -> None:
        self._connections.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _matching(
        self, workload: Workload | None, target: str | Target | None, **filters: Any
    ) -> Iterator[tuple[sa.Connection, list[Subject]]]:
        where = conditions(workload, target, filters)
        with self._connections.reading() as connection:
            yield connection, find_subjects(connection, where)

    def best(self, workload: Workload, target: str | Target = "auto") -> Record | None:
        """The best generated kernel, or None. Here `cpu` and `cuda` mean the local one, if any."""
        if target in ("cpu", "cuda"):
            with suppress(TargetError):
                target = resolve_target(target)
        found = self.best_records(workload, target)
        if len(found) > 1:
            raise InputError(f"{target!r} matches several targets: {'; '.join(str(r.target) for r in found)}")
        return found[0] if found else None

    def best_records(
        self, workload: Workload | None = None, target: str | Target | None = None, **filters: Any
    ) -> list[Record]:
        """One for each workload and target that has a working kernel."""
        with self._matching(workload, target, **filters) as (connection, subjects):
            return [best for subject in subjects if (best := queries.best_record(connection, subject))]

    def trials(
        self,
        workload: Workload | None = None,
        target: str | Target | None = None,
        *,
        status: str | None = None,
        space: str | None = None,
        limit: int | None = None,
        **filters: Any,
    ) -> list[Record]:
        """In the order in which they were stored, failures included. `status="failed"` selects those."""
        if status not in (None, "failed", *Status):
            raise InputError(f"unknown status {status!r}; use failed, or one of {', '.join(Status)}")
        where = conditions(workload, target, filters)
        query = sa.select(trials).join(workloads).join(targets).where(*where).order_by(trials.c.id)
        if status is not None:
            query = query.where(
                trials.c.status != "ok" if status == "failed" else trials.c.status == str(status)
            )
        if space is not None:
            query = query.where(trials.c.space == space)
        return self._records(query if limit is None else query.limit(whole_number("limit", limit)), where)

    def trial(self, trial_id: int) -> Record:
        query = sa.select(trials).where(trials.c.id == whole_number("the id", trial_id))
        if not (found := self._records(query, conditions(None, None, {}))):
            raise InputError(f"there is no trial {trial_id} in {self.name}; see `metasched db list`")
        return found[0]

    def _records(self, query: sa.Select[Any], where: list[sa.ColumnElement[bool]]) -> list[Record]:
        with self._connections.reading() as connection:
            rows = connection.execute(query).all()
            subjects = {(s.workload_id, s.target_id): s for s in find_subjects(connection, where)}
        return [queries.record_of(row, subjects[row.workload_id, row.target_id]) for row in rows]

    def stats(
        self, workload: Workload | None = None, target: str | Target | None = None, **filters: Any
    ) -> list[Summary]:
        summaries = []
        with self._matching(workload, target, **filters) as (connection, subjects):
            for subject in subjects:
                counts = sa.select(trials.c.status, sa.func.count()).where(subject.owns(trials))
                by_status = {row[0]: row[1] for row in connection.execute(counts.group_by(trials.c.status))}
                raced = connection.scalar(sa.select(sa.func.count()).where(subject.owns(races)))
                summaries.append(Summary(subject.workload, subject.target, by_status, raced or 0))
        return summaries

    def fastest_trials(self, workload: Workload, target: Target, count: int) -> list[Record]:
        with self._matching(workload, target) as (connection, subjects):
            return queries.fastest_trials(connection, subjects[0], count) if subjects else []

    def kernel_keys(self, workload: Workload, target: Target) -> set[str]:
        """One for every stored trial."""
        with self._matching(workload, target) as (connection, subjects):
            if not subjects:
                return set()
            return set(connection.scalars(sa.select(trials.c.kernel_key).where(subjects[0].owns(trials))))

    def latest_race(self, workload: Workload, target: Target) -> Race | None:
        with self._matching(workload, target) as (connection, subjects):
            return queries.latest_race(connection, subjects[0]) if subjects else None

    def library_search(self, workload: Workload, target: Target, library: str) -> LibrarySearch | None:
        with self._matching(workload, target) as (connection, subjects):
            if not subjects:
                return None
            this = subjects[0].owns(library_searches), library_searches.c.library == library
            row = connection.execute(sa.select(library_searches).where(*this)).first()
        if row is None:
            return None
        best = VendorCall(row.vendor_name, Role.SEARCHED, row.vendor_options) if row.vendor_name else None
        return LibrarySearch(best, row.tried)

    def add_trial(
        self,
        workload: Workload,
        target: Target,
        space: str,
        decisions: Decisions,
        measurement: Measurement,
        *,
        trace: str,
        strategy: str,
    ) -> Record:
        """If another process has stored this kernel meanwhile, its record stands and is returned."""
        key = kernel_key(space, decisions)
        with self._connections.writing() as connection:
            ids = subject_ids(connection, workload, target)
            row = {"kernel_key": key, "space": space, "decisions": dict(decisions), "trace": trace}
            row |= {"strategy": strategy, **_outcome(measurement), **_provenance()}
            insert_unless_present(connection, trials, **ids, **row)
            subject = Subject(ids["workload_id"], ids["target_id"], workload, target)
            stored = sa.select(trials).where(subject.owns(trials), trials.c.kernel_key == key)
            return queries.record_of(connection.execute(stored).one(), subject)

    def disqualify(self, trial_id: int, failure: Measurement) -> None:
        """For a kernel that passed as a trial and failed as a finalist."""
        with self._connections.writing() as connection:
            connection.execute(trials.update().where(trials.c.id == trial_id).values(_outcome(failure)))

    def add_race(self, workload: Workload, target: Target, race: Race) -> None:
        with self._connections.writing() as connection:
            row = {
                "trials": race.trials,
                "method": race.method,
                **_provenance(),
                "versions": dict(race.versions),
            }
            insert = races.insert().values(**subject_ids(connection, workload, target), **row)
            race_id = connection.scalar(insert.returning(races.c.id))
            for entry in race.entries:
                error = entry.relative_error
                connection.execute(
                    race_entries.insert().values(
                        race_id=race_id,
                        role=entry.role.value,
                        trial_id=entry.trial_id,
                        seconds=entry.seconds,
                        cold_seconds=entry.cold_seconds,
                        relative_error=error if error is not None and math.isfinite(error) else None,
                        verified=entry.verified,
                        **_vendor_columns(entry.vendor),
                    )
                )
        Database.races_added[workload] += 1

    def add_library_search(
        self, workload: Workload, target: Target, library: str, search: LibrarySearch
    ) -> None:
        with self._connections.writing() as connection:
            row = {"library": library, "tried": search.tried, "created_at": datetime.now(UTC)}
            ids = subject_ids(connection, workload, target)
            insert_unless_present(connection, library_searches, **ids, **row, **_vendor_columns(search.best))


def _outcome(measurement: Measurement) -> dict[str, Any]:
    return {
        "status": measurement.status.value,
        "seconds": measurement.seconds,
        "verified": measurement.status is Status.OK,
        "error": measurement.error,
        "method": measurement.method,
    }


def _provenance() -> dict[str, Any]:
    return {"versions": tool_versions(), "created_at": datetime.now(UTC)}


def _vendor_columns(call: VendorCall | None) -> dict[str, Any]:
    return {"vendor_name": call.name, "vendor_options": dict(call.options)} if call else {}


@contextmanager
def opened(db: Database | Location) -> Iterator[Database]:
    """Closes a database that it opened, and leaves the caller's open."""
    if isinstance(db, Database):
        yield db
    else:
        with Database(db) as database:
            yield database
