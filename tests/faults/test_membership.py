"""Workers die, join and leave at awkward moments."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from elastic import CheckpointError, ClusterError, ConfigError, TaskError
from elastic.comm import shared
from tests.faults.transports import gloo_on_demand, no_peers
from tests.support.faults import (
    Fault,
    Script,
    death_after_the_vote,
    die,
    die_half_way,
    events,
    kill,
    mailbox,
    me,
    members,
    miss_the_end,
    resize,
    saved,
    settled,
    until,
    wrap_groups,
)
from tests.support.local import LocalTrainer
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Noisy, Regression


def test_the_faults_here_meet_the_transport_that_they_name(survives, shared_memory, tmp_path):
    class Telling(Noisy):
        def setup(self, device):
            wrap_groups(self.tell)

        def tell(self, groups):
            (tmp_path / f"uses-{type(groups.data).__name__}").touch()
            return groups

    survives(Telling(), 2)
    expected = "SharedGroup" if shared_memory and shared.AVAILABLE else "GlooGroup"
    assert [path.name for path in tmp_path.glob("uses-*")] == [f"uses-{expected}"]


@no_peers
def test_a_fault_that_never_strikes_fails_its_test(fit):
    with pytest.raises(AssertionError, match=r"never struck: \[Fault\(worker=0, after=99"):
        fit(Regression(faults=[Fault(0, 1, "load", lambda: None), Fault(0, 99, "load")]))


def test_kill_rank_0_then_its_successor(survives):
    script = {2: settled(3), 4: kill(0), 6: [saved(5), kill(0), settled(3)]}
    result = survives(Noisy(), (1, 3), script, checkpoint={"every_steps": 5})
    assert [event.worker for event in events(result, "death")] == [0, 1]
    assert [event.step for event in events(result, "checkpoint")] == [5, 10, 12]
    assert events(result, "stall")


@gloo_on_demand
def test_a_checkpoint_at_step_0_and_a_join_before_step_1(configure, baseline):
    class StopAtOnce(Script):
        def on_event(self, event):
            if event.kind == "regroup":
                self.trainer.stop()

    def await_stop():
        until(lambda: mailbox().requests.stop)

    config = configure(2, train=GATED)
    stopped = LocalTrainer(
        Noisy(faults=[Fault(0, 0, "form", await_stop)]), config, [StopAtOnce()]
    ).fit()
    assert (len(stopped.history), stopped.metrics) == (0, {})
    assert "step-00000000" in stopped.checkpoint.path
    assert_same_bits(LocalTrainer(Noisy(), config).fit(), baseline)


@pytest.mark.parametrize(
    "fault",
    [
        Fault(0, 4, "transfer", die_half_way),
        Fault(3, None, "transfer", die_half_way),
        Fault(3, None, "form"),
        Fault(0, 4, "form", nth=2),
    ],
    ids=["donor", "joiner", "joiner-forming", "store-host-forming"],
)
def test_a_death_during_a_join(survives, fault):
    # A wait for a timeout would outlast the test's own.
    faults = {"silence_timeout_s": 900, "hang_timeout_s": 900}

    def grow(trainer):
        trainer.scale(3)
        until(lambda: 4 in [worker.id for worker in members(trainer)] and settled(3)(trainer))

    result = survives(
        Noisy(faults=[fault]), (1, 3), {2: settled(3), 4: [resize(2), grow]}, faults=faults
    )
    assert [event.worker for event in events(result, "death")] == [fault.worker]


class Counting(Noisy):
    def loss(self, model, batch):
        if self.progress.training and self.progress.step == 4:
            with open(self.log, "a") as file:
                file.write("x")
        return super().loss(model, batch)


@pytest.mark.parametrize("missing", [(1,), (1, 2)], ids=["one-survivor-saw-it", "none-did"])
def test_a_death_at_the_very_end_of_the_vote(survives, tmp_path, missing):
    voted, die_once_the_vote_has_ended_for_all = death_after_the_vote(tmp_path)
    faults = [
        Fault(0, 3, "update", die_once_the_vote_has_ended_for_all),
        Fault(2, 3, "update", voted),
    ]
    faults += [Fault(w, 3, "vote", lambda: miss_the_end(voted)) for w in missing]
    survives(Counting(faults=faults, log=tmp_path / "log"), (1, 3), {2: settled(3)})
    # Ten micro-batches: computed once if a survivor had the verdict, else twice.
    assert len((tmp_path / "log").read_text()) == 10 * len(missing)


@pytest.mark.parametrize(("workers", "victim", "done"), [(2, 0, 5), (2, 1, 5), (3, 0, 6)])
def test_survivors_keep_their_sums_of_the_unfinished_step(
    survives, tmp_path, workers, victim, done
):
    """The step has ten leaves, of which the survivors have `done` when the victim dies."""
    log = tmp_path / "log"

    def die_once_the_others_are_done():
        until(lambda: log.exists() and len(log.read_text()) == done)
        die()

    def hold_replacements(trainer):
        settled(workers)(trainer)
        trainer.cluster.resize(0)

    task = Counting(faults=[Fault(victim, 3, "load", die_once_the_others_are_done)], log=log)
    survives(task, (1, workers), {2: hold_replacements})
    assert len(log.read_text()) == 10


def test_a_death_during_an_evaluation(survives):
    survives(Noisy(faults=[Fault(1, 4, "evaluate")]), (1, 3), {2: settled(3)})


@pytest.mark.parametrize("step", [5, 12])
def test_a_death_during_a_save(survives, step):
    task = Noisy(faults=[Fault(0, step, "save")])
    result = survives(task, (1, 2), {2: settled(2), 12: saved(10)}, checkpoint={"every_steps": 5})
    assert [event.step for event in events(result, "checkpoint")][-2:] == [10, 12]
    assert len(events(result, "death")) == 1


@gloo_on_demand
def test_a_slow_joiner_and_a_pending_one_disturb_nobody(survives):
    class SlowJoiner(Noisy):
        def model(self):
            time.sleep(999 if me() == 2 else 0)
            return super().model()

    states = []
    script = {2: settled(2), 12: lambda t: states.extend(w.state for w in t.status().workers)}
    result = survives(SlowJoiner(), (2, 4), script, cluster={"capacity": 3})
    assert states == ["training", "training", "starting", "pending"]
    assert len(events(result, "regroup")) == 1


@gloo_on_demand
def test_below_min_workers_the_run_saves_says_so_and_waits(survives):
    def starve(trainer):
        trainer.cluster.resize(0)
        kill(0)(trainer)
        until(lambda: trainer.status().state == "waiting")
        assert "1 of the 2 workers" in until(
            lambda: "min_workers" in (w := trainer.status().waiting_for) and w
        )
        assert "step-00000004" in trainer.checkpoint()
        trainer.cluster.resize(2)

    result = survives(Noisy(), 2, {4: starve})
    assert set(result.history["workers"].to_pylist()) == {2}
    assert events(result, "waiting")


@no_peers
def test_the_wait_for_workers_ends_with_an_error(fit):
    with pytest.raises(ClusterError, match=r"startup_timeout_s.*0 of the 2 workers.*room for 0"):
        fit(Regression(), 2, cluster={"capacity": 0}, faults={"startup_timeout_s": 0.5})


@no_peers
def test_the_wait_for_workers_names_drained_nodes(fit):
    def drain(trainer):
        trainer.cluster.resize(0)
        trainer.drain("node-0")
        until(lambda: "take no workers: node-0" in trainer.status().waiting_for)
        trainer.stop()

    assert len(fit(Noisy(), 1, {4: drain}, train=GATED).history) == 4


@gloo_on_demand
def test_a_spare_steps_in(survives):
    def lose_one(trainer):
        until(lambda: [w.state for w in trainer.status().workers].count("spare") == 1)
        trainer.cluster.resize(0)
        kill(0)(trainer)

    result = survives(Noisy(), 2, {4: lose_one}, scaling={"spares": 1})
    assert set(result.history["workers"].to_pylist()) == {2}


@pytest.mark.parametrize(("every_steps", "back_to"), [(None, 0), (4, 4)])
@gloo_on_demand
def test_when_all_die_the_run_goes_on_from_its_checkpoint(fit, baseline, every_steps, back_to):
    script = Script({6: [saved(4)] * bool(every_steps) + [kill(0, 1)]})
    result = fit(Noisy(), 2, script, train=GATED, checkpoint={"every_steps": every_steps})
    assert_same_bits(result, baseline)
    assert [event.step for event in events(result, "rollback")] == [back_to]
    assert script.steps == [*range(1, 7), *range(back_to + 1, 13)]


@no_peers
def test_a_stop_whose_last_worker_dies_before_it_has_saved_is_an_error(fit):
    task = Noisy(faults=[Fault(0, 4, "save")])
    with pytest.raises(CheckpointError, match="lost at step 4, before the stop could save"):
        fit(task, 1, {4: lambda trainer: trainer.stop()}, train=GATED)


@gloo_on_demand
def test_a_worker_that_has_trained_builds_anew_to_start_from_the_seed(fit, baseline):
    def bench_one_and_kill_the_other(trainer):
        settled(2)(trainer)
        resize(1)(trainer)
        until(lambda: [w.id for w in trainer.status().workers] == [0, 1], "the spare's end")
        trainer.cluster.resize(0)
        kill(0)(trainer)

    script = {2: settled(2), 4: bench_one_and_kill_the_other}
    # The spare stays pending. Else the order in which the three boot decides who is kept.
    result = fit(Noisy(), (1, 2), script, {"capacity": 2}, train=GATED, scaling={"spares": 1})
    assert [event.step for event in events(result, "rollback")] == [0]
    assert_same_bits(result, baseline)


def test_a_lost_coordinator_loses_no_step(survives):
    def with_the_coordinator(action):
        def both(trainer):
            with ThreadPoolExecutor(1) as thread:
                death = thread.submit(trainer.cluster.kill_coordinator)
                action(trainer)
            death.result()

        return both

    script = {2: settled(3), 4: with_the_coordinator(kill(1)), 8: with_the_coordinator(resize(1))}
    result = survives(Noisy(), (1, 3), script)
    assert len(events(result, "coordinator")) == 2
    assert len(events(result, "death")) == 1


def gone(*workers):
    return lambda t: until(lambda: not set(workers) & {w.id for w in t.status().workers})


def test_a_draining_node_is_left_at_a_step_boundary(survives, tmp_path):
    task = Counting(log=tmp_path / "log")
    script = {
        2: [settled(3), lambda trainer: trainer.cluster.drain_node("b")],
        6: [gone(1, 2), settled(3)],
    }
    cluster = {"node_of": lambda worker: "b" if worker in (1, 2) else "a"}
    result = survives(task, (1, 3), script, cluster=cluster, faults={"max_failures": 0})
    assert [event.worker for event in events(result, "leave")] == [1, 2]
    assert len((tmp_path / "log").read_text()) == 10


@pytest.mark.parametrize("capacity", [1, 2], ids=["by-checkpoint", "to-a-spare"])
@gloo_on_demand
def test_a_drained_last_copy_is_handed_over(survives, capacity):
    def drain(trainer):
        until(lambda: capacity == 1 or "spare" in [w.state for w in trainer.status().workers])
        gone(*trainer.drain(members(trainer)[0].id))(trainer)

    sections = {"cluster": {"capacity": capacity}, "scaling": {"spares": capacity - 1}}
    result = survives(Noisy(), 1, {4: drain}, faults={"max_failures": 0}, **sections)
    assert [event.step for event in events(result, "resume")] == ([4] if capacity == 1 else [])
    assert not events(result, "rollback")


@gloo_on_demand
def test_shrinking_empties_whole_nodes(survives):
    kept = []
    script = {2: [settled(4), resize(2), lambda t: kept.extend(w.node for w in members(t))]}
    survives(Noisy(), (1, 4), script, cluster={"node_of": "abbc".__getitem__})
    assert kept == ["b", "b"]


@gloo_on_demand
def test_requests_that_make_no_sense_are_refused_and_change_nothing(survives):
    def ask(trainer):
        for size in (0, 3, 1.5, "2"):
            with pytest.raises(ConfigError, match="allow 1 to 2"):
                trainer.scale(size)
        with pytest.raises(ConfigError, match="'7' is no worker or node"):
            trainer.drain(7)

    survives(Noisy(), (1, 2), {2: ask})


@gloo_on_demand
def test_a_joiner_whose_model_differs_is_refused_by_name(survives):
    class Odd(Noisy):
        def model(self):
            self.width = 97 if me() == 2 else 96
            return super().model()

    result = survives(Odd(), (1, 2), {2: [settled(2), kill(0), settled(2)]})
    (refusal,) = events(result, "eviction")
    assert refusal.worker == 2
    assert "parameter 0.weight is float32[97, 8]" in refusal.message
    with pytest.raises(TaskError, match=r"parameter 0.weight"):
        survives(Odd(), 3)


@gloo_on_demand
def test_a_process_that_exits_at_step_3_every_time_is_tried_a_bounded_number_of_times(fit):
    task = Regression(faults=[Fault(None, 2, "compute", lambda: os._exit(1))])
    with pytest.raises(ClusterError, match=r"after 3 failures without getting past step"):
        fit(task, (1, 2), faults={"max_failures": 2})


@no_peers
def test_workers_that_die_starting_are_tried_a_bounded_number_of_times(fit):
    with pytest.raises(ClusterError, match="after 3 failures"):
        fit(Regression(faults=[Fault(None, None, "build")]), 2, faults={"max_failures": 2})


def test_a_broken_cuda_context_costs_one_process(survives):
    def break_context():
        raise RuntimeError(
            "CUDA error: an illegal memory access was encountered\n"
            "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
        )

    result = survives(
        Noisy(faults=[Fault(1, 3, "compute", break_context)]), (1, 2), {2: settled(2)}
    )
    assert [(e.worker, "CUDA context" in e.message) for e in events(result, "eviction")] == [
        (1, True)
    ]


@gloo_on_demand
def test_descriptors_and_threads_level_off_over_100_regroups(fit):
    usage = {}

    def regroup(trainer):
        generation = trainer.status().generation
        resize(3 - len(members(trainer)))(trainer)
        survivor = psutil.Process(members(trainer)[0].pid)
        usage[generation] = (survivor.num_fds(), survivor.num_threads(), survivor.memory_info().rss)

    script = {step: regroup for step in range(2, 102)} | {1: settled(2)}
    train = {"steps": 102, "eval_every_steps": 1}
    result = fit(Regression(), (1, 2), script, train=train, scaling={"spares": 1})
    assert len(events(result, "regroup")) > 100
    early, late = (
        list(zip(*list(usage.values())[part], strict=True))
        for part in (slice(10, 30), slice(-20, None))
    )
    assert max(late[0]) <= max(early[0]) + 2
    assert max(late[1]) <= max(early[1]) + 2
    assert max(late[2]) <= max(early[2]) + (8 << 20)
