"""Real runs that are interrupted, killed, short of disk, or long."""

import json
import os
import random
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from folders import ROOT, SUPPORT
from planted import Copies
from processes import children_of, command_of, descendants_of, kill_all, survivors, wait_for

import metasched
from metasched import Database, Status

STOPPABLE = [sys.executable, str(SUPPORT / "stoppable.py")]
TUNE = ["tune", "12x10x14", "--target", "cpu"]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def on_one_core():
    """So that a run has one builder, on any machine."""
    os.sched_setaffinity(0, [random.choice(sorted(os.sched_getaffinity(0)))])


def reported_ids(text):
    return [int(found) for found in re.findall(r"\(id (\d+),", text)]


def stored_trials(db):
    with Database(db) as database:
        return database.trials()


def seconds_waiting_for_a_core(pid):
    statistics = Path(f"/proc/{pid}/schedstat")
    return int(statistics.read_text().split()[1]) / 1e9 if statistics.exists() else 0


def runs_a_kernel(pid):
    runners = [child for child in children_of(pid) if "Runner" in command_of(child)]
    return any(
        re.search(r"metasched-worker-\S+\.(so|ll)", Path(f"/proc/{r}/maps").read_text()) for r in runners
    )


@pytest.mark.parametrize("phase", ["sampling", "building", "measuring"])
def test_ctrl_c(phase, db, scratch, tmp_path):
    (log := tmp_path / "log").touch()
    command = [*STOPPABLE, phase, tmp_path, *TUNE, "--trials", "4000", "--timeout", "600", "--db", db]
    with (
        log.open("a") as stderr,
        subprocess.Popen(
            [*command, "--trials-per-iter", "3"],
            stderr=stderr,
            start_new_session=True,
            preexec_fn=on_one_core,
        ) as process,
    ):
        try:
            wait_for(lambda: reported_ids(log.read_text()), 300)
            (tmp_path / "hang").touch()
            wait_for((tmp_path / "hanging").exists)
            if phase == "measuring":
                wait_for(lambda: runs_a_kernel(process.pid))
            workers = descendants_of(process.pid)
            start = time.monotonic() - seconds_waiting_for_a_core(process.pid)
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
            wait_for(lambda: os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT), 60)
            # Time that a busy machine kept it waiting does not count.
            elapsed = time.monotonic() - seconds_waiting_for_a_core(process.pid) - start
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in log.read_text()) == (130, False)
    assert elapsed < 2
    assert len(workers) >= 2
    assert not survivors(workers, patience=1)
    assert not list(scratch.iterdir())
    kept = stored_trials(db)
    assert set(reported_ids(log.read_text())) <= {record.id for record in kept}
    assert {record.status for record in kept} == {Status.OK}
    with Database(db) as database:
        assert [best.provisional for best in database.best_records()] == [True]


def test_twenty_kills_lose_nothing_and_leave_nothing(db, scratch, tmp_path):
    """Half come while a run starts up and half among its trials. Every fifth takes the workers too."""
    chance, log, kept = random.Random(7), tmp_path / "log", []
    log.touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    with subprocess.Popen(STOPPABLE, **pipes) as forks:

        def start(trials):
            print(
                json.dumps([str(log), *TUNE, "--trials", str(trials), "--db", db]),
                file=forks.stdin,
                flush=True,
            )
            return int(forks.stdout.readline())

        start_up = 1.0
        for kill in range(20):
            run, began, reported = start(4000), time.monotonic(), reported_ids(log.read_text())
            try:
                if kill % 2:
                    wait_for(lambda before=reported: reported_ids(log.read_text()) != before, 300)
                    start_up = time.monotonic() - began
                time.sleep(chance.uniform(0, 0.5) if kill % 2 else start_up * chance.random() ** 2)
            finally:
                os.kill(run, signal.SIGSTOP)
                workers, with_workers = descendants_of(run), kill % 5 == 2
                kill_all({run, *(workers if with_workers else ())})
            assert int(forks.stdout.readline()) == -signal.SIGKILL, log.read_text()
            assert not survivors(workers, patience=60)
            if kill % 2 and not with_workers:
                assert not list(scratch.iterdir())
                before, kept = kept, stored_trials(db)
                assert kept[: len(before)] == before

        total = len(stored_trials(db)) + 2
        start(total)
        assert int(forks.stdout.readline()) == 0, log.read_text()

    trials, reported = stored_trials(db), reported_ids(log.read_text())
    assert len(set(reported)) == len(reported) >= 10
    assert set(reported) <= {record.id for record in trials}
    assert len({record.decisions["copy"] for record in trials}) == len(trials) == total
    assert {record.status for record in trials} == {Status.OK}
    assert not list(scratch.iterdir())
    assert "Traceback" not in log.read_text()


def test_an_endless_kernel_dies_with_its_parent(db, scratch, tmp_path):
    (tmp_path / "hang").touch()
    command = [*STOPPABLE, "measuring", tmp_path, *TUNE, "--trials", "1", "--timeout", "600", "--db", db]
    with subprocess.Popen(command, preexec_fn=on_one_core) as process:
        try:
            wait_for(lambda: runs_a_kernel(process.pid), 300)
            workers = descendants_of(process.pid)
        finally:
            process.kill()
    assert not survivors(workers)
    assert not list(scratch.iterdir())


SHORT_OF_DISK = """
import os, subprocess, sys
sys.modules["torch"] = None
from contextlib import suppress
from pathlib import Path
import metasched

def fill(folder):
    with suppress(OSError), open(Path(folder, "filling"), "wb", buffering=0) as file:
        while True:
            file.write(bytes(512))

cache, scratch, db = os.environ["METASCHED_CACHE"], os.environ["TMPDIR"], sys.argv[1]
for folder in cache, scratch:
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", folder], check=True)
workload = metasched.Matmul(12, 10, 14)
with metasched.Tuner("cpu", db) as tuner:
    fill(cache)
    print(tuner.tune(workload, trials=1).trials, os.listdir(f"{cache}/kernels"))
    subprocess.run(["mount", "-o", "remount,ro,bind", cache], check=True)
    print(tuner.tune(workload, trials=2).trials)
    fill(scratch)
    try:
        tuner.tune(workload, trials=3)
    except metasched.TuningError as error:
        print(error)
"""


def test_a_full_or_read_only_cache_is_harmless_and_a_full_disk_is_no_kernels_fault(db, scratch, tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run(" ".join([*private, "mount -t tmpfs none", str(scratch)]), shell=True).returncode:
        pytest.skip("this user may not mount a small disk")
    (cache := tmp_path / "cache").mkdir()
    done = subprocess.run(
        [*private, sys.executable, "-c", SHORT_OF_DISK, db],
        capture_output=True,
        text=True,
        env=os.environ | {"METASCHED_CACHE": str(cache)},
        preexec_fn=on_one_core,
        timeout=300,
    )
    expected = ["1 []", "2", f"no space is left in {scratch}; free some, or set TMPDIR"]
    assert done.stdout.splitlines() == expected, done.stderr
    assert [record.status for record in stored_trials(db)] == [Status.OK] * 2


def test_memory_and_open_files_stay_flat(cpu, db, monkeypatch):
    """benchmarks/memory.py runs 2,000 trials."""
    sizes = runpy.run_path(ROOT / "benchmarks" / "memory.py")["private_mebibytes"]
    monkeypatch.setattr("metasched.measure.pools.usable_cpus", lambda: 1)
    others, seen = children_of(os.getpid()), {}

    def look(progress):
        if progress.trial and progress.trials in (48, 112):
            pids = [os.getpid(), *sorted(children_of(os.getpid()) - others)]
            kernels = sum(Path(f"/proc/{pid}/maps").read_text().count("metasched-worker-") for pid in pids)
            seen[progress.trials] = (
                sizes(),
                pids,
                kernels,
                [len(os.listdir(f"/proc/{p}/fd")) for p in pids[1:]],
            )

    options = {"trials_per_iter": 8, "threads": 1, "spaces": [Copies(4000)], "progress": look}
    metasched.tune(metasched.Matmul(64, 64, 16), cpu, trials=112, db=db, **options)
    (early, *held_early), (late, *held_late) = seen[48], seen[112]
    assert held_early == held_late
    assert min(early.values()) > 10
    assert {role: late[role] - early[role] for role in early if late[role] - early[role] > 3} == {}
