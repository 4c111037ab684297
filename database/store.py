"""The database as the rest of metasched and its users see it."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import IO, Any, ClassVar, Self, TypeVar

import sqlalchemy as sa

from metasched.database import queries, writes
from metasched.database.connection import PATIENCE_SECONDS, Connections
from metasched.database.locations import database_url, sqlite_file, url_name
from metasched.database.paging import Selection, stream, trial_conditions
from metasched.database.pruning import Pruned, prune
from metasched.database.schema import trials
from metasched.database.tasks import StoredTask, TaskCache, conditions, find_tasks, store_task
from metasched.database.transfer.exporting import Exported, export
from metasched.database.transfer.importing import Imported, Importer
from metasched.errors import InputError, NotADatabaseError, TargetError
from metasched.hardware import resolve_target
from metasched.integers import whole_number
from metasched.paths import default_database, is_bundle
from metasched.records import Decisions, LibrarySearch, Measurement, Race, Record, Status, Summary
from metasched.runtime.source import announce_change
from metasched.target import Target
from metasched.workload import Workload

Location = str | os.PathLike[str] | None
T = TypeVar("T")


class Database:
    """A SQLite file or a PostgreSQL URL; by default `$METASCHED_DB`, else a file in the user's data folder.

    Every write is committed before its method returns. In queries, `workload` may be a TIR PrimFunc, as in
    `tune`. `target` is a `Target`, `auto`, `cuda:1`, a kind (`cpu`, `cuda`), an architecture or part of a
    model's name, and `filters` are any of kind, batch, m, n, k, dtype, out_dtype and layout.

    Once it is open, a call waits up to `patience` seconds for a server that has gone away.
    """

    # Counts of the races that this process has added to any database.
    races_added: ClassVar[Counter[Workload]] = Counter()
    all_races_added: ClassVar[int] = 0

    def __init__(self, location: Location = None, *, patience: float = PATIENCE_SECONDS) -> None:
        location = location or default_database()
        if is_bundle(location, by_name=False):
            raise NotADatabaseError(
                f"{location} is a bundle, which serves only to call kernels; name a database"
            )
        self._connections = Connections(database_url(location), patience)
        self.name = self._connections.name  # without a password

    @staticmethod
    def exists(location: Location = None) -> bool:
        """False for a SQLite file that opening would create."""
        file = sqlite_file(database_url(location or default_database()))
        try:
            return file is None or file.exists()
        except OSError:
            return True  # opening it will say what is wrong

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

    def best(self, workload: Workload | Any, target: str | Target = "auto") -> Record | None:
        """The best generated kernel, or None. Here `cpu` and `cuda` mean the local one, if any."""
        if target in ("cpu", "cuda"):
            with suppress(TargetError):
                target = resolve_target(target)
        found = self.best_records(workload, target)
        if len(found) > 1:
            raise InputError(f"{target!r} matches several targets: {'; '.join(str(r.target) for r in found)}")
        return found[0] if found else None

    def best_records(
        self,
        workload: Workload | None = None,
        target: str | Target | None = None,
        *,
        after: int | None = None,
        limit: int | None = None,
        **filters: Any,
    ) -> list[Record]:
        """One for each workload and target that has a working kernel, in the order first stored.

        For the next page of `limit` records, pass the `id` of the last one as `after`. It still serves
        when another kernel has become the best; once that trial is pruned, it raises `InputError`.
        """
        where = conditions(workload, target, filters)
        limit = None if limit is None else whole_number("limit", limit)

        def read(connection: sa.Connection) -> list[Record]:
            if after is None:
                return queries.best_records(connection, where, limit)
            if (later := queries.tasks_after(connection, whole_number("after", after))) is None:
                raise InputError(f"there is no trial {after} to continue after; start from the first page")
            return queries.best_records(connection, [*where, later], limit)

        return self._connections.read(read)

    def trials(
        self,
        workload: Workload | Any = None,
        target: str | Target | None = None,
        *,
        status: str | None = None,
        space: str | None = None,
        after: int | None = None,
        limit: int | None = None,
        **filters: Any,
    ) -> list[Record]:
        """In the order of their ids, failures included. `status` may also be `failed` or `unverified`.

        For the next page of `limit` trials, pass the `id` of the last one as `after`.
        """
        return list(
            self.iter_trials(
                workload, target, status=status, space=space, after=after, limit=limit, **filters
            )
        )

    def iter_trials(
        self,
        workload: Workload | None = None,
        target: str | Target | None = None,
        *,
        status: str | None = None,
        space: str | None = None,
        after: int | None = None,
        limit: int | None = None,
        **filters: Any,
    ) -> Iterator[Record]:
        """As `trials`, in flat memory. It holds no lock while the caller works on a record."""
        selection = Selection(trials, conditions(workload, target, filters), trial_conditions(status, space))
        after = 0 if after is None else whole_number("after", after, least=0)
        limit = None if limit is None else whole_number("limit", limit)
        return stream(self._connections, selection, queries.records_of, after, limit)

    def trial(self, trial_id: int) -> Record:
        this = trials.c.id == queries.big(whole_number("the id", trial_id))

        def read(connection: sa.Connection) -> list[Record]:
            rows = connection.execute(sa.select(trials).where(this)).all()
            return queries.records_of(connection, rows, TaskCache().of_rows(connection, rows))

        if not (found := self._connections.read(read)):
            raise InputError(f"there is no trial {trial_id} in {self.name}; see `metasched db list`")
        return found[0]

    def stats(
        self, workload: Workload | None = None, target: str | Target | None = None, **filters: Any
    ) -> list[Summary]:
        return self._connections.read(partial(queries.summaries, where=conditions(workload, target, filters)))

    def workloads(self, target: str | Target | None = None, **filters: Any) -> list[Workload]:
        """Those with any result. Unlike `stats`, it takes no longer with more trials."""
        where = conditions(None, target, filters)
        return self._connections.read(partial(queries.stored_workloads, where=where))

    def _about(
        self, workload: Workload, target: Target, query: Callable[[sa.Connection, StoredTask], T]
    ) -> T | None:
        where = conditions(workload, target, {})

        def read(connection: sa.Connection) -> T | None:
            tasks = find_tasks(connection, where)
            return query(connection, tasks[0]) if tasks else None

        return self._connections.read(read)

    def fastest_trials(
        self, workload: Workload, target: Target, count: int, *, timing: str | None = None
    ) -> list[Record]:
        """Among those that passed our checks. Without `timing`, those timed in context come first."""
        which = queries.USABLE if timing is None else queries.USABLE & queries.TIMING.in_([str(timing)])
        return self._about(workload, target, partial(queries.fastest_trials, count=count, which=which)) or []

    def unverified_trials(self, workload: Workload, target: Target, count: int) -> list[Record]:
        """The fastest of those that were timed elsewhere, and wait for `confirm`."""
        query = partial(queries.fastest_trials, count=count, which=queries.UNVERIFIED)
        return self._about(workload, target, query) or []

    def doubtful_trials(self, workload: Workload, target: Target) -> list[Record]:
        """The failures that deserve another try, whose outcome goes to `amend`.

        They are faults of the machine, kernels that once raced and were never disqualified for a fault of
        their own, and time-outs while no kernel works.
        """
        return self._about(workload, target, queries.doubtful_trials) or []

    def kernel_keys(self, workload: Workload, target: Target) -> set[str]:
        """One for every stored trial."""
        return self._about(workload, target, queries.kernel_keys) or set()

    def count_trials(self, workload: Workload, target: Target) -> int:
        return self._about(workload, target, queries.count_trials) or 0

    def latest_race(self, workload: Workload, target: Target) -> Race | None:
        return self._about(workload, target, queries.latest_race)

    def library_search(self, workload: Workload, target: Target, library: str) -> LibrarySearch | None:
        query = partial(queries.library_search, library=writes.short_name(library))
        return self._about(workload, target, query)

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
        verified: bool = True,
    ) -> Record:
        """`verified=False` is for a time from elsewhere: the trial is never the best until `confirm`.

        If this kernel is stored already, that record stands and is returned. Only an unverified one takes
        the outcome of our own measurement.
        """
        row = writes.trial_columns(space, decisions, trace, strategy)
        row |= writes.outcome_columns(measurement, verified)
        return self._connections.write(
            lambda connection: writes.add_trial(
                connection, store_task(connection, workload, target), row, verified
            )
        )

    def confirm(self, trial_id: int, measurement: Measurement) -> Record:
        """Gives an unverified trial the outcome of our own check, good or bad. Any other stays as it is."""
        trial_id, outcome = whole_number("the id", trial_id), writes.outcome_columns(measurement)
        self._connections.write(
            lambda connection: writes.set_outcome(connection, trial_id, outcome, queries.UNVERIFIED)
        )
        return self.trial(trial_id)

    def amend(self, trial_id: int, measurement: Measurement) -> Record:
        """Gives a failed trial the outcome of another try. A wrong result stays, and so does an `ok`."""
        trial_id, outcome = whole_number("the id", trial_id), writes.outcome_columns(measurement)
        self._connections.write(
            lambda connection: writes.set_outcome(connection, trial_id, outcome, queries.FAILED_UNCHECKED)
        )
        return self.trial(trial_id)

    def disqualify(self, trial_id: int, failure: Measurement) -> None:
        """For a kernel that passed as a trial and failed as a finalist. A wrong result stays."""
        outcome, not_wrong = writes.outcome_columns(failure), trials.c.status != Status.WRONG_RESULT.value
        self._connections.write(lambda each: writes.set_outcome(each, trial_id, outcome, not_wrong))

    def add_race(self, workload: Workload, target: Target, race: Race) -> None:
        self._connections.write(writes.NewRace(workload, target, race))
        _note_races([workload])

    def add_library_search(
        self, workload: Workload, target: Target, library: str, search: LibrarySearch
    ) -> None:
        self._connections.write(
            lambda connection: writes.add_library_search(
                connection, store_task(connection, workload, target), library, search, datetime.now(UTC)
            )
        )

    def export_records(
        self,
        file: str | os.PathLike[str] | IO[str],
        workload: Workload | None = None,
        target: str | Target | None = None,
        *,
        format: str | None = None,
        overwrite: bool = False,
        status: str | None = None,
        space: str | None = None,
        **filters: Any,
    ) -> Exported:
        """Writes `jsonl`, which `import_records` reads, or `csv`; by default as the file's name says.

        CSV holds only trials, and so does an export with `status` or `space`.
        """
        selection = Selection(trials, conditions(workload, target, filters), trial_conditions(status, space))
        return export(self._connections, file, selection, format, overwrite)

    def import_records(self, file: str | os.PathLike[str] | IO[bytes], *, trusted: bool = True) -> Imported:
        """Adds what an export holds and this database lacks. Damaged lines are skipped, and reported.

        An intact line keeps the verdict of the checks that it passed where it was made. With `trusted=False`
        every trial is unverified, and races and library searches are left out.
        """
        importer = Importer(self._connections, trusted)
        try:
            return importer.run(file)
        finally:
            _note_races(importer.raced)

    def prune(
        self,
        keep: int,
        workload: Workload | None = None,
        target: str | Target | None = None,
        *,
        dry_run: bool = False,
        **filters: Any,
    ) -> Pruned:
        """Deletes all but the `keep` best trials of each workload and target. The best record stays."""
        where = conditions(workload, target, filters)
        return prune(self._connections, where, whole_number("keep", keep), dry_run)


def _note_races(workloads: Iterable[Workload]) -> None:
    Database.races_added.update(workloads)
    Database.all_races_added = Database.races_added.total()
    announce_change()


@contextmanager
def opened(db: Database | Location) -> Iterator[Database]:
    """Closes a database that it opened, and leaves the caller's open."""
    if isinstance(db, Database):
        yield db
    else:
        with Database(db) as database:
            yield database
