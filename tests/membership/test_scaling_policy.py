import itertools
import json
import math
import random
from pathlib import Path

import pytest

from elastic.membership.scaling_policy import (
    DRIFT_S,
    PATIENCE_S,
    EfficientPolicy,
    Limits,
    best_size,
    final_size,
    throughput,
)

# A step's duration on n workers, as a part of that on one.
CURVES = {
    "linear": lambda n: 1 / n,
    "flat": lambda n: 1.0,
    "two cores": lambda n: 1 / min(n, 2) + 0.01 * (n - 1),
    "serial part": lambda n: 0.1 + 0.9 / n,
    "network": lambda n: 1 / n + 0.01 * (n - 1),
    "8 micro-batches": lambda n: math.ceil(8 / n) / 8,
    "48 micro-batches": lambda n: math.ceil(48 / n) / 48 + 0.002,
}


class Simulation:
    """A run under the policy. Workers come in waves, and are slow at first."""

    def __init__(self, curve, most, *, least=1, unit=1, step_s=1.0, noise=0.0, seed=0):
        self.policy = EfficientPolicy(least, most, unit, 0.5)
        self.curve, self.step_s, self.noise = curve, step_s, noise
        self.random = random.Random(seed)
        self.supply = self.target = most
        self.workers = least
        self.now = 0.0
        self.targets = []

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            wanted, before = min(self.target, self.supply), self.workers
            self.workers = min(wanted, 4 * self.workers)
            took = (
                self.step_s * self.curve(self.workers) * self.random.lognormvariate(0, self.noise)
            )
            if self.workers != before:
                took *= 10
            elif self.noise and self.random.random() < 0.01:
                took *= 3
            self.now += took
            target = self.policy.observe(self.workers, 64, took, self.now)
            if target is not None:
                assert target != self.target
                self.target = target
                self.targets.append(target)
        return self

    def regret(self, sizes):
        """How much less is left over than at the best size, as a part of its throughput."""
        rates = {n: 1 / self.curve(n) for n in sizes}
        price = 0.5 * rates[sizes[0]] / sizes[0]
        best = max(sizes, key=lambda n: rates[n] - price * n)
        return (rates[best] - rates[self.target] - price * (best - self.target)) / rates[best]


def test_a_worker_stays_if_it_adds_enough():
    assert best_size({1: 100, 2: 190, 3: 241, 4: 290}, 0.5) == 3
    assert best_size({1: 100, 2: 190, 3: 241, 4: 290}, 0.8) == 2
    assert best_size({1: 100, 2: 150}, 0.5) == 2
    assert best_size({1: 100, 2: 101, 3: 99}, 0) == 2
    assert best_size({4: 400, 6: 499}, 0.5) == 4


def test_a_plateau_is_crossed_if_the_far_side_pays():
    rates = {n: 1 / CURVES["8 micro-batches"](n) for n in range(1, 9)}
    assert best_size(rates, 0.5) == 8
    del rates[8]
    assert final_size(rates, Limits(1, 7, 1, 0.5)) == 4


def test_throughput_leaves_out_warm_up_and_outliers():
    blocks = [(1, 9.0), (1, 9.0), *[(10, 1.0)] * 4, *[(10, 5.0)] * 3]
    assert throughput(blocks[:-1]) is None
    assert throughput(blocks) == 10
    assert throughput([(60, 900.0), *[(60, 60.0)] * 3]) == 1


@pytest.mark.parametrize("most", [3, 7, 8, 20, 64])
@pytest.mark.parametrize("curve", CURVES)
def test_it_ends_near_the_best_size_and_stays(curve, most):
    for seed in range(3):
        run = Simulation(CURVES[curve], most, step_s=5, noise=0.03, seed=seed).run(1500)
        survey = list(run.targets)
        assert run.regret(range(1, most + 1)) < 0.1
        assert len(survey) <= 4 + math.log2(most)
        assert run.run(1000).targets == survey


@pytest.mark.parametrize(("step_s", "noise", "seconds"), [(0.001, 0.5, 60), (300, 0.03, 50_000)])
def test_steps_of_a_millisecond_or_of_minutes(step_s, noise, seconds):
    assert Simulation(CURVES["two cores"], 4, step_s=step_s, noise=noise).run(seconds).target == 2


@pytest.mark.parametrize("seed", range(10))
def test_noise_at_the_threshold_does_not_make_it_flap(seed):
    run = Simulation(lambda n: 2 / (n + 1), 6, noise=0.2, seed=seed).run(200)
    survey = list(run.targets)
    assert run.run(10 * DRIFT_S).targets == survey


def test_perfect_scaling_costs_one_trial():
    assert Simulation(CURVES["linear"], 64).run(200).targets == [1, 64]


def test_a_fixed_size_is_left_alone():
    assert Simulation(CURVES["flat"], 4, least=4).run(100).targets == []


def test_targets_are_whole_replicas_within_the_limits():
    run = Simulation(lambda n: 1 / min(n, 12), 32, least=8, unit=4).run(200)
    assert run.target == 12
    assert set(run.targets) <= set(range(8, 33, 4))


def test_a_short_supply_that_pays_keeps_the_demand_up():
    run = Simulation(lambda n: 1 / min(n, 4), 8)
    run.supply = 3
    assert run.run(PATIENCE_S).targets == []
    assert (run.run(3 * PATIENCE_S).target, run.workers) == (8, 3)
    run.supply = 8
    assert run.run(200).target == 4


def test_a_short_supply_that_does_not_pay_is_given_back():
    run = Simulation(CURVES["two cores"], 8)
    run.supply = 4
    assert run.run(2 * PATIENCE_S).target == 2


def test_a_long_wait_at_the_smallest_size_saves_the_trial():
    run = Simulation(CURVES["linear"], 8)
    run.supply = 1
    run.run(120).supply = 8
    assert run.run(200).targets == []


def test_a_trial_that_is_never_supplied_is_given_up():
    run = Simulation(lambda n: 1 / min(n, 3), 16)
    while not run.targets:
        run.run(0.1)
    run.supply = 2
    survey = list(run.run(10 * PATIENCE_S).targets)
    assert run.workers == 2
    assert run.run(10 * PATIENCE_S).targets == survey


def test_deaths_do_not_move_the_target():
    run = Simulation(lambda n: 1 / min(n, 4), 8).run(200)
    survey = list(run.targets)
    for supply in [3, 8, 1, 2, 8, 3, 8]:
        run.supply = supply
        run.run(400)
    assert (run.target, run.targets) == (4, survey)


def test_only_a_lasting_change_of_speed_starts_a_new_survey():
    def slow(n):
        return 4 / n

    run = Simulation(CURVES["two cores"], 8).run(200)
    survey = list(run.targets)
    for curve in [slow, CURVES["two cores"]] * 3:
        run.curve = curve
        run.run(DRIFT_S / 2)
    assert (run.target, run.targets) == (2, survey)
    run.curve = slow
    assert run.run(2 * DRIFT_S).target == 8


@pytest.mark.parametrize(
    ("name", "min_efficiency", "expected"),
    [("sleeping", 0.2, 5), ("sleeping", 0.7, 2), ("no free core", 0.5, 1)],
)
def test_recorded_timings(name, min_efficiency, expected):
    recording = json.loads(Path(__file__).with_name("timings.json").read_text())[name]
    steps = {int(size): itertools.cycle(times) for size, times in recording["step_ms"].items()}
    workers, now, changed = max(steps), 0.0, 0.0
    policy = EfficientPolicy(1, workers, 1, min_efficiency)
    while now < 3 * DRIFT_S:
        seconds = next(steps[workers]) / 1000
        now += seconds
        if target := policy.observe(workers, recording["samples"], seconds, now):
            workers, changed = target, now
    assert workers == expected
    assert changed < 60
