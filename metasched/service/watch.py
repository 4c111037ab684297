"""Lets requests sleep until a job changes. One query at a time serves all of them."""

import asyncio
from contextlib import suppress

from starlette.concurrency import run_in_threadpool

from metasched.database.job_queue import JobQueue
from metasched.errors import DatabaseError

# Any server may change a job, and SQLite cannot notify.
_LOOK_SECONDS = 0.2


class JobWatch:
    def __init__(self, queue: JobQueue) -> None:
        self._queue, self.closed = queue, False
        self._sleepers: dict[asyncio.Event, tuple[int, int]] = {}
        self._task: asyncio.Task[None] | None = None

    async def changed(self, job_id: int, version: int, seconds: float) -> None:
        """Returns when the job is past `version`, the time is up, or the server stops."""
        if self.closed:
            return
        self._sleepers[alarm := asyncio.Event()] = job_id, version
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._look())
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(alarm.wait(), seconds)
        finally:
            del self._sleepers[alarm]

    def close(self) -> None:
        self.closed = True
        for alarm in self._sleepers:
            alarm.set()

    async def _look(self) -> None:
        while self._sleepers:
            with suppress(DatabaseError):
                watched = {job_id for job_id, _ in self._sleepers.values()}
                versions = await run_in_threadpool(self._queue.versions, watched)
                for alarm, (job_id, version) in self._sleepers.items():
                    if versions.get(job_id, version) > version:
                        alarm.set()
            await asyncio.sleep(_LOOK_SECONDS)
