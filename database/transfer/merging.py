"""Merges results from another database into this one, without duplicates."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace

import sqlalchemy as sa

from metasched.blame import disqualifies, is_build_fault, is_kernel_fault
from metasched.database import writes
from metasched.database.engines import insert_new, take_turn
from metasched.database.queries import LATEST_FIRST, entry_of, latest_race, race_of, search_of
from metasched.database.schema import race_entries, races, trials
from metasched.database.tasks import StoredTask, store_task
from metasched.database.transfer.lines import ADDED_FIELDS, Fields, moment
from metasched.records import Measurement, Race, Role, Status
from metasched.target import Target
from metasched.workload import Workload


@dataclass(eq=False)
class Owner:
    """A workload and target as a file names them."""

    workload: Workload
    target: Target
    task: StoredTask | None = None  # once their rows are known to be committed


@dataclass(frozen=True)
class Result:
    line: int
    kind: str
    owner: Owner
    fields: Fields
    believed: bool


@dataclass
class Merged:
    counts: Counter[str] = field(default_factory=Counter)  # by the names of `Imported`'s fields
    problems: list[tuple[int, str]] = field(default_factory=list)
    tasks: dict[Owner, StoredTask] = field(default_factory=dict)
    restored: defaultdict[Owner, set[int]] = field(default_factory=lambda: defaultdict(set))  # trials' ids


def merge(connection: sa.Connection, results: list[Result]) -> Merged:
    take_turn(connection)  # or two imports of one file could each add a race
    merged = Merged()
    for owner in dict.fromkeys(result.owner for result in results):
        merged.tasks[owner] = owner.task or store_task(connection, owner.workload, owner.target)
    _merge_trials(connection, [result for result in results if result.kind == "trial"], merged)
    for result in results:
        if result.kind == "race":
            _merge_race(connection, result, merged)
        elif result.kind == "library_search":
            _merge_library_search(connection, result, merged)
    for owner, trial_ids in merged.restored.items():
        _reinstate_champion(connection, merged.tasks[owner], trial_ids)
    return merged


def _reinstate_champion(connection: sa.Connection, task: StoredTask, restored: set[int]) -> None:
    """A slower kernel may have won a race that a restored one missed. Then its own last race leads again."""
    query = sa.select(races.c.id).join(race_entries).where(race_entries.c.trial_id.in_(restored))
    race_id = connection.scalar(query.order_by(*LATEST_FIRST).limit(1))
    if race_id is None or (latest := latest_race(connection, task)) is None:
        return
    earlier = race_of(connection, race_id)
    champion, successor = earlier.fastest(Role.GENERATED), latest.fastest(Role.GENERATED)
    if not champion or champion.trial_id not in restored:
        return
    if not successor or (earlier.timing is latest.timing and champion.seconds < successor.seconds):
        writes.NewRace(task.workload, task.target, earlier)(connection)


def _trial_row(result: Result) -> writes.Row:
    fields = result.fields
    row = writes.trial_columns(fields["space"], fields["decisions"], fields["trace"], fields["strategy"])
    measurement = Measurement(Status(fields["status"]), fields["seconds"], fields["error"], fields["method"])
    row |= writes.outcome_columns(measurement, verified=result.believed and fields["verified"])
    return row | {"versions": fields["versions"], "created_at": moment(fields["created_at"])}


def _weight(row: writes.Row) -> int:
    """How much an outcome says about its kernel. Of two outcomes, the weightier is kept."""
    outcome = Measurement(Status(row["status"]), error=row["error"])
    if outcome.status is Status.WRONG_RESULT:
        return 5
    if disqualifies(outcome):
        return 4
    if row["verified"] or is_kernel_fault(outcome):
        return 3  # a pass and a single crash do not overrule each other
    if is_build_fault(outcome):
        return 2
    # A claim from elsewhere says more than a run's limit or a machine's trouble.
    return int(outcome.status is Status.OK)


def _stored(connection: sa.Connection, task: StoredTask, keys: list[str]) -> dict[str, writes.Row]:
    columns = trials.c.kernel_key, trials.c.id, trials.c.status, trials.c.verified, trials.c.error
    query = sa.select(*columns).where(task.owns(trials), trials.c.kernel_key.in_(keys))
    return {row.kernel_key: row._asdict() for row in connection.execute(query)}


def _merge_trials(connection: sa.Connection, results: list[Result], merged: Merged) -> None:
    rows: list[writes.Row] = [_trial_row(result) | merged.tasks[result.owner].ids for result in results]
    keys = defaultdict(list)
    for result, row in zip(results, rows, strict=True):
        keys[result.owner].append(row["kernel_key"])
    known = {
        (merged.tasks[owner].workload_id, merged.tasks[owner].target_id, key): stored
        for owner, own_keys in keys.items()
        for key, stored in _stored(connection, merged.tasks[owner], own_keys).items()
    }
    new = []
    for result, row in zip(results, rows, strict=True):
        stored = known.setdefault((row["workload_id"], row["target_id"], row["kernel_key"]), row)
        if stored is row:
            new.append(row)
        elif result.believed and _weight(row) > _weight(stored):
            unchanged = trials.c.status == stored["status"]  # a search may have judged it since it was read
            restored = row["status"] == Status.OK and stored["status"] != Status.OK
            stored |= (outcome := {name: row[name] for name in writes.OUTCOME})
            if "id" in stored:  # or else it is among the new ones
                writes.set_outcome(connection, stored["id"], outcome, unchanged)
                if restored:
                    merged.restored[result.owner].add(stored["id"])
            merged.counts["restored" if restored else "updated"] += 1
        else:
            merged.counts["duplicates"] += 1
    if new:
        connection.execute(insert_new(connection, trials), new)
    merged.counts["trials"] += len(new)
    merged.counts["unverified"] += sum(row["status"] == Status.OK and not row["verified"] for row in new)


def _merge_race(connection: sa.Connection, result: Result, merged: Merged) -> None:
    task, fields = merged.tasks[result.owner], result.fields
    if writes.has_race(connection, task, when := moment(fields["created_at"])):
        merged.counts["duplicates"] += 1
        return
    keys = [entry["kernel_key"] for entry in fields["entries"] if entry["kernel_key"] is not None]
    ids = {key: stored["id"] for key, stored in _stored(connection, task, keys).items()}
    if ids.keys() != set(keys):
        # Without one of its entries it might name the wrong winner.
        merged.problems.append(
            (result.line, "a trial of this race is neither in the file nor in the database")
        )
        return
    entries = tuple(
        entry_of(
            SimpleNamespace(**dict.fromkeys(ADDED_FIELDS) | entry, trial_id=ids.get(entry["kernel_key"]))
        )
        for entry in fields["entries"]
    )
    writes.insert_race(
        connection, task, Race(entries, fields["method"], fields["trials"], fields["versions"]), when
    )
    merged.counts["races"] += 1


def _merge_library_search(connection: sa.Connection, result: Result, merged: Merged) -> None:
    task, fields = merged.tasks[result.owner], result.fields
    search, when = search_of(SimpleNamespace(**fields)), moment(fields["created_at"])
    is_new = writes.add_library_search(connection, task, fields["library"], search, when)
    merged.counts["library_searches" if is_new else "duplicates"] += 1
