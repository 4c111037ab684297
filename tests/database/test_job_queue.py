"""The queue's guarantees, on SQLite and on PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Barrier

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

import metasched.database
from metasched import Database, Matmul, Status, Target
from metasched.database.connection import database_url
from metasched.database.job_queue import MAX_FRUITLESS_ATTEMPTS, JobQueue, QueueFullError
from metasched.database.job_records import Device, State
from metasched.database.schema import REVISION, VERSION_TABLE, metadata
from metasched.records import LibrarySearch, Measurement, Race, RaceEntry, Role, VendorCall

pytest_plugins = ["postgres"]

H100 = Target("cuda", "NVIDIA H100 80GB HBM3", "sm_90a", 132)
GPUS = [Device("machine", f"slot {number}", "host", f"cuda:{number}", H100) for number in range(8)]
LONG, OVER = 600, -1


@pytest.fixture
def queue(any_db):
    with Database(any_db) as database:
        queue = JobQueue(database)
        for device in GPUS:
            queue.offer(device)
        yield queue


def submit(queue, number=0, most=100):
    return queue.submit("cuda", {"number": number}, most)[0].id


def claim(queue, job, seconds=LONG, gpus=(0,), target=H100):
    return queue.claim(job, target, [GPUS[number].key for number in gpus], seconds)


def holders(queue):
    return {device.name: device.job_id for device in queue.devices() if device.job_id}


def together(action, count=8):
    barrier = Barrier(count)

    def act(number):
        barrier.wait()
        return action(number)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(act, range(count)))


def test_equal_requests_share_a_job_until_it_ends(queue):
    answers = together(lambda _: queue.submit("cuda", {"number": 0}, 1))
    (job,) = {record.id for record, _ in answers}
    assert sorted(shared for _, shared in answers) == [False] + [True] * 7
    lease = claim(queue, job)
    assert submit(queue) == job != queue.submit("cpu", {"number": 0}, 9)[0].id
    assert queue.finish(lease, ["result"], None)
    assert (queue.get(job).state, queue.get(job).results, holders(queue)) == (State.DONE, ["result"], {})
    assert submit(queue) != job


def test_the_queue_never_passes_its_limit(queue):
    def attempt(number):
        try:
            return submit(queue, number, most=3)
        except QueueFullError:
            return None

    assert len(list(filter(None, together(attempt)))) == 3 == queue.counts()[State.QUEUED]


def test_one_claim_wins_a_job(queue):
    for round_ in range(5):
        job = submit(queue, round_)
        (lease,) = filter(None, together(lambda number, job=job: claim(queue, job, gpus=[number])))
        assert list(holders(queue).values()) == [job]
        assert queue.get(job).attempts == 1
        queue.finish(lease, [], None)


def test_one_claim_wins_a_device(queue):
    jobs = [submit(queue, number) for number in range(8)]
    (lease,) = filter(None, together(lambda number: claim(queue, jobs[number], gpus=[number, 3])))
    assert set(holders(queue).values()) == {lease.job.id}
    assert [(job.attempts, job.device) for job in queue.waiting()] == [(0, None)] * 7


def test_a_lost_lease_can_change_nothing(queue):
    job, other = submit(queue), submit(queue, 1)
    old, alive = claim(queue, job, OVER), claim(queue, other, OVER, gpus=[1])
    assert queue.renew(alive, LONG, 1.0)
    assert sorted(together(lambda _: queue.recover())) == [[]] * 7 + [[job]]
    assert claim(queue, job, target=replace(H100, model="NVIDIA H200")) is None  # its trials are an H100's
    new = claim(queue, job, gpus=[2])
    before = queue.get(job)
    assert not (queue.may_go_on(old) or queue.renew(old, OVER, 9.0, {}) or queue.finish(old, [], None))
    queue.release(old)
    assert queue.get(job) == before
    assert (before.state, before.attempts, queue.may_go_on(new)) == (State.RUNNING, 2, True)
    assert holders(queue) == {"cuda:1": other, "cuda:2": job}


def test_cancelling(queue):
    waiting, running, orphan, done = (submit(queue, number) for number in range(4))
    queue.finish(claim(queue, done), [], None)
    lease, _ = claim(queue, running), claim(queue, orphan, OVER, gpus=[1])
    for job in (waiting, running, orphan, done):
        queue.cancel(job)
    assert claim(queue, waiting, gpus=[2]) is None
    assert (queue.get(running).state, queue.may_go_on(lease)) == (State.RUNNING, False)
    assert holders(queue)["cuda:0"] == running
    assert submit(queue, 1) != running  # an equal request does not join a dying job
    queue.release(lease)
    queue.recover()
    states = [queue.get(job).state for job in (waiting, running, orphan, done)]
    assert (states, holders(queue)) == ([State.CANCELLED] * 3 + [State.DONE], {})


def test_only_a_job_that_gets_nowhere_is_given_up(queue):
    job = submit(queue)
    for _ in range(MAX_FRUITLESS_ATTEMPTS + 1):
        queue.release(claim(queue, job))
    for _ in range(MAX_FRUITLESS_ATTEMPTS + 1):
        queue.renew(lease := claim(queue, job), LONG, 0.0, fruitful=True)
        queue.release(lease, "it crashed")
    for _ in range(MAX_FRUITLESS_ATTEMPTS):
        assert queue.get(job).state is State.QUEUED
        queue.release(claim(queue, job), "it crashed \0\udc80")
    assert (queue.get(job).state, holders(queue)) == (State.FAILED, {})
    assert "it crashed" in queue.get(job).error


def contents(connection, tables):
    return {
        name: [row._asdict() for row in connection.execute(table.select().order_by(table.c.id))]
        for name, table in tables.items()
    }


def test_a_database_of_the_first_schema_upgrades_whole(any_db, db):
    workload, vendor = Matmul(64, 64, 64), VendorCall("cuBLAS", Role.DEFAULT)
    with Database(db) as model:
        for number, outcome in enumerate([Measurement(Status.OK, 1.0), Measurement(Status.CRASH, error="x")]):
            model.add_trial(workload, H100, "space", {"number": number}, outcome, trace="[]", strategy="test")
        entries = RaceEntry(0.5, None, 0.0, True, trial_id=1), RaceEntry(0.7, None, 0.0, True, vendor=vendor)
        model.add_race(workload, H100, Race(entries, "race", 2, {}))
        model.add_library_search(workload, H100, "13.0", LibrarySearch(None, 0))
        trials, best = model.trials(), model.best_records()

    source, engine = (sa.create_engine(database_url(location)) for location in (db, any_db))
    with source.connect() as reading, engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option(
            "script_location", str(Path(metasched.database.__file__).parent / "migrations")
        )
        command.upgrade(config, "0001")
        (first := sa.MetaData()).reflect(connection)
        present = list(first.tables)
        # Today's types, for the columns that the first schema had.
        tables = {
            table.name: sa.Table(
                table.name,
                sa.MetaData(),
                *(
                    sa.Column(each.name, each.type)
                    for each in table.c
                    if each.name in first.tables[table.name].c
                ),
            )
            for table in metadata.sorted_tables
            if table.name in present
        }
        for name, rows in contents(reading, tables).items():
            connection.execute(tables[name].insert(), rows)
        before = contents(connection, tables)
    assert "jobs" not in present and len(before) == 6 and all(before.values())

    with Database(any_db) as database:
        assert (database.trials(), database.best_records()) == (trials, best)
        assert submit(JobQueue(database)) == 1
    with engine.connect() as connection:
        assert contents(connection, tables) == before
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert (context.get_current_revision(), compare_metadata(context, metadata)) == (REVISION, [])
    source.dispose()
    engine.dispose()


def test_a_reader_who_may_not_upgrade_postgresql_can_still_read(postgres_url):
    workload, engine = Matmul(64, 64, 64), sa.create_engine(database_url(postgres_url))
    with Database(postgres_url) as database:
        database.add_trial(
            workload, H100, "space", {}, Measurement(Status.OK, 1.0), trace="[]", strategy="test"
        )
        database.add_race(workload, H100, race := Race((RaceEntry(0.5, None, 0.0, True, 1),), "race", 1, {}))
    with engine.begin() as connection:
        for statement in (
            "ALTER TABLE race_entries DROP back_to_back_seconds, DROP seconds_by_m",
            f"UPDATE {VERSION_TABLE} SET version_num = '0003'",
            "CREATE ROLE reader LOGIN PASSWORD 'reader'",
            "GRANT SELECT ON ALL TABLES IN SCHEMA public TO reader",
        ):
            connection.exec_driver_sql(statement)
    engine.dispose()
    url = database_url(postgres_url).set(username="reader", password="reader")
    with Database(url.render_as_string(hide_password=False)) as database:
        assert database.latest_race(workload, H100) == race
