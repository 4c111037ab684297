"""`GroupedMatmul` and `Experts` as values."""

import json
import pickle

import numpy as np
import pytest

import metasched
from metasched import Experts, GroupedMatmul, InputError
from metasched.kinds.grouped.routings import timed_routings
from metasched.workload import workload_from_description

LAYER = (16, 256, 128, 8, 2)
VARIANTS = [
    GroupedMatmul(8, 16, 32, 3),
    GroupedMatmul(8, 16, 32, 3, "bf16", "f32", "tn", min_m=2),
    GroupedMatmul(8, 16, 32, 3, routing=[0, 5, 1]),
    GroupedMatmul(8, 16, 32, 3, routing=[0, 5, 2]),
    *(GroupedMatmul(8, 16, 32, 3, "fp8", scaling=each) for each in (None, "row", "block")),
    Experts(*LAYER),
    Experts(*LAYER, routing="skew:1.2"),
    Experts(*LAYER, routing="skew:0.12"),
    Experts(*LAYER, "bf16", "gpt-oss", interleaved=True, bias=True, weights="mxfp4"),
    Experts(*LAYER, activation="clamped_silu(1.5,12)"),
    Experts(*LAYER, activation="clamped_silu(1.51,2)"),
    Experts(*LAYER, activation="clamped_silu(1.51,2,0)"),
    Experts(*LAYER, "bf16", weights="fp8:b128", scaling="block"),
]


def test_descriptions_and_symbols():
    for each in VARIANTS:
        stored = json.loads(json.dumps(each.describe(defaults=False)))
        assert workload_from_description(stored) == pickle.loads(pickle.dumps(each)) == each
        assert eval(repr(each)) == each and each.symbol.isidentifier()
    assert len({each.symbol for each in VARIANTS}) == len({str(each) for each in VARIANTS}) == len(VARIANTS)
    assert Experts(*LAYER, np.float32, "Swish", routing="skew:0") == Experts(*LAYER)
    assert GroupedMatmul(8, 16, 32, 3, routing="0 5 1") == GroupedMatmul(
        8, 16, 32, 3, routing=np.array([0, 5, 1])
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Experts(1, 8, 8, 4, 5), "top_k must be at most 4"),
        (lambda: Experts(*LAYER, activation="relu"), "unknown activation"),
        (lambda: Experts(*LAYER, activation="clamped_silu(0,7)"), "two positive numbers"),
        (lambda: Experts(*LAYER, activation="clamped_silu(1,7,2)"), "to add nothing to up"),
        (lambda: Experts(*LAYER, layout="tn"), "layout nt or nn"),
        (lambda: Experts(*LAYER, bias="yes"), "True or False"),
        (lambda: Experts(*LAYER, weights="int8"), "need dtype f16 or bf16"),
        (lambda: Experts(1, 72, 64, 4, 2, "f16", weights="int8"), "down needs a multiple of 16 rows"),
        (lambda: Experts(1, 64, 48, 4, 2, "f16", weights="mxfp4"), "multiple of 32"),
        (lambda: Experts(*LAYER, routing=[1, 2]), "one count for each of 8"),
        (lambda: Experts(*LAYER, routing=[9] + [0] * 7), "at least 2"),
        (lambda: Experts(*LAYER, routing="zipf"), "unknown routing"),
        (lambda: Experts(range(1, 9, 2), *LAYER[1:]), "steps of 1"),
        (lambda: GroupedMatmul(8, 8, 8, 0), "groups must be at least 1"),
        (lambda: GroupedMatmul(8, 8, 8, 2, "fp8", layout="nn"), "fp8 inputs need layout nt"),
        (lambda: Experts(*LAYER, "fp8"), "not float8"),
        (lambda: GroupedMatmul(8, 8, 8, 2, scaling="row"), "needs dtype fp8, or fp8 weights"),
        (lambda: metasched.backward(Experts(*LAYER)), "no backward pass"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_ranges():
    whole = Experts(range(1, 257), *LAYER[1:])
    assert whole == Experts(256, *LAYER[1:], min_tokens=1)
    parts = metasched.buckets(whole)
    assert [each.rows for each in parts] == [range(1, 17), range(17, 65), range(65, 257)]
    assert all(each.is_part_of(whole) and not whole.is_part_of(each) for each in parts)
    assert parts[0].special_cases == (whole.at(1),) and not whole.at(300).is_part_of(whole)


def test_empty_groups_move_no_bytes():
    one, many = (Experts(tokens, 256, 128, 64, 4) for tokens in (1, 4096))
    expert = 3 * 256 * 128 * 4
    assert 4 * expert < one.bytes_moved < 4.01 * expert and many.bytes_moved > 64 * expert


@pytest.mark.parametrize(
    ("routing", "shares"),
    [("uniform", [0.5] * 4), ("skew:1", [0.96, 0.48, 0.32, 0.24]), ([90, 0, 4, 6], [1, 0.6, 0.4, 0])],
)
def test_timed_routings_follow_the_option(routing, shares):
    routings = timed_routings(Experts(4000, 8, 8, 4, 2, routing=routing))
    assert len({each.tobytes() for each in routings}) == len(routings) > 1
    for ids in routings:
        assert (ids[:, 0] != ids[:, 1]).all()
        assert sorted(np.bincount(ids.ravel(), minlength=4) / 4000)[::-1] == pytest.approx(shares, abs=0.03)


def test_what_has_no_kernels_is_refused_before_a_database_is_made(tmp_path):
    with pytest.raises(InputError, match=r"only for .* or scaling=block with weights=fp8:b128"):
        metasched.tune(Experts(*LAYER, "bf16", weights="int8", scaling="row"), "cpu", db=tmp_path / "new.db")
    assert not list(tmp_path.iterdir())
