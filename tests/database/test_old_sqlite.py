"""SQLite 3.34, which RHEL 9 ships, has no RETURNING."""

import sqlalchemy as sa
from stored import exported, fill, take

from metasched import Database
from metasched.database.job_queue import JobQueue


def test_no_write_needs_returning():
    statements = []

    def note(connection, cursor, statement, *_):
        statements.append(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        with Database(":memory:") as first, Database(":memory:") as second:
            text = exported(fill(first))
            take(second, text)
            take(second, text)  # now every row is skipped
            assert second.stats() == first.stats()
            assert [JobQueue(first).submit("cpu", {"seed": seed}, 9)[0].id for seed in (1, 2, 1)] == [1, 2, 1]
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)
    assert any("INSERT INTO races" in each for each in statements)
    assert [each for each in statements if "RETURNING" in each] == []
