"""`faults.verify_every_steps`: a worker that computes wrong numbers goes, and leaves no trace."""

import math
import random
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from elastic import CheckpointError, ClusterError, ElasticTrainer, Loss, TaskError
from elastic.worker import verification
from tests.support.faults import Fault, Script, events, mailbox, me, settled, until
from tests.support.flipping import flipping
from tests.support.kinds import ActorCritic, Contrastive
from tests.support.local import LocalCluster
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, GATED_MESH, Noisy, Regression, Tokens

slow = partial(pytest.param, marks=pytest.mark.slow)
LONGER = GATED | {"steps": 40, "eval_every_steps": 20}


def every(steps, **faults):
    return {"verify_every_steps": steps, **faults}


def worker(number):
    return lambda each, node: each == number


def verified(result):
    if "verified" not in result.history.column_names:
        return []
    return [row["step"] for row in result.history.to_pylist() if row["verified"]]


def warnings(result):
    return [e.message for e in events(result, "warning") if "verify_every_steps" in e.message]


def assert_convicted(result, *culprits):
    assert [event.worker for event in events(result, "verdict")] == list(culprits)
    assert [event.worker for event in events(result, "eviction")] == list(culprits)


@pytest.mark.parametrize(
    ("steps", "fault", "length"),
    [
        (1, {}, 40),
        slow(1, {"chance": 0.25}, 60),
        slow(10, {}, 40),
        (10, {"period": 3}, 40),
        slow(10, {"chance": 0.5}, 120),
    ],
    ids=["always-1", "at random-1", "always-10", "in some steps-10", "at random-10"],
)
def test_a_worker_that_flips_a_bit_goes(fit, undisturbed, steps, fault, length):
    task = flipping(Noisy, worker(1), since=5, **fault)()
    train = LONGER | {"steps": length}
    result = fit(task, 3, train=train, faults=every(steps), checkpoint={"every_steps": 4})
    assert_convicted(result, 1)
    assert_same_bits(result, undisturbed(Noisy(), train=train))
    assert bool(events(result, "rollback")) == bool(fault or steps > 1)
    assert set(range(steps, length + 1, steps)) <= set(verified(result))


@pytest.mark.slow
def test_the_flipped_bit_changes_the_weights_of_a_run_that_does_not_verify(fit, undisturbed):
    result = fit(flipping(Noisy, worker(1), since=5)(), 3, train=LONGER)
    with pytest.raises(AssertionError):
        assert_same_bits(result, undisturbed(Noisy(), train=LONGER))


def test_a_verdict_goes_back_to_a_checkpoint_that_was_kept_from_pruning(
    fit, undisturbed, monkeypatch
):
    monkeypatch.setattr("elastic.protocol.membership.LOOK_BACK_CHECKS", 2)
    task = flipping(Noisy, worker(2), since=27)()
    checkpoint = {"every_steps": 2, "keep": 1}
    result = fit(task, 3, train=LONGER, faults=every(5), checkpoint=checkpoint)
    assert_convicted(result, 2)
    assert_same_bits(result, undisturbed(Noisy(), train=LONGER))
    (rollback,) = events(result, "rollback")
    assert 0 < rollback.step < 20
    assert "wrong numbers" in rollback.message
    assert len(list(Path(result.path).glob("checkpoints/*"))) <= 3


@pytest.mark.parametrize("spares", [0, slow(1)])
def test_a_third_worker_breaks_the_tie_between_two(fit, undisturbed, spares):
    task = flipping(Noisy, worker(0), since=5)()

    def make_room(trainer):
        trainer.cluster.resize(3)
        until(lambda: sum(w.state == "spare" for w in trainer.status().workers) == spares)

    sections = {"train": GATED, "faults": every(1), "scaling": {"spares": spares}}
    result = fit(task, 2, {2: make_room}, {"capacity": 2}, **sections)
    assert_convicted(result, 0)
    assert_same_bits(result, undisturbed(Noisy(), train=GATED))
    assert set(result.history["workers"].to_pylist()) == {2}


@pytest.mark.slow
def test_on_a_full_cluster_a_replacement_breaks_the_tie(fit, undisturbed):
    task = flipping(Noisy, worker(0), since=5)()
    script = {"waiting": lambda trainer: trainer.cluster.signal(1)}
    result = fit(task, 2, script, {"capacity": 2}, train=GATED, faults=every(1))
    assert_convicted(result, 0)
    assert_same_bits(result, undisturbed(Noisy(), train=GATED))


def test_with_no_third_worker_the_run_saves_and_names_both(fit, tmp_path):
    task = flipping(Noisy, worker(0), since=5)()

    def skip_the_wait(trainer):
        trainer.cluster.skipped_s += 30

    faults = every(1, startup_timeout_s=29)
    with pytest.raises(ClusterError, match=r"Workers 0 \(node node-0\) and 1 .* of step 5"):
        fit(task, 2, {"checkpoint": skip_the_wait}, {"capacity": 2}, train=GATED, faults=faults)
    assert list(tmp_path.glob("*/checkpoints/step-00000004-*/manifest.json"))


def test_a_node_that_offends_twice_is_left(fit, undisturbed):
    task = flipping(Noisy, lambda each, node: node == "bad", since=5)()
    script = Script()
    cluster = {"node_of": lambda each: "bad" if each in (1, 3) else f"good-{each}"}
    result = fit(task, 3, script, cluster, train=GATED, faults=every(1))
    assert_convicted(result, 1, 3)
    assert [event.node for event in events(result, "drain")] == ["bad"]
    assert script.trainer.cluster.avoided[-1] == {"bad"}
    assert_same_bits(result, undisturbed(Noisy(), train=GATED))


@pytest.mark.slow
def test_a_faulty_joiner_is_caught_in_its_first_step(fit, undisturbed):
    def grow(trainer):
        trainer.cluster.resize(3)
        settled(3)(trainer)

    task = flipping(Noisy, worker(2), since=0)()
    result = fit(task, (2, 3), {4: grow}, {"capacity": 2}, train=GATED, faults=every(100))
    assert_convicted(result, 2)
    assert not events(result, "rollback")
    assert_same_bits(result, undisturbed(Noisy(), train=GATED))


@pytest.mark.parametrize(
    ("kind", "mesh", "workers"),
    [
        slow(Noisy, {"shard": 2}, 2),
        slow(Noisy, {"shard": 2}, 4),
        slow(Noisy, {"shard": 4}, 4),
        slow(Tokens, {"tensor": 2}, 6),
        slow(Contrastive, {}, 3),
        slow(ActorCritic, {}, 3),
    ],
)
def test_only_the_culprit_goes_on_a_mesh_and_with_other_losses(
    fit, undisturbed, kind, mesh, workers
):
    sections = {"train": GATED_MESH, "mesh": mesh}
    task = flipping(kind, worker(1), since=3)()
    result = fit(task, workers, faults=every(2), **sections)
    assert_convicted(result, 1)
    size = mesh.get("shard", 1) * mesh.get("tensor", 1)
    assert_same_bits(result, undisturbed(kind(), size, **sections))


@pytest.mark.parametrize(
    "steps", [30, pytest.param(2000, marks=[pytest.mark.slow, pytest.mark.timeout(900)])]
)
def test_healthy_workers_raise_no_alarm(fit, steps):
    result = fit(Noisy(), 3, train={"steps": steps, "micro_batch_size": 2}, faults=every(1))
    assert verified(result) == list(range(1, steps + 1))
    assert not events(result, "dispute") + warnings(result)


class Sparse(Regression):
    optimizer_name = "SGD"

    def model(self):
        return torch.nn.Embedding(40, 1, sparse=True)

    def loss(self, model, batch):
        return (model((batch[0].abs() * 5).long()).sum(1) - batch[1]).square().mean()


class Reentrant(Regression):
    """A weight that two checkpointed calls share gets its gradient in two parts."""

    def loss(self, model, batch):
        x = batch[0].requires_grad_()
        both = sum(checkpoint(model, x * n, use_reentrant=True) for n in (1, 2))
        return Loss((both - batch[1]).square().mean(), weight=int(batch[1][0] > 0))


@pytest.mark.parametrize(
    ("kind", "workers", "train", "mesh"),
    [
        slow(Noisy, 1, {}, {}),
        slow(Noisy, 2, {"precision": "fp16", "skip_steps": [2], "loader_workers": 1}, {}),
        slow(Sparse, 2, {}, {}),
        slow(Reentrant, 2, {}, {}),
        slow(Contrastive, 3, {"micro_batch_size": 4}, {}),
        slow(Contrastive, 2, {}, {"shard": 2}),
        slow(ActorCritic, 2, {}, {"shard": 2}),
        slow(Tokens, 4, {"precision": "bf16"}, {"shard": 2, "tensor": 2}),
    ],
)
def test_checks_change_no_bit(fit, kind, workers, train, mesh):
    sections = {"train": GATED_MESH | train, "mesh": mesh}
    result = fit(kind(), workers, faults=every(2), **sections)
    assert_same_bits(result, fit(kind(), workers, **sections))
    after_skips = {row["step"] + 1 for row in result.history.to_pylist()[:-1] if row["skipped"]}
    assert set(verified(result)) == ({1, 2, 4, 6, 8} | after_skips) - {*train.get("skip_steps", ())}
    assert not events(result, "dispute") + warnings(result)


class Flaky(Noisy):
    """Worker 1's fault reaches every shard's gradient, and shows in the first rehearsal."""

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        if me() == 1 and loss.value.requires_grad:
            loss.value.register_hook(lambda one: one + random.SystemRandom().random() / 1000)
        return loss


@pytest.mark.parametrize("shard", [2, slow(4)])
def test_a_flaky_worker_of_the_only_replica_is_not_taken_for_hidden_state(fit, undisturbed, shard):
    sections = {"train": GATED_MESH, "mesh": {"shard": shard}}
    result = fit(Flaky(), shard, faults=every(1), **sections)
    assert_convicted(result, 1)
    assert_same_bits(result, undisturbed(Noisy(), shard, **sections))


def test_a_gradient_that_is_not_finite_brings_on_a_check(fit, undisturbed):
    class Broken(Noisy):
        def loss(self, model, batch):
            is_broken = me() == 1 and self.progress.step > 2
            return super().loss(model, [batch[0] * (math.nan if is_broken else 1), batch[1]])

    result = fit(Broken(), 3, train=LONGER | {"max_skipped_steps": 3}, faults=every(100))
    assert_convicted(result, 1)
    assert_same_bits(result, undisturbed(Noisy(), train=LONGER))


class Unseeded(Regression):
    since = 0

    def loss(self, model, batch):
        noise = random.SystemRandom().random() if self.progress.step >= self.since else 1
        return noise * super().loss(model, batch)


class Mixed(Regression):
    def setup(self, device):
        verification.hardware = lambda device: f"chip {me()}"


class Coupled(Regression):
    def loss(self, model, batch):
        total = batch[0].mean(0)
        dist.all_reduce(total)
        return super().loss(model, [batch[0] - total, batch[1]])


@pytest.mark.parametrize(
    ("task", "sections", "reason"),
    [
        (Regression(), {"train": {"deterministic": False}}, "train.deterministic"),
        (Mixed(), {}, "hardware"),
        (Unseeded(), {}, "hidden state"),
        (Unseeded(since=6), {}, "no majority"),
        slow(Unseeded(), {"mesh": {"shard": 2}, "train": GATED_MESH}, "hidden state"),
        slow(Coupled(), {"mesh": {"shard": 2}, "train": GATED_MESH}, "own collectives"),
    ],
)
def test_it_turns_itself_off_where_bits_are_not_promised(fit, task, sections, reason):
    result = fit(task, 2, faults=every(2), **sections)
    assert [reason in warning for warning in warnings(result)] == [True]
    assert not events(result, "eviction") + events(result, "rollback")
    assert all(step < task.__dict__.get("since", 0) for step in verified(result))


class Scaled(Regression):
    scale = 1.0

    def after_update(self, model):
        if self.progress.step == 3:
            self.scale = 0.5

    def loss(self, model, batch):
        return self.scale * super().loss(model, batch)


@pytest.mark.parametrize("workers", [2, slow(3)])
def test_joiners_do_not_outvote_a_veteran_with_hidden_state(fit, workers):
    def grow(trainer):
        trainer.cluster.resize(workers)
        settled(workers)(trainer)

    result = fit(Scaled(), (1, workers), {4: grow}, {"capacity": 1}, train=GATED, faults=every(9))
    assert ["hidden state" in warning for warning in warnings(result)] == [True]
    assert not events(result, "eviction") + events(result, "rollback")


def test_a_fault_that_shows_in_an_attribute_is_no_excuse_beside_workers_as_old(fit, undisturbed):
    class Breaking(Noisy):
        error = 0.0

        def loss(self, model, batch):
            return super().loss(model, [batch[0] + self.error, batch[1]])

        def after_update(self, model):
            if me() == 1 and self.progress.step == 3:
                self.error = 1e-3

    result = fit(Breaking(), 3, train=GATED, faults=every(100))
    assert_convicted(result, 1)
    assert [event.step for event in events(result, "dispute")] == [3]  # step 4 is evaluated
    assert_same_bits(result, undisturbed(Noisy(), train=GATED))


@pytest.mark.slow
def test_a_survivor_remembers_its_hidden_state_in_the_next_replica(fit):
    task = Scaled(faults=[Fault(1, 6, "compute")])
    sections = {"mesh": {"shard": 2}, "checkpoint": {"memory_every_steps": 1}}
    result = fit(task, 2, train=GATED_MESH, faults=every(1), **sections)
    assert warnings(result)
    assert not events(result, "eviction")


@pytest.mark.slow
def test_a_shard_rank_with_another_gradient_is_noticed_without_checks(fit):
    class Uneven(Regression):
        def loss(self, model, batch):
            return (1.5 if me() == 3 else 1) * super().loss(model, batch)

    result = fit(Uneven(), 4, train=GATED_MESH | {"steps": 1}, mesh={"shard": 2})
    assert any("on one worker than on another" in e.message for e in events(result, "warning"))


@pytest.mark.slow
def test_a_second_verdict_ends_a_run_that_has_no_other_node(fit, monkeypatch):
    monkeypatch.setattr(LocalCluster, "embedded", True)
    task = flipping(Noisy, lambda each, node: each in (1, 3), since=5)()
    with pytest.raises(ClusterError, match="wrong numbers twice, and the embedded Ray has no"):
        fit(task, 3, train=GATED, faults=every(1))


@pytest.mark.slow
def test_a_stop_waits_for_the_hearing_and_saves_no_wrong_numbers(fit, undisturbed, tmp_path):
    task = flipping(Noisy, worker(1), since=5)()
    task.faults = [Fault(0, 7, "reduce", lambda: until(lambda: mailbox().requests.stop))]
    sections = {"run": {"name": "run"}, "train": GATED | {"eval_every_steps": 100}}
    script = Script({6: lambda trainer: trainer.stop()})
    with pytest.raises(CheckpointError, match="may hold wrong numbers"):
        fit(task, 3, script, faults=every(4), checkpoint={"every_steps": 5}, **sections)
    assert not list(tmp_path.glob("run/checkpoints/*/manifest.json"))
    assert [event.step for event in script.events if event.kind == "dispute"] == [7]
    assert_same_bits(fit(Noisy(), **sections), undisturbed(Noisy(), train=sections["train"]))


def test_a_local_run_does_not_verify(configure):
    result = ElasticTrainer(Regression(), configure(run={"local": True}, faults=every(1))).fit()
    assert ["run.local" in warning for warning in warnings(result)] == [True]


def test_a_metric_cannot_take_the_columns_name(fit):
    class Clashing(Regression):
        def loss(self, model, batch):
            return Loss(super().loss(model, batch), metrics={"verified": 1})

    with pytest.raises(TaskError, match="'verified', a column of"):
        fit(Clashing(), faults=every(1))
