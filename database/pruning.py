"""Deletes all but the best trials of each workload and target."""

from dataclasses import dataclass
from functools import partial

import sqlalchemy as sa

from metasched.database.connection import Connections
from metasched.database.engines import take_turn
from metasched.database.queries import BY_TIMING, PAGE, latest_race, latest_race_id
from metasched.database.schema import race_entries, races, trials
from metasched.database.tasks import Conditions, StoredTask, find_tasks
from metasched.records import Status


@dataclass(frozen=True)
class Pruned:
    kept: int  # trials
    trials: int  # deleted
    races: int  # deleted


def prune(connections: Connections, where: Conditions, keep: int, dry_run: bool) -> Pruned:
    """A transaction for each workload and target, so that searches can go on meanwhile."""
    run = connections.read if dry_run else connections.write
    parts = [
        run(partial(_prune, task=task, keep=keep, dry_run=dry_run))
        for task in connections.read(partial(find_tasks, where=where))
    ]
    total = Pruned(*(sum(getattr(part, name) for part in parts) for name in ("kept", "trials", "races")))
    if total.trials and not dry_run:
        connections.tidy(shrink=True)
    return total


def _ranked(connection: sa.Connection, task: StoredTask) -> list[int]:
    """The latest race's kernels in its order, other checked ones by time, the unverified, the failures."""
    race = latest_race(connection, task)
    entries = sorted(race.entries if race else (), key=lambda entry: entry.seconds)
    order = (
        trials.c.status != Status.OK.value,
        trials.c.verified.desc(),
        BY_TIMING,
        trials.c.seconds.nulls_last(),
    )
    others = connection.scalars(sa.select(trials.c.id).where(task.owns(trials)).order_by(*order, trials.c.id))
    return list(
        dict.fromkeys([*(entry.trial_id for entry in entries if entry.trial_id is not None), *others])
    )


def _prune(connection: sa.Connection, task: StoredTask, keep: int, dry_run: bool) -> Pruned:
    if not dry_run:
        take_turn(connection)  # no race may choose another best meanwhile
    ranked = _ranked(connection, task)
    if not (doomed := set(ranked[keep:])):
        return Pruned(len(ranked), 0, 0)
    columns = race_entries.c.id, race_entries.c.race_id, race_entries.c.trial_id
    entries = connection.execute(sa.select(*columns).join(races).where(task.owns(races))).all()
    # The latest race keeps its winner, and loses only entries. An older one might get a false winner.
    old_races = {entry.race_id for entry in entries if entry.trial_id in doomed}
    old_races -= {latest_race_id(connection, task)}
    old_entries = {entry.id for entry in entries if entry.trial_id in doomed or entry.race_id in old_races}
    if not dry_run:
        for table, ids in ((race_entries, old_entries), (races, old_races), (trials, doomed)):
            _delete(connection, table, sorted(ids))
    return Pruned(keep, len(doomed), len(old_races))


def _delete(connection: sa.Connection, table: sa.Table, ids: list[int]) -> None:
    for start in range(0, len(ids), PAGE):
        connection.execute(table.delete().where(table.c.id.in_(ids[start : start + PAGE])))
