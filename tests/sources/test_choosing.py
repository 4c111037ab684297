"""Which kernel or library call serves each M of a range."""

import numpy as np
import pytest
from oracle import assert_computes
from untimed import counted_launches

import metasched
from metasched import Database, Matmul, NotTunedError, Status
from metasched.baselines import library_version
from metasched.kinds.matmul.baselines import default_calls
from metasched.records import Measurement, Race, RaceEntry
from metasched.runtime.bundle import Bundle
from metasched.sources.choosing import parts_of

RANGE = Matmul(16, 56, 32, layout="nt", min_m=1)
LATER = Matmul(40, 56, 32, layout="nt", min_m=17)
# Milliseconds at M = 1, 2, 4, 8 and 16.
TIMES = {"library": (5, 5, 9, 9, 20), "small": (6, 6, 7, 8, 21), "large": (12, 12, 12, 10, 15)}


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def here(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def stored(here, tmp_path_factory):
    """A database, its bundle, and the names of their kernels."""
    folder, ids, names = tmp_path_factory.mktemp("ranges"), {}, {}
    with Database(folder / "tuning.db") as database:
        for workload, labels in [(RANGE, ["small", "large"]), (RANGE.at(1), ["one"]), (LATER, ["later"])]:
            for label, each in zip(labels, metasched.sample(workload, here, len(labels)), strict=True):
                timed, space = Measurement(Status.OK, 1e-6), each.space
                record = database.add_trial(
                    workload, here, space.name, each.decisions, timed, trace="", strategy=""
                )
                ids[label], names[label] = record.id, space.kernel_name(workload, each.decisions)
        entries = [
            RaceEntry(
                *(times[-1] / 1e3, None, 0.0, True, ids.get(label)),
                vendor=None if label in ids else default_calls(RANGE, here)[0],
                seconds_by_m={m: time / 1e3 for m, time in zip((1, 2, 4, 8), times, strict=False)},
            )
            for label, times in TIMES.items()
        ]
        database.add_race(RANGE, here, Race(tuple(entries), "race", 2, {"vendor": library_version(here)}))
        metasched.bundle(folder / "kernels.zip", [Matmul(40, 56, 32, layout="nt", min_m=1)], db=database)
    return {"database": folder / "tuning.db", "bundle": folder / "kernels.zip"}, names


def expected_label(m):
    """Between two raced M, a kernel runs only if it beat the library at both."""
    parts = {"one": [1], "small": range(4, 9), "large": [16], "later": range(17, 41)}
    return next((label for label, rows in parts.items() if m in rows), None)


def test_the_parts_of_a_range(here, stored):
    (tuned,) = Bundle(stored[0]["bundle"]).find(here, RANGE)
    parts = [(part.rows, part.call is None) for part in parts_of(tuned, here)]
    assert parts == [(range(1, 4), False), (range(4, 9), True), (range(9, 16), False), (range(16, 17), True)]


@pytest.mark.parametrize("source", ["database", "bundle"])
def test_every_m_gets_its_own_winner(here, stored, source):
    import torch

    db, names = stored[0][source], stored[1]
    x, weight = (torch.randint(-2, 3, each, device=here.kind).float() for each in [(40, 32), (56, 32)])
    with counted_launches(here.kind == "cuda") as launched:
        whole = metasched.load(Matmul(40, 56, 32, layout="nt", min_m=1), here, db)
        for m in range(1, 41):
            assert torch.equal(whole(x[:m], weight), x[:m] @ weight.T)
            assert launched == [names[label] for label in filter(None, [expected_label(m)])]
            launched.clear()
    for m in range(1, 41):
        assert torch.equal(metasched.matmul(x[:m], weight.T, db=db), x[:m] @ weight.T)
    served = {
        each.workload.m: each.kernel for each in metasched.coverage() if is_ours(each, here) and each.hits
    }
    assert served == {m: names.get(expected_label(m)) for m in range(1, 41)}

    assert metasched.load(RANGE, here, db, vendor=False).name == names["large"]
    assert_computes(metasched.load(RANGE, here, db))
    with pytest.raises(NotTunedError):
        metasched.load(Matmul(41, 56, 32, layout="nt", min_m=1), here, db)


def is_ours(row, here, lda=None):
    return (row.workload.n, row.workload.k, row.workload.lda) == (56, 32, lda) and here.kind in row.device


def test_a_row_pitch_does_not_defeat_a_range(here, stored):
    import torch

    from metasched.torch import TunedLinear

    layer = TunedLinear(32, 56, bias=False, device=here.kind)
    layer.db = str(stored[0]["bundle"])
    for length in (3, 7):
        hidden = torch.randn(5, length, 32, device=here.kind)
        with torch.no_grad():
            for _ in range(2):
                torch.testing.assert_close(layer(hidden[:, -1:]), hidden[:, -1:] @ layer.weight.T)
        (row,) = (each for each in metasched.coverage() if is_ours(each, here, lda=32 * length))
        assert (row.hits, row.misses, row.kernel) == (2, 0, stored[1]["small"])
    if here.kind == "cpu":
        rows, weight = np.ones((5, 2, 32), np.float32), np.ones((56, 32), np.float32)
        rows[:, 0] = 7
        for _ in range(2):
            assert (metasched.matmul(rows[:, -1], weight.T, db=layer.db) == 32).all()
