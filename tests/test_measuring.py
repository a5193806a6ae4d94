"""The benchmark and the experiments on speed read their measurements as they say they do."""

import json
import math

import pytest

from experiments._growth import covered
from experiments.benchmark import levels, report, runner, targets
from experiments.benchmark.results import Run


def run(method, errors, step=1.0, seed=0, stopped=False, unconverged=False):
    times = [step * (1 + index) for index in range(len(errors))]
    return Run("20x5", method, seed, "warm", times, {"error": errors}, stopped, 2**28, unconverged)


def target(runs, goal):
    (found,) = (one for one in targets.speed_targets(runs) if one.goal == goal)
    return found


def test_the_unluckier_method_reaches_the_common_error():
    runs = [run("ours", [0.9, 0.21, 0.2]), run("jax_pcd", [0.9, 0.2, 0.3, 0.15, 0.1])]
    race = target(runs, "common error")
    assert [race.ours[0].time, race.rival[0].time, race.ratio] == [2, 4, 2]
    assert not target(runs, "near best").met


def test_a_rival_that_ends_short_of_near_best_counts_as_arriving_at_its_end():
    runs = [run("ours", [0.9, 0.1], step=5), run("jax_pcd", [0.9, 0.2])]
    race = target(runs, "near best")
    assert (race.ratio, race.met) == (0.2, False)


def test_only_tables_that_both_methods_fitted_are_compared():
    runs = [run("ours", [0.9, 0.1]), run("ours", [0.1], seed=1), run("jax_pcd", [0.9, 0.1])]
    assert len(target(runs, "common error").ours) == 1


def test_a_fit_that_diverges_neither_sets_the_common_error_nor_reaches_it():
    runs = [run("ours", [0.9, math.inf]), run("jax_pcd", [0.9, 0.1])]
    race = target(runs, "common error")
    assert race.rival[0].level == pytest.approx(levels.MARGIN * 0.1)
    assert not race.met
    assert json.loads(report.as_json(runs))["targets"][0]["ours"][0]["time"] is None


def test_the_report_says_when_a_stuck_rival_makes_the_start_good_enough():
    ours = run("ours", [0.5, 0.1])
    assert "starts there on" not in report.markdown([ours, run("jax_pcd", [0.5, 0.1])])
    page = report.markdown([ours, run("jax_pcd", [0.5, 0.5])])
    assert "starts there on 1 of 1" in page
    assert "5.00 times the lowest" in page


@pytest.mark.parametrize("trouble", [{}, {"stopped": True}, {"unconverged": True}])
def test_a_fit_ends_by_itself_only_if_it_converges_in_time(trouble):
    (ending,) = targets.endings([run("ours", [0.1]), run("ours", [0.1], seed=1, **trouble)])
    assert ending.met == (not trouble)


@pytest.mark.parametrize("method", ["ours", "likelihood"])
def test_each_process_has_one_cold_fit_first_and_every_seed_has_a_warm_one(method):
    processes = runner.processes(method, 3)
    for tables in processes:
        assert [phase for _, phase in tables] == ["cold"] + ["warm"] * (len(tables) - 1)
    assert [seed for tables in processes for seed, _ in tables[1:]] == [0, 1, 2]


def test_overlapping_compilations_are_counted_once():
    assert covered([(5, 6), (1, 2), (0, 3), (2, 4)]) == 5
    assert covered([]) == 0
