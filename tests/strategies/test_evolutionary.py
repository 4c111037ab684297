"""The guided search on real Hopper spaces, with times from a formula that the model has to discover."""

import math
import random
import statistics
from dataclasses import replace

import numpy as np
import pytest
import tir_functions
from planted import Planted

from metasched import Database, InputError, LifecycleError, Matmul, Status
from metasched.records import Measurement, Timing
from metasched.spaces import SPACES
from metasched.spaces.base import read_decisions
from metasched.strategies import Evolutionary, Observation, ReplayTrace, TuneContext
from metasched.strategies.cost_model import CostModel, prior_path, shipped_prior
from metasched.strategies.features import kernel_features
from metasched.strategies.genomes import Breeder
from metasched.strategies.trees import Trees, feature_matrix, import_xgboost
from metasched.target import generic_gpu
from metasched.tuning.history import history as history_of
from metasched.tuning.options import SearchOptions
from metasched.tuning.task import TuningTask
from metasched.workload import as_workload

HOPPER = generic_gpu("sm_90a")
WORKLOAD = Matmul(3072, 3072, 2048, dtype="bf16", layout="nt")
NEIGHBOUR = replace(WORKLOAD, k=2560)


def flaws(decisions):
    """Preferences that neither the sampling weights nor the prior share."""
    return (
        (decisions["pdl"] != 0)
        + (decisions["stream_input"] != 1)
        + (decisions["l2_promotion"] != 256)
        + (decisions["group"] > 2)
    )


def seconds_of(decisions):
    return 1.5 ** flaws(decisions)


@pytest.fixture(scope="module")
def context():
    return TuneContext.create(WORKLOAD, HOPPER, ["hopper"])


def search(strategy, context, trials, timer=seconds_of, batch=16):
    strategy.initialize(context)
    strategy.pre_tuning(trials, batch)
    found = []
    while (candidates := strategy.generate_measure_candidates()) is not None:
        times = [timer(candidate.decisions) for candidate in candidates]
        strategy.notify_runner_results(
            candidates, [Measurement(Status.OK if t else Status.CRASH, t) for t in times]
        )
        found += candidates
    strategy.post_tuning()
    return found


def mean_flaws(candidates):
    return statistics.mean(flaws(candidate.decisions) for candidate in candidates)


def test_it_learns_what_random_search_keeps_missing(context):
    guided, blind = (search(kind(), context, 80) for kind in (Evolutionary, ReplayTrace))
    assert len({candidate.key for candidate in guided}) == 80
    assert all(read_decisions(candidate.schedule) == candidate.decisions for candidate in guided)
    assert mean_flaws(guided[-16:]) < mean_flaws(blind[-16:]) - 1.2


def test_a_seed_gives_the_same_search_with_any_threads(context):
    first, second, other = (
        search(Evolutionary(), replace(context, **change), 32) for change in ({}, {"threads": 3}, {"seed": 1})
    )
    assert first == second != other


def test_other_shapes_guide_and_seed_the_first_batch(context):
    trials = search(ReplayTrace(), TuneContext.create(NEIGHBOUR, HOPPER, ["hopper"]), 120)
    history = [
        Observation(NEIGHBOUR, each.space, each.decisions, seconds_of(each.decisions)) for each in trials
    ]
    informed, ignorant = (
        search(Evolutionary(), replace(context, history=known), 16) for known in (history, ())
    )
    assert mean_flaws(informed) < mean_flaws(ignorant) - 1
    breeder, best = Breeder(context), min(history, key=lambda each: each.seconds)
    assert breeder.key(breeder.nearest(best.space, best.decisions)) in [each.key for each in informed[:3]]


def test_it_stops_when_nothing_improves_and_stays_stopped(context):
    strategy = Evolutionary(patience=20)
    found = search(strategy, context, 500, timer=lambda _: 1.0, batch=8)
    assert (len(found), strategy.converged) == (24, True)
    history = [Observation(WORKLOAD, each.space, each.decisions, 1.0) for each in found]
    assert search(strategy.clone(), replace(context, history=history), 500) == []


def test_it_steers_away_from_failures(context):
    found = search(
        Evolutionary(), context, 64, timer=lambda decisions: None if decisions["l2_promotion"] == 128 else 1.0
    )
    assert sum(each.decisions["l2_promotion"] == 128 for each in found[-32:]) <= 4


def test_it_uses_up_a_small_space_with_no_prior(cpu):
    small = TuneContext.create(Matmul(2, 2, 2), cpu)
    guided, blind = (
        {each.key for each in search(kind(), small, 500, lambda _: 1.0)}
        for kind in (Evolutionary, ReplayTrace)
    )
    assert guided == blind


def test_postprocessors_and_lifecycle_apply(context):
    picky = replace(
        context, postprocessors=[*context.postprocessors, lambda each: each.decisions["pdl"] == 2]
    )
    assert [each.decisions["pdl"] for each in search(Evolutionary(), picky, 16)] == [2] * 16
    with pytest.raises(LifecycleError):
        Evolutionary().generate_measure_candidates()
    with pytest.raises(InputError, match="exploration"):
        Evolutionary(exploration=2)


def test_offspring_stay_inside_the_space(context):
    breeder, chance = Breeder(context), random.Random(0)
    for _ in range(200):
        mother, father = breeder.draw(chance), breeder.draw(chance)
        mutant = breeder.mutate(mother, chance)
        assert mutant != mother
        for child in (mutant, breeder.cross(mother, father, chance)):
            choices = breeder.design(child).sketch.choices.values()
            assert all(value in allowed for value, allowed in zip(child.values, choices, strict=True))


def test_the_shipped_prior_knows_every_feature_of_a_hopper_kernel(context):
    """A feature that is renamed without training the prior again would silently count for nothing."""
    (candidate,) = search(ReplayTrace(), context, 1)
    row, prior = (
        kernel_features(WORKLOAD, HOPPER, SPACES["hopper"], candidate.decisions),
        shipped_prior("sm_90a"),
    )
    assert row.keys() <= set(prior.names)
    assert math.isfinite(CostModel(HOPPER, prior).predict([row])[0])


def test_it_is_the_default_where_it_has_a_prior_and_then_fills_a_count_of_trials(cpu):
    def chosen(target, builders=1, workload=WORKLOAD, **options):
        strategy, batch = SearchOptions.checked(**options).strategy_for(workload, target, builders)
        return strategy.name, getattr(strategy, "patience", None), batch

    assert chosen(HOPPER, trials=500) == chosen(HOPPER, strategy="auto") == ("evolutionary", None, 16)
    assert (
        chosen(HOPPER, time="3m") == chosen(HOPPER, 40, strategy="evolutionary") == ("evolutionary", 96, 16)
    )
    assert chosen(HOPPER, 14, time="10s") == ("evolutionary", 96, 28)
    assert chosen(HOPPER, 40) == chosen(HOPPER, trials_per_iter=40) == ("evolutionary", None, 40)
    assert {
        chosen(cpu),
        chosen(generic_gpu("sm_80")),
        chosen(HOPPER, strategy="replay-trace"),
        chosen(HOPPER, spaces=[Planted()]),
        chosen(HOPPER, workload=as_workload(tir_functions.matmul())),
    } == {("replay-trace", None, 64)}


def test_stored_decisions_that_this_release_does_not_know_teach_nothing(context):
    (candidate,) = search(ReplayTrace(), context, 1)
    with Database(":memory:") as database:
        for decisions in (candidate.decisions, {**candidate.decisions, "later": 1}, {"swap": 0}):
            timed = Measurement(Status.OK, 1e-5, method=Timing.IN_CONTEXT.phrase)
            database.add_trial(WORKLOAD, HOPPER, "hopper", decisions, timed, trace="", strategy="test")
        learnt = history_of(TuningTask(WORKLOAD, HOPPER, database, None, None, {}))
    assert [each.decisions for each in learnt] == [candidate.decisions]
    assert len(search(Evolutionary(), replace(context, history=learnt), 4)) == 4


def test_trees_predict_what_xgboost_does_and_add_up(tmp_path):
    xgboost, chance, models, expected = import_xgboost(), random.Random(0), [], 0
    rows = [{name: chance.random() for name in "abcd" if chance.random() < 0.8} for _ in range(300)]
    for names in (["a", "c", "d"], ["b", "c"]):
        matrix = feature_matrix(rows, names)
        data = xgboost.DMatrix(matrix, np.nan_to_num(matrix, nan=2).prod(axis=1))
        booster = xgboost.train({"base_score": 0.0, "nthread": 1}, data, 10)
        models.append(Trees.of(names, booster))
        expected += booster.inplace_predict(matrix)
    models[0].plus(models[1]).save(tmp_path / "trees")
    np.testing.assert_allclose(Trees.load(tmp_path / "trees").predict(rows), expected, atol=1e-5)


def test_a_refinement_for_one_space_changes_its_kernels_alone(context):
    general, shipped = Trees.load(prior_path("sm_90a")), shipped_prior("sm_90a")
    float32 = TuneContext.create(Matmul(900, 1100, 700, layout="nt"), HOPPER, ["fma"])
    for drawn, refined in ((context, False), (float32, True)):
        candidates = search(ReplayTrace(), drawn, 8, timer=lambda _: 1.0)
        rows = [kernel_features(drawn.workload, HOPPER, each.space, each.decisions) for each in candidates]
        assert np.allclose(shipped.predict(rows), general.predict(rows), atol=1e-6) != refined
        assert all(row.keys() <= set(shipped.names) for row in rows)


def test_trees_can_be_confined_to_rows_with_a_feature():
    trees = Trees.load(prior_path("sm_90a"))
    chance = random.Random(0)
    rows = [{name: chance.uniform(0, 4) for name in trees.names if name != "fma"} for _ in range(20)]
    marked = [row | {"fma": 1} for row in rows]
    confined = trees.only_with("fma")
    np.testing.assert_array_equal(confined.predict(marked), trees.predict(marked))
    assert trees.predict(rows).all() and not confined.predict(rows).any()


def test_a_first_batch_tries_both_ways_to_cut_few_tiles_through_the_workspace():
    """At such sizes they measure within a few percent of each other."""
    few = TuneContext.create(Matmul(768, 896, 12288, dtype="bf16", layout="nt"), HOPPER, ["hopper"])
    batch = search(Evolutionary(exploration=0), few, 28, timer=lambda _: 1.0, batch=28)
    for name, off in (("global_split", 1), ("stream_k", 0)):
        assert any(each.decisions[name] > off for each in batch), name
