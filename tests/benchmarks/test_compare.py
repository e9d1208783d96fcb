"""The comparison's arithmetic and its table, on made-up steps. Nothing here is timed."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from benchmarks.compare import figures, sleeping, table
from benchmarks.compare.experiments import EXPERIMENTS
from benchmarks.compare.journal import NAME, Reader, Step, Writer
from benchmarks.compare.measures import ROWS
from benchmarks.compare.programs.replica import Replica, share
from benchmarks.compare.results import Results
from benchmarks.compare.trial import Trial

USUAL = {1: 0.4, 2: 0.2}


def timeline(*rows: tuple[int, float, int]) -> list[Step]:
    """Steps from (step, gap before it, workers), with the clock starting at 0."""
    steps, now = [], 0.0
    for step, gap, workers in rows:
        now += gap
        steps.append(Step(step, now, workers))
    return steps


def test_a_kill_costs_the_gap_less_a_step_at_the_new_size():
    steps = timeline((1, 0.2, 2), (2, 0.2, 2), (3, 0.65, 1), (4, 0.4, 1), (5, 0.4, 1))
    stall = figures.kill_stall(steps, killed=0.5, usual=USUAL)
    assert stall.seconds == pytest.approx(0.25)
    assert stall.beyond_unfinished_s == pytest.approx(0.15)
    assert stall.redone_steps == 0


def test_steps_redone_after_a_restart_count_at_their_usual_time():
    steps = timeline((7, 0.2, 2), (8, 0.2, 2), (6, 5.2, 2), (7, 0.2, 2), (8, 0.2, 2), (9, 0.2, 2))
    stall = figures.kill_stall(steps, killed=0.5, usual=USUAL)
    assert stall.redone_steps == 3
    assert stall.seconds == pytest.approx(5.0 + 3 * 0.2)


def test_a_kill_that_is_noticed_a_step_late_has_no_unfinished_step_to_excuse():
    steps = timeline((1, 0.2, 2), (2, 0.2, 2), (3, 0.7, 1), (4, 0.4, 1))
    stall = figures.kill_stall(steps, killed=0.39, usual=USUAL)
    assert stall.beyond_unfinished_s == stall.seconds == pytest.approx(0.3)


def test_the_replacements_join_is_not_charged_to_the_kill():
    steps = timeline((1, 0.2, 2), (2, 0.5, 1), (3, 2.0, 2), (4, 0.2, 2))
    assert figures.kill_stall(steps, killed=0.3, usual=USUAL).seconds == pytest.approx(0.1)


def test_a_join_shows_even_if_its_gap_is_shorter_than_a_step_of_one_worker():
    steps = timeline((1, 0.4, 1), (2, 0.4, 1), (3, 0.4, 1), (4, 0.35, 2), (5, 0.2, 2), (6, 0.2, 2))
    assert figures.join_stall(steps, asked=0.5, usual=USUAL).seconds == pytest.approx(0.15)


def test_the_usual_step_leaves_out_restarts_and_other_sizes():
    steps = timeline((1, 0, 1), (2, 0.4, 1), (3, 3, 2), (2, 9, 2), (3, 0.2, 2))
    assert figures.usual_step_s(steps, workers=2) == pytest.approx(0.2)


@pytest.mark.parametrize("phase", [0, 1])
def test_a_checkpoints_pause_is_found_on_either_side_of_its_steps_end(phase):
    rows = [(n, 0.5 + 0.1 * (n >= 4 and n % 4 == phase), 1) for n in range(1, 15)]
    assert figures.checkpoint_pause_s(timeline(*rows), every=4) == pytest.approx(0.1)


@pytest.mark.parametrize(("dropped_step", "lost"), [(None, 0), (2, 4)])
def test_the_weights_tell_how_many_samples_were_lost(tmp_path, dropped_step, lost):
    trial = Trial("plain", "mlp", 8, 2, steps=3, tally=True, folder=str(tmp_path))
    threads = torch.get_num_threads()
    replica = Replica(trial, torch.device("cpu"))
    torch.set_num_threads(threads)
    for step in (1, 2, 3):
        # As the first of two workers it does half of the batch, and nobody does the rest.
        replica.train_step(step, rank=0, workers=2 if step == dropped_step else 1)
    journal = Reader(trial)
    journal.refresh()
    assert figures.lost_samples(journal.notes("final")[0]["tally"]) == lost


@pytest.mark.parametrize(("workers", "longest"), [(2, 32), (3, 22), (7, 10), (8, 8)])
def test_the_peers_share_micro_batches_that_do_not_divide(workers, longest):
    shares = [share(64, rank, workers) for rank in range(workers)]
    assert [index for each in shares for index in each] == list(range(64))
    assert max(map(len, shares)) == longest


def test_the_mean_of_uneven_shares_is_the_whole_batchs_gradient(tmp_path):
    threads = torch.get_num_threads()
    replica = Replica(Trial("plain", "mlp", 8, 1, folder=str(tmp_path)), torch.device("cpu"))
    torch.set_num_threads(threads)
    means = []
    for workers in (1, 3):
        replica.model.zero_grad()
        for rank in range(workers):
            replica.backward(1, rank, workers)
        means.append([parameter.grad / workers for parameter in replica.model.parameters()])
    torch.testing.assert_close(*means)


def test_a_sleeping_network_gives_its_gradients_one_layer_after_another(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.perf_counter = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(sleeping, "time", clock)
    layers = nn.Sequential(nn.Linear(3, 2, bias=False), nn.ReLU(), nn.Linear(2, 1, bias=False))
    arrivals = []

    def on_gradient(parameter):
        arrivals.append((parameter.numel(), clock.now))
        clock.sleep(0.5)  # the host's work, which must not delay the next layer

    for parameter in layers.parameters():
        parameter.register_post_accumulate_grad_hook(on_gradient)
    loss = sleeping.Sleeping(layers, pass_s=6)(torch.tensor([0.5]))
    assert clock.now == pytest.approx(2)
    (3 * loss).backward()
    assert arrivals == [(2, pytest.approx(3)), (6, pytest.approx(6))]
    torch.testing.assert_close(layers[0].weight.grad, torch.full((2, 3), 3 * math.sin(0.5)))


@pytest.mark.parametrize(("at", "reached"), [(1.5, 1.5), (3.0, 2), (5.5, 2), (6.25, 2.25), (9, 3)])
def test_steps_that_are_redone_are_no_progress(at, reached):
    steps = timeline((1, 1, 2), (2, 1, 2), (1, 3, 2), (2, 1, 2), (3, 1, 2))
    assert figures.progress(steps, at) == pytest.approx(reached)


def test_the_links_bytes_leave_out_the_start():
    readings = [(0.5, 900), (1.02, 1000), (1.9, 1080), (2.02, 1100), (3.02, 1200), (3.9, 1280)]
    assert figures.carried_per_step(readings, timeline((1, 1, 2), (2, 1, 2), (3, 1, 2))) == 100


def test_a_systems_clock_stands_still_out_of_turn():
    turns = [(0, 1), (2, 3), (4, 5), (6, 7)]
    ends = [0.4, 0.8, 2.2, 2.6, 3.0, 4.8, 6.6]
    steps = [Step(number, end, 2) for number, end in enumerate(ends, start=1)]
    assert figures.window_steps_s(steps, turns, [2, 4, 6]) == pytest.approx([0.4, 0.8])


@pytest.mark.parametrize(("count", "interval"), [(5, None), (6, (1, 6)), (100, (40, 61))])
def test_the_medians_interval_is_the_sign_tests(count, interval):
    assert figures.median_interval(range(count, 0, -1)) == interval


def test_the_journal_is_read_in_whole_lines(tmp_path):
    trial = Trial("plain", "mlp", 8, 2, faults=True, folder=str(tmp_path))
    reader = Reader(trial)
    Writer(trial).step(1, 10.0, 2)
    for piece, steps in (('{"kind": "steps", "ste', [1]), ('ps": [[2, 11.0, 1]]}\n', [1, 2])):
        with trial.path(NAME).open("a") as file:
            file.write(piece)
        reader.refresh()
        assert [step.step for step in reader.steps] == steps


def invoke(folder: Path, experiment: str, rounds: dict[str, list[dict]]) -> Results:
    results = Results(folder / "results.json")
    results.begin()
    for contender, outcomes in rounds.items():
        for outcome in outcomes:
            results.add(experiment, contender, outcome)
    return results


def verdict(results: Results, figure: str) -> table.Comparison:
    return next(one for one in table.comparisons(results) if one.row.figure == figure)


def test_the_table_gives_medians_spread_ratio_and_verdict(tmp_path):
    times = {"elastic": [0.18, 0.17, 0.5], "ddp": [0.2, 0.19, 0.21]}
    rounds = {name: [{"step_s": value} for value in values] for name, values in times.items()}
    text = table.markdown(table.comparisons(invoke(tmp_path, "step-3m", rounds)))
    assert text.splitlines()[2:] == [
        "| Step, 3M GPT, 2 workers | 180 ms (170-500, n=3) | ddp 200 ms (190-210, n=3) "
        "| 0.900 | at most 1 x ddp | met |"
    ]


def test_the_best_peer_sets_the_bar_and_absent_peers_are_named(tmp_path):
    rounds = {
        "elastic": [{"kill_stall_s": 0.2}],
        "torchft": [{"kill_stall_s": 0.4}],
        "ray-train": [{"kill_stall_s": 12.0}],
        "torchrun-elastic": [{"error": "no rendezvous"}],
    }
    one = verdict(invoke(tmp_path, "stalls", rounds), "kill_stall_s")
    assert (one.ratio, one.verdict) == (0.5, "missed")
    assert one.remarks == ["torchrun-elastic failed: no rendezvous"]


def test_a_failed_trial_of_ours_is_not_a_verdict(tmp_path):
    rounds = {"elastic": [{"error": "crashed"}], "ddp": [{"step_s": 0.2}]}
    assert verdict(invoke(tmp_path, "step-3m", rounds), "step_s").verdict == "not measured"


@pytest.mark.parametrize(("ours_s", "expected"), [(30.0, "met"), (45.0, "not measured")])
def test_a_peer_that_was_cut_off_gives_only_a_lower_bound(tmp_path, ours_s, expected):
    rounds = {"elastic": [{"finish_s": ours_s}], "torchft": [{"finish_s": 50.0, "cut_off": True}]}
    one = verdict(invoke(tmp_path, "churn", rounds), "finish_s")
    assert one.verdict == expected
    assert "torchft > 50 s" in table.markdown([one])


def test_a_paired_ratio_is_of_windows_and_not_of_medians(tmp_path):
    drift = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]
    ratios = [0.97, 0.98, 1.02, 1.02, 0.98, 0.98]
    ours = [seconds * ratio for seconds, ratio in zip(drift, ratios, strict=True)]
    rounds = {
        "elastic": [{"error": "crashed"}, {"step_s": 0.357, "window_steps_s": ours}],
        "ddp": [{"error": "crashed"}, {"step_s": 0.35, "window_steps_s": drift}],
    }
    one = verdict(invoke(tmp_path, "step-3m-paired", rounds), "step_s")
    assert "0.980 (95%: 0.970-1.020, 6 pairs)" in table.markdown([one])
    assert (one.verdict, one.remarks[-1]) == ("met", "the interval includes the bound")


def test_a_figure_of_ours_that_was_cut_off_meets_no_bound(tmp_path):
    rounds = {"elastic": [{"split_step": 10, "split_share": 0, "cut_off": True}]}
    assert verdict(invoke(tmp_path, "split", rounds), "split_step").verdict == "missed"


def test_a_share_is_shown_in_percent_and_must_be_above_the_best_peers(tmp_path):
    outcome = {"throughput_share": 0.975, "kills": 4, "undisturbed_step_s": 1.0}
    worse = outcome | {"throughput_share": 0.2}
    rounds = {"elastic": [outcome], "torchft": [outcome], "ray-train": [worse]}
    own, against = table.comparisons(invoke(tmp_path, "spare", rounds))
    assert "| 97.5 %, kills 4, undisturbed step 1 s |" in table.markdown([own])
    assert (own.verdict, against.verdict) == ("met", "missed")


def test_one_round_that_loses_samples_misses_the_target(tmp_path):
    rounds = {"elastic": [{"lost_samples": count} for count in (0, 0, 4)]}
    assert verdict(invoke(tmp_path, "churn", rounds), "lost_samples").verdict == "missed"


@pytest.mark.parametrize(("even_digest", "expected"), [("aa", "met"), ("bb", "missed")])
def test_a_slow_worker_needs_more_throughput_and_the_same_bits(tmp_path, even_digest, expected):
    rounds = {
        "elastic": [{"samples_per_s": 90.0, "digest": "aa"}],
        "elastic-even": [{"samples_per_s": 130.0, "digest": even_digest}],
        "ddp": [{"samples_per_s": 50.0, "digest": "cc"}],
    }
    results = invoke(tmp_path, "slow-worker", rounds)
    assert verdict(results, "samples_per_s").verdict == "met"
    assert verdict(results, "digest").verdict == expected


def test_a_later_invocation_replaces_only_what_it_ran(tmp_path):
    invoke(tmp_path, "startup", {"elastic": [{"startup_s": 3.0}]})
    invoke(tmp_path, "step-3m", {"elastic": [{"step_s": 0.3}], "ddp": [{"step_s": 0.2}]})
    results = invoke(tmp_path, "step-3m", {"elastic": [{"step_s": 0.1}]})
    one = verdict(results, "step_s")
    assert (one.ratio, one.remarks) == (0.5, ["not interleaved"])
    assert verdict(results, "startup_s").series["elastic"].values == [3.0]


def test_a_row_says_if_its_compute_is_a_sleep():
    for row in ROWS:
        for trial in EXPERIMENTS[row.experiment].contenders.values():
            assert ("sleep" in row.title) == (trial.pass_s is not None)


def test_every_row_names_contenders_that_are_run():
    for row in ROWS:
        assert {row.ours, *row.against} <= set(EXPERIMENTS[row.experiment].contenders)
