"""FSDP2 x tensor parallel."""

import json
import math
import time
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from elastic import ConfigError, Loss, TaskError
from elastic.comm.shards import local
from tests.support.faults import Fault, events, kill, mailbox, me, members, settled
from tests.support.reference import assert_matches, assert_same_bits, plain_loop
from tests.support.tasks import Noisy, Regression, Speller, Tokens

TRAIN = {"steps": 6, "global_batch_size": 12, "micro_batch_size": 2, "clip_norm": 2.0}
EVALUATED = TRAIN | {"steps": 8, "eval_every_steps": 2}
slow = partial(pytest.param, marks=pytest.mark.slow)


def mesh(shard, tensor=1):
    return {"shard": shard, "tensor": tensor}


@pytest.mark.parametrize(("shard", "tensor", "replicas"), [(2, 1, 2), (1, 2, 2), (2, 2, 1)])
def test_a_mesh_trains_to_the_unsharded_reference(
    fit, undisturbed, configure, shard, tensor, replicas
):
    task = Tokens(rows=25, optimizer_name="SGD")  # an epoch's last batch has one sample
    result = fit(task, shard * tensor * replicas, train=TRAIN, mesh=mesh(shard, tensor))
    assert_matches(result, plain_loop(task, configure(train=TRAIN)))
    alone = undisturbed(task, train=TRAIN)
    assert result.metrics["eval_loss"] == pytest.approx(alone.metrics["eval_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("shard", "phase"), [(2, "compute"), (2, "reduce"), (2, "vote"), slow(3, "compute")]
)
def test_a_kill_keeps_the_bits_and_the_other_processes(fit, undisturbed, shard, phase):
    pids = []

    def note_pids(trainer):
        settled(2 * shard)(trainer)
        pids.append({worker.pid for worker in members(trainer)})

    task = Tokens(faults=[Fault(1, 3, phase)])
    script = {2: note_pids, 6: note_pids}
    result = fit(task, (shard, 2 * shard), script, train=EVALUATED, mesh=mesh(shard))
    assert_same_bits(result, undisturbed(Tokens(), shard, train=EVALUATED, mesh=mesh(shard)))
    assert len(pids[0] & pids[1]) == 2 * shard - 1
    assert not events(result, "rollback")


@pytest.mark.slow
def test_with_no_whole_replica_left_the_run_goes_on_from_its_checkpoint(fit):
    def save(trainer):
        trainer.checkpoint()

    task, sections = (
        Tokens(faults=[Fault(3, 5, "compute")]),
        {"train": EVALUATED, "mesh": mesh(2, 2)},
    )
    result = fit(task, 4, {4: save}, **sections)
    assert [event.step for event in events(result, "rollback")] == [4]
    assert_same_bits(result, fit(Tokens(), 4, **sections))


@pytest.mark.parametrize(
    ("first", "second"), [((2, 2), (1, 1)), slow((1, 1), (2, 2)), ((3, 1), (1, 2))]
)
def test_a_checkpoint_resumes_on_another_mesh(fit, configure, first, second):
    for shape, steps in ((first, 3), (second, 6)):
        train = TRAIN | {"steps": steps}
        result = fit(
            Tokens(), math.prod(shape), train=train, mesh=mesh(*shape), run={"name": "moved"}
        )
    assert_matches(result, plain_loop(Tokens(), configure(train=TRAIN)), 1e-4)


def test_each_worker_holds_and_writes_only_its_shard(fit):
    result = fit(Tokens(), 2, train=TRAIN, mesh=mesh(2))
    for position in range(2):
        suffix = f"-0000{position}-of-00002.safetensors"
        assert load_file(f"{result.checkpoint.path}/model{suffix}")["blocks.0.up.weight"].shape == (
            10,
            10,
        )
        state = load_file(f"{result.checkpoint.path}/training{suffix}")
        assert state["optimizers/0/state/blocks.0.up.weight/exp_avg"].shape == (10, 10)


def test_fp16_offload_batchnorm_and_dropout_on_a_mesh_keep_their_bits_across_a_kill(fit):
    train = EVALUATED | {"precision": "fp16", "offload_optimizer": True}
    result = fit(
        Noisy(), (2, 4), {2: settled(4), 4: [kill(0), settled(4)]}, train=train, mesh=mesh(2)
    )
    plain = fit(Noisy(), 2, train=train | {"offload_optimizer": False}, mesh=mesh(2))
    assert set(result.history["skipped"].to_pylist()) == {True, False}
    assert_same_bits(result, plain)


def test_an_overflow_on_one_shard_skips_the_step_everywhere(fit):
    class Overflowing(Tokens):
        def loss(self, model, batch):
            def spoil(gradient):
                return gradient * (math.inf if self.progress.step == 2 and me() == 1 else 1)

            if self.progress.step == 1:
                model.blocks[0].up.bias.register_hook(spoil)
            return super().loss(model, batch)

    result = fit(Overflowing(), 2, train=TRAIN | {"steps": 3}, mesh=mesh(1, 2))
    assert result.history["skipped"].to_pylist() == [False, True, False]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes, self.never = (nn.Linear(8, 1) for _ in range(3))
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.gain * self.always(x) + (self.sometimes(x) if x[0, 0] > 1 else 0)


def test_unused_parameters_empty_shards_and_scalars(fit, configure):
    class Branches(Regression):
        def model(self):
            return Branching()

    result = fit(Branches(), 2, train=TRAIN, mesh=mesh(2))
    assert_matches(result, plain_loop(Branches(), configure(train=TRAIN), accumulate=True))
    with open(f"{result.checkpoint.path}/state.json") as file:
        stepped = {key.split("/")[3] for key in json.load(file)["follows"]}
    assert stepped == {"always.weight", "always.bias", "sometimes.weight", "sometimes.bias"}


class OnMeta(Tokens):
    def model(self):
        with torch.device("meta"):
            return Speller()

    def parallelize(self, model, mesh):
        assert all(parameter.is_meta for parameter in model.parameters())
        return super().parallelize(model, mesh)

    def optimizer(self, model):
        weight = model.blocks[0].up.weight
        assert local(weight).numel() * self.workers == weight.numel()
        assert model.head.weight is model.embed.weight
        return super().optimizer(model)


def test_a_model_on_the_meta_device_starts_the_same_on_any_mesh(fit):
    sharded = fit(OnMeta(workers=4), 4, train=TRAIN, mesh=mesh(2, 2))
    alone = fit(OnMeta(workers=1), train=TRAIN)
    torch.testing.assert_close(sharded.state_dict(), alone.state_dict(), rtol=1e-3, atol=1e-4)


def test_a_meta_parameter_that_nothing_initialises_is_named(fit):
    class Blank(Regression):
        def model(self):
            with torch.device("meta"):
                return Branching()

    with pytest.raises(TaskError, match=r"gain was built on the meta device.*reset_parameters"):
        fit(Blank())


def test_an_exception_in_a_whole_replica_is_the_users(fit):
    class Raising(Tokens):
        def loss(self, model, batch):
            if me() == 1 and self.progress.step == 2:
                raise KeyError("no such label")
            return Loss(super().loss(model, batch).value)

    with pytest.raises(TaskError, match="KeyError: 'no such label'"):
        fit(Raising(), 2, train=TRAIN, mesh=mesh(2))


def test_the_rank_that_waits_in_a_collective_is_not_blamed_for_a_hang(fit):
    task = Tokens(faults=[Fault(3, 3, "compute", lambda: time.sleep(999))])
    faults = {"hang_timeout_s": 6}
    result = fit(task, (2, 4), {2: settled(4)}, train=EVALUATED, mesh=mesh(2), faults=faults)
    assert [event.worker for event in events(result, "eviction")] == [3]


def test_the_rank_that_waits_for_its_siblings_model_is_not_blamed(fit):
    class Stuck(Tokens):
        def model(self):
            if me() == 3:
                time.sleep(1.5)
                mailbox().phases.enter("build")  # so that the waiter is the first to be overdue
                time.sleep(999)
            return super().model()

    def grow(trainer):
        trainer.cluster.resize(4)
        settled(4)(trainer)

    faults = {"startup_timeout_s": 4}
    sections = {"train": EVALUATED, "mesh": mesh(2), "faults": faults}
    result = fit(Stuck(), (2, 4), {2: grow}, {"capacity": 2}, **sections)
    assert [event.worker for event in events(result, "eviction")] == [3]


def test_a_tensor_mesh_needs_a_plan(fit):
    with pytest.raises(ConfigError, match=r"mesh.tensor is 2.*parallelize"):
        fit(Regression(), 2, mesh=mesh(1, 2))
