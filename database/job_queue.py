"""The queue that the servers of one database share.

Every change of a job is an update on the condition of what it was before, so that among servers that try
the same, one succeeds. That needs no `FOR UPDATE`, which SQLite lacks. A transaction changes a job before
its devices, and devices in the order of their keys, so that none waits for another in a circle.
"""

import secrets
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from metasched.database.engines import inserted_id, storable
from metasched.database.job_records import Device, DeviceStatus, JobRecord, Lease, State
from metasched.database.queries import in_utc
from metasched.database.schema import devices, jobs
from metasched.database.store import Database
from metasched.database.tasks import insert_unless_present
from metasched.errors import MetaschedError
from metasched.records import digest
from metasched.target import Target

# A job that takes its process or its server down must not do so for ever.
MAX_FRUITLESS_ATTEMPTS = 5
MAX_ID = 2**31 - 1
# A device that no server has offered for this long is gone.
_FORGET_DEVICE_SECONDS = 24 * 3600
_CLOCKS = {
    "sqlite": "((julianday('now') - 2440587.5) * 86400)",
    "postgresql": "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS DOUBLE PRECISION)",
}
_SUBMISSION_LOCK = 0x6D736A6F62  # any number that PostgreSQL's other users are unlikely to lock
_BRIEFLY = [column for column in jobs.c if column.name not in ("request", "results")]


class QueueFullError(MetaschedError):
    """As many jobs wait as may."""


class _DeviceTakenError(Exception):
    """Rolls a claim back."""


class JobQueue:
    def __init__(self, database: Database) -> None:
        self._connections = database._connections
        with self._connections.reading() as connection:
            self._dialect = connection.dialect.name
        self._now = sa.literal_column(_CLOCKS[self._dialect], sa.Double)

    def submit(self, target: str, request: Mapping[str, Any], most_queued: int) -> tuple[JobRecord, bool]:
        """The job, and whether an equal request had started it already."""
        key = digest([target, request])
        with self._connections.writing() as connection:
            if self._dialect == "postgresql":  # SQLite's writers take turns anyway
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_SUBMISSION_LOCK)))
            if row := connection.execute(jobs.select().where(jobs.c.open_key == key)).first():
                return _job(row), True
            queued = connection.execute(sa.select(sa.func.count()).where(_is(State.QUEUED))).scalar_one()
            if queued >= most_queued:
                raise QueueFullError(f"the queue is full at {most_queued} jobs; try again later")
            insert = jobs.insert().values(
                open_key=key,
                target=target,
                request=dict(request),
                state=State.QUEUED.value,
                version=1,
                cancelling=False,
                attempts=0,
                fruitless_attempts=0,
                elapsed=0.0,
                created_at=datetime.now(UTC),
            )
            new = jobs.select().where(jobs.c.id == inserted_id(connection, insert))
            return _job(connection.execute(new).one()), False

    def get(self, job_id: int) -> JobRecord | None:
        with self._connections.reading() as connection:
            row = connection.execute(jobs.select().where(jobs.c.id == job_id)).first()
        return _job(row) if row else None

    def newest(self, state: State | None, after: int | None, limit: int) -> list[JobRecord]:
        query = sa.select(*_BRIEFLY).order_by(jobs.c.id.desc()).limit(limit)
        if state is not None:
            query = query.where(_is(state))
        if after is not None:
            query = query.where(jobs.c.id < after)
        with self._connections.reading() as connection:
            return [_job(row) for row in connection.execute(query)]

    def waiting(self) -> list[JobRecord]:
        """Oldest first."""
        with self._connections.reading() as connection:
            query = sa.select(*_BRIEFLY).where(_is(State.QUEUED)).order_by(jobs.c.id)
            return [_job(row) for row in connection.execute(query)]

    def versions(self, job_ids: Collection[int]) -> dict[int, int]:
        with self._connections.reading() as connection:
            query = sa.select(jobs.c.id, jobs.c.version).where(jobs.c.id.in_(job_ids))
            return {row.id: row.version for row in connection.execute(query)}

    def counts(self) -> dict[State, int]:
        with self._connections.reading() as connection:
            found = connection.execute(sa.select(jobs.c.state, sa.func.count()).group_by(jobs.c.state))
            return dict.fromkeys(State, 0) | {State(state): count for state, count in found}

    def cancel(self, job_id: int) -> None:
        """A running job stays so until its server has stopped it, which frees its device."""
        this = jobs.c.id == job_id
        with self._connections.writing() as connection:
            unfinished = sa.or_(_is(State.QUEUED), _is(State.RUNNING))
            _change(connection, this, unfinished, ~jobs.c.cancelling, cancelling=True, open_key=None)
            _change(connection, this, _is(State.QUEUED), **_ending(State.CANCELLED))

    def claim(self, job_id: int, target: Target, keys: Iterable[str], seconds: float) -> Lease | None:
        """The job together with the devices of `keys`, or None if another server has any of them."""
        token = secrets.token_hex(16)
        try:
            with self._connections.writing() as connection:
                if not _change(
                    connection,
                    jobs.c.id == job_id,
                    _is(State.QUEUED),
                    state=State.RUNNING.value,
                    lease=token,
                    lease_expires=self._now + seconds,
                    attempts=jobs.c.attempts + 1,
                    fruitless_attempts=jobs.c.fruitless_attempts + 1,
                ):
                    return None
                this = jobs.select().where(jobs.c.id == job_id)
                first = jobs.update().where(jobs.c.id == job_id, jobs.c.started_at.is_(None))
                connection.execute(first.values(device=target.describe(), started_at=datetime.now(UTC)))
                if (job := _job(connection.execute(this).one())).device != target:
                    raise _DeviceTakenError
                for key in sorted(set(keys)):
                    free = devices.update().where(devices.c.key == key, devices.c.job_id.is_(None))
                    if not connection.execute(free.values(job_id=job_id)).rowcount:
                        raise _DeviceTakenError
                return Lease(job, token)
        except _DeviceTakenError:
            return None

    def renew(
        self,
        lease: Lease,
        seconds: float,
        elapsed: float,
        progress: Mapping[str, Any] | None = None,
        fruitful: bool = False,
    ) -> bool:
        """False if the lease is lost. `fruitful` says that this attempt has stored a trial."""
        values: dict[str, Any] = {"lease_expires": self._now + seconds, "elapsed": elapsed}
        if progress is not None:
            values |= {"progress": dict(progress), "version": jobs.c.version + 1}
        if fruitful:
            values["fruitless_attempts"] = 0
        with self._connections.writing() as connection:
            return bool(connection.execute(jobs.update().where(_held(lease)).values(values)).rowcount)

    def may_go_on(self, lease: Lease) -> bool:
        with self._connections.reading() as connection:
            return connection.scalar(sa.select(jobs.c.id).where(_held(lease), ~jobs.c.cancelling)) is not None

    def finish(self, lease: Lease, results: list[Any] | None, error: str | None) -> bool:
        """False if the lease is lost, and then the outcome is dropped."""
        ending = _ending(State.FAILED if error else State.DONE) | {"error": error and storable(error)}
        with self._connections.writing() as connection:
            if held := _change(connection, _held(lease), results=results, **ending):
                _free_devices(connection, lease.job.id)
        return held

    def release(self, lease: Lease, fault: str | None = None) -> None:
        """Gives up an unfinished job. Without a `fault`, the attempt does not count against it."""
        with self._connections.writing() as connection:
            _take_back(connection, lease.job.id, _held(lease), fault and storable(fault))

    def recover(self) -> list[int]:
        """Takes back the jobs whose leases have run out."""
        expired = sa.and_(_is(State.RUNNING), jobs.c.lease_expires < self._now)
        with self._connections.reading() as connection:
            found = connection.scalars(sa.select(jobs.c.id).where(expired)).all()
        recovered = []
        for job_id in found:
            with self._connections.writing() as connection:
                still = sa.and_(jobs.c.id == job_id, expired)
                recovered += [job_id] * _take_back(connection, job_id, still, "its server stopped answering")
        return recovered

    def offer(self, device: Device) -> None:
        """Says that a server has this device. To be repeated while it does."""
        row = {"machine": device.machine, "host": device.host, "name": device.name, "seen": self._now}
        row["description"] = device.target.describe()
        with self._connections.writing() as connection:
            update = devices.update().where(devices.c.key == device.key).values(row)
            if not connection.execute(update).rowcount:
                insert_unless_present(connection, devices, key=device.key, **row)

    def devices(self) -> list[DeviceStatus]:
        unseen = self._now - devices.c.seen
        query = sa.select(devices, unseen.label("unseen")).where(unseen < _FORGET_DEVICE_SECONDS)
        with self._connections.reading() as connection:
            rows = connection.execute(query.order_by(devices.c.host, devices.c.name)).all()
        return [
            DeviceStatus(
                row.key,
                row.machine,
                row.host,
                row.name,
                Target.from_description(row.description),
                row.job_id,
                row.unseen,
            )
            for row in rows
        ]


def _is(state: State) -> sa.ColumnElement[bool]:
    return jobs.c.state == state.value


def _held(lease: Lease) -> sa.ColumnElement[bool]:
    return sa.and_(jobs.c.id == lease.job.id, jobs.c.lease == lease.token)


def _change(connection: sa.Connection, *conditions: sa.ColumnElement[bool], **values: Any) -> bool:
    update = jobs.update().where(*conditions).values(version=jobs.c.version + 1, **values)
    return bool(connection.execute(update).rowcount)


def _ending(state: State) -> dict[str, Any]:
    closed = {"open_key": None, "lease": None, "lease_expires": None, "cancelling": False}
    return {"state": state.value, "finished_at": datetime.now(UTC), **closed}


def _free_devices(connection: sa.Connection, job_id: int) -> None:
    connection.execute(devices.update().where(devices.c.job_id == job_id).values(job_id=None))


def _take_back(
    connection: sa.Connection, job_id: int, condition: sa.ColumnElement[bool], fault: str | None
) -> bool:
    """Into the queue again, unless it was cancelled or keeps failing."""
    forgiven = {} if fault else {"fruitless_attempts": 0}
    if not _change(
        connection, condition, state=State.QUEUED.value, lease=None, lease_expires=None, **forgiven
    ):
        return False
    this = jobs.c.id == job_id
    _change(connection, this, jobs.c.cancelling, **_ending(State.CANCELLED))
    _change(
        connection,
        this,
        _is(State.QUEUED),
        jobs.c.fruitless_attempts >= MAX_FRUITLESS_ATTEMPTS,
        error=f"{MAX_FRUITLESS_ATTEMPTS} attempts in a row stored no trial; the last ended because {fault}",
        **_ending(State.FAILED),
    )
    _free_devices(connection, job_id)
    return True


def _job(row: Any) -> JobRecord:
    return JobRecord(
        id=row.id,
        state=State(row.state),
        version=row.version,
        target=row.target,
        cancelling=row.cancelling,
        device=row.device and Target.from_description(row.device),
        attempts=row.attempts,
        elapsed=row.elapsed,
        progress=row.progress,
        error=row.error,
        created_at=in_utc(row.created_at),
        started_at=row.started_at and in_utc(row.started_at),
        finished_at=row.finished_at and in_utc(row.finished_at),
        request=getattr(row, "request", None),
        results=getattr(row, "results", None),
    )
