"""Records move between databases whole, once, and with the verdict that they earned."""

import csv
import gzip
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import run
from stored import FORMULA, H100, SEARCH, WORKLOAD, add, exported, fill, race, take

from metasched import Database, InputError, Status
from metasched.blame import after_retry
from metasched.database import Exported, Imported
from metasched.records import Measurement

pytest_plugins = ["postgres"]

FUZZING = settings(max_examples=100, derandomize=True, database=None, deadline=None)


@pytest.fixture
def source():
    with Database(":memory:") as database:
        yield fill(database)


@pytest.fixture(scope="module")
def text():
    with Database(":memory:") as database:
        return exported(fill(database))


@pytest.fixture
def database(any_db):
    with Database(any_db) as database:
        yield database


@pytest.fixture
def scratch():
    with Database(":memory:") as database:
        yield database


def test_everything_moves_once(source, database):
    text = exported(source)
    assert text.count("long IR") == 5000
    assert take(database, text) == Imported(trials=7, races=2, library_searches=2, unverified=1)
    assert take(database, text + text) == Imported(duplicates=22)
    assert exported(database) == text
    for query in (Database.trials, Database.best_records, Database.stats):
        assert query(database) == query(source)
    assert database.latest_race(WORKLOAD, H100) == source.latest_race(WORKLOAD, H100)
    assert database.library_search(WORKLOAD, H100, "13.1") == SEARCH
    assert database.best(WORKLOAD, H100).target.cache_bytes == H100.cache_bytes


def test_two_imports_at_once_double_nothing(text, database):
    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(lambda _: take(database, text).imported, range(4))) == 11
    assert exported(database) == text


def test_the_latest_race_stays_the_latest(text, database, scratch):
    own = add(database, 9, 9.0)
    newer = race(database, [(own, 8.0)], vendor=1.0)
    assert take(database, text).races == 2
    assert database.latest_race(WORKLOAD, H100) == newer

    take(scratch, text)
    seen = Database.races_added[WORKLOAD]
    assert take(scratch, exported(database)).races == 1
    assert scratch.best(WORKLOAD, H100).decisions == own.decisions
    assert Database.races_added[WORKLOAD] > seen  # so that `metasched.matmul` looks again


def test_a_backup_restores_what_was_pruned(source):
    text, best = exported(source), source.best_records()
    assert source.prune(1).trials == 3
    assert take(source, text) == Imported(trials=3, races=1, duplicates=7)
    assert source.best_records() == best


def test_what_is_not_believed_cannot_win(text, database):
    unsigned = "".join(line.rpartition(',"checksum"')[0] + "}\n" for line in text.splitlines())
    assert take(database, unsigned) == Imported(trials=7, unverified=5, left_out=4)
    assert take(database, text, trusted=False) == Imported(duplicates=7, left_out=4)
    assert database.best_records() == []
    assert take(database, text) == Imported(races=2, library_searches=2, updated=4, duplicates=3)
    assert exported(database) == text


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("together", [False, True])
def test_a_kernel_that_was_wrong_anywhere_is_wrong(order, together, source, scratch):
    texts = [exported(source)]
    source.disqualify(source.best(WORKLOAD, H100).id, Measurement(Status.WRONG_RESULT, error="flaky"))
    texts.append(exported(source))
    texts = [texts[index] for index in order]
    for text in ["".join(texts)] if together else texts:
        take(scratch, text)
    assert scratch.trials() == source.trials()
    assert scratch.best_records() == source.best_records()


TROUBLES = [
    Measurement(Status.TIMEOUT, error="no result within 0.005 s; --timeout (timeout=) allows more"),
    Measurement(Status.CRASH, error="the process was killed by SIGKILL"),
    Measurement(Status.RUN_ERROR, error="cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY"),
    Measurement(Status.BUILD_ERROR, error="linking failed: ld: cannot find -lm"),
]


def test_an_import_restores_what_a_later_run_took(text, scratch, database):
    take(scratch, text)
    take(database, text)
    best = database.best(WORKLOAD, H100)
    for trouble in TROUBLES:
        database.disqualify(best.id, trouble)
        assert take(scratch, exported(database)) == Imported(duplicates=11)  # the damage does not spread
        assert take(database, text, trusted=False).restored == 0
        assert take(database, text) == Imported(restored=1, duplicates=10)
        assert exported(database) == text


def test_a_restored_champion_leads_again(text, source):
    best = source.best(WORKLOAD, H100)
    source.disqualify(best.id, TROUBLES[0])
    race(source, [(source.best(WORKLOAD, H100), 4.0)], vendor=1.5)
    assert [take(source, text).restored for _ in range(2)] == [1, 0]
    assert source.best(WORKLOAD, H100) == best


@pytest.mark.parametrize(
    "fault",
    [
        Measurement(Status.WRONG_RESULT, error="flaky"),
        after_retry(*[Measurement(Status.CRASH, error="the process was killed by SIGSEGV")] * 2),
    ],
)
def test_no_import_revives_a_faulty_kernel(fault, text, source, scratch):
    take(scratch, text)
    best = source.best(WORKLOAD, H100)
    source.disqualify(best.id, fault)
    scratch.disqualify(best.id, TROUBLES[0])
    assert take(scratch, exported(source)).updated == 1
    assert take(scratch, text) == Imported(duplicates=11)
    assert scratch.trial(best.id).status is fault.status


def test_the_command_says_what_it_restored(text, db, tmp_path):
    (file := tmp_path / "earlier.jsonl").write_text(text)
    with Database(db) as database:
        take(database, text)
        database.disqualify(database.best(WORKLOAD, H100).id, TROUBLES[0])
    assert "10 already stored; 1 restored" in run("db", "import", file, "--db", db).stderr


def test_filters(source, tmp_path):
    def count(**filters):
        return source.export_records(tmp_path / "part.jsonl", overwrite=True, **filters)

    assert count(target="h100") == count(workload=WORKLOAD, target=H100) == Exported(3, 2, 2)
    assert count(status="failed") == Exported(2)
    assert count(m=3) == count(space="@space") == Exported(1)


def reserialised(line):
    """As jq leaves it: keys in another order, spaces, plain Unicode, and 2.0 as 2."""
    content = json.loads(line, parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
    return json.dumps(content, sort_keys=True, ensure_ascii=False)


SAVED_FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\n").rstrip(),
    "times in Z": lambda text: text.replace("+00:00", "Z"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "jq": lambda text: "\n".join(map(reserialised, text.splitlines())),
    "races first": lambda text: "\n".join(
        sorted(text.splitlines(), key=lambda line: '"race"' not in line[:30])
    ),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_give_the_same_records(form, text, scratch):
    assert take(scratch, SAVED_FORMS[form](text)).problems == []
    assert list(map(json.loads, exported(scratch).splitlines())) == list(map(json.loads, text.splitlines()))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"trace"', "", "not JSON"),
        ('"number":3', '"number":7', "damaged or edited"),
        ('"status":"timeout"', '"status":"fine"', "status must be one of"),
        ('"seconds":null', '"seconds":NaN', "seconds must be a number"),
        ('"cores":132', '"cores":9999999999', "target.cores must be at most"),
        ('"format":1', '"format":2', "newer release"),
        ('"space":"space"', '"space":' + "[" * 100_000, "too many levels"),
        ('"space":"space"', '"space":"' + "s" * (1 << 20), "longer than 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_line_is_named_and_costs_no_other(old, new, reason, text, scratch, monkeypatch):
    monkeypatch.setattr("metasched.database.transfer.files.MAX_LINE_CHARACTERS", 1 << 20)
    lines = text.splitlines(keepends=True)
    lines[2] = lines[2].replace(old, new)
    done = take(scratch, "".join(lines))
    assert (done.imported, done.damaged) == (10, 1)
    assert done.problems[0].startswith("line 3: ")
    assert reason in done.problems[0]


def test_a_line_that_needs_a_lost_one_is_named(text, scratch):
    lines = text.splitlines(keepends=True)
    done = take(scratch, "".join(line for line in lines[1:] if "long IR" not in line))
    assert [problem.split(": ")[0] for problem in done.problems] == ["line 4", "line 5", "line 7", "line 8"]
    assert "workload is defined neither" in done.problems[0]
    assert "a trial of this race" in done.problems[2]
    assert take(scratch, text).imported == 5


def test_a_compressed_file_that_is_cut_short_gives_what_it_has(text, scratch):
    done = take(scratch, gzip.compress(text.encode())[:-40])
    assert (done.trials, done.damaged) == (7, 1)
    assert "cannot be read from here on" in done.problems[0]


def test_other_files_are_refused(source, scratch, db):
    Database(db).close()
    with pytest.raises(InputError, match="is a database"):
        scratch.import_records(db)
    for content in (
        exported(source, format="csv"),
        json.dumps([{"id": 1}], indent=2),
        bytes(range(256)) * 999,
    ):
        with pytest.raises(InputError, match=r"no record that can be imported: line 1: .*db export"):
            take(scratch, content)
    for action in (scratch.import_records, scratch.export_records):
        with pytest.raises(
            InputError, match=r"^an export is a file, not a URL; the database goes after --db$"
        ):
            action("postgresql://user:secret@host/name")


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(exclude_categories=()))
    | st.sampled_from(
        ["\0", "\ud800", "x" * 99, 2**31, 2**63, 10**400, "0001-01-01T00:00+23:59", "function"]
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


def places(value):
    """Every (container, key) within."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_any_value_in_any_field_is_stored_or_named(text, database, monkeypatch):
    # The checksums would stop them all at the door.
    same = {"checksum": "same", "full_checksum": "same"}
    monkeypatch.setattr("metasched.database.transfer.lines._checksums", lambda *_: same)
    lines = [json.dumps(json.loads(line) | same) for line in text.splitlines()]
    take(database, "\n".join(lines))

    @FUZZING
    @given(st.randoms(use_true_random=True), JSON_VALUES)
    def check(chance, value):
        line = json.loads(chance.choice(lines))
        # A new one, so that it is not dropped as a duplicate.
        fresh = chance.randrange(10**6)
        line |= {
            "decisions": {"n": fresh},
            "library": str(fresh),
            "created_at": f"2020-01-01T00:00:00.{fresh}",
        }
        container, key = chance.choice(list(places(line)))
        container[key] = value
        done = take(database, f"{lines[0]}\n{json.dumps(line)}")
        assert done.imported + done.duplicates + done.damaged + done.updated in (1, 2)
        assert all(problem.startswith("line 2: ") for problem in done.problems)

    check()
    for found in (*database.trials(), *database.best_records(), *database.stats()):
        json.dumps(found.to_json())
    with Database(":memory:") as copy:
        assert take(copy, exported(database)).problems == []


def test_damaged_bytes_never_make_a_false_record(text, scratch):
    take(scratch, text)
    intact = text.encode()
    outside_ir = [*range(intact.index(b"long IR") + 20), *range(intact.rindex(b"long IR"), len(intact))]

    @FUZZING
    @given(st.sampled_from(outside_ir), st.integers(0, 50), st.binary(max_size=20))
    def check(start, length, damage):
        done = take(scratch, intact + intact[:start] + damage + intact[start + length :])
        assert done.trials == done.unverified
        assert done.races == done.library_searches == done.updated == 0

    best = scratch.best_records()
    check()
    assert scratch.best_records() == best


def test_text_stays_text_in_csv(source, tmp_path):
    assert source.export_records(tmp_path / "all.CSV") == Exported(7)
    with (tmp_path / "all.CSV").open(newline="", encoding="utf-8") as file:
        first, *_, last = rows = list(csv.DictReader(file))
    assert len(rows) == 7
    assert (first["m"], first["layout"], float(first["seconds"]), first["verified"]) == (
        "64",
        "nt",
        1e-6,
        "true",
    )
    assert (last["error"], last["space"], last["strategy"]) == (f"'{FORMULA}", "'@space", "' -2+3")
    assert json.loads(last["decisions"]) == {"a": -1}


def test_an_export_replaces_nothing_unasked_and_is_whole_or_absent(source, tmp_path, db, monkeypatch):
    (notes := tmp_path / "notes").write_text("mine")
    notes.chmod(0o600)
    Database(db).close()
    with pytest.raises(InputError, match="exists"):
        source.export_records(notes)
    for path, message in {db: "is a database", tmp_path: "is a folder", notes / "x": "cannot write"}.items():
        with pytest.raises(InputError, match=message):
            source.export_records(path, overwrite=True)
    with pytest.raises(InputError, match="unknown format"):
        source.export_records(tmp_path / "new", format="xlsx")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("metasched.database.transfer.exporting._entries_by_race", interrupt)
        for path in (notes, tmp_path / "new"):
            with pytest.raises(KeyboardInterrupt):
                source.export_records(path, overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes", "tuning.db"]
    assert notes.read_text() == "mine"

    source.export_records(notes, overwrite=True)
    source.export_records(tmp_path / "all.jsonl.gz")
    assert notes.read_bytes() == gzip.decompress((tmp_path / "all.jsonl.gz").read_bytes())
    assert (notes.read_text(), notes.stat().st_mode & 0o777) == (exported(source), 0o600)


def test_memory_does_not_grow_with_the_records(text, tmp_path, monkeypatch):
    for module in ("paging", "transfer.importing"):
        monkeypatch.setattr(f"metasched.database.{module}.PAGE", 20)
    line = json.loads(text.splitlines()[0]) | {"trace": "x" * 20_000}

    def peak(count):
        lines = (json.dumps(line | {"decisions": {"n": n}}) + "\n" for n in range(count))
        (file := tmp_path / f"{count}.jsonl").write_text("".join(lines))
        with Database(tmp_path / f"{count}.db") as database:
            tracemalloc.start()
            try:
                assert database.import_records(file, trusted=False).trials == count
                assert database.export_records(file, overwrite=True).trials == count
                assert sum(1 for _ in database.iter_trials()) == count
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    assert peak(600) < 1.5 * peak(60)
