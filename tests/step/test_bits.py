"""The cluster does not show in a single bit of the result."""

import ast
import os
import time

import psutil
import pytest
import torch
from torch import nn

from elastic.step.reduce import buckets, buffer_pool
from tests.support.faults import Fault, events, kill, me, members, resize, settled, until
from tests.support.reference import assert_same_bits, bits
from tests.support.tasks import Noisy, Tokens

TRAIN = {"global_batch_size": 22, "micro_batch_size": 2, "clip_norm": 1.0, "eval_every_steps": 2}


@pytest.mark.parametrize(
    ("precision", "offload"),
    [
        ("fp32", False),
        ("bf16", True),
        ("fp16", False),
        pytest.param("fp32", True, marks=pytest.mark.slow),
        pytest.param("bf16", False, marks=pytest.mark.slow),
        pytest.param("fp16", True, marks=pytest.mark.slow),
    ],
)
def test_one_to_four_workers_with_kills_joins_and_a_resume(fit, undisturbed, precision, offload):
    train = TRAIN | {"precision": precision, "offload_optimizer": offload, "steps": 16}
    alone = undisturbed(Noisy(), train=train | {"offload_optimizer": False})
    script = {
        2: settled(4),
        4: resize(3),
        6: resize(2),
        8: [kill(0), settled(2)],
        10: resize(1),
        12: lambda trainer: trainer.stop(),
    }
    run = {"name": "disturbed"}
    stopped = fit(Noisy(), (1, 4), script, train=train, run=run)
    assert stopped.history["workers"].to_pylist()[2:] == [4, 4, 3, 3, 2, 2, 2, 2, 1, 1]
    resumed = fit(Noisy(), 3, train=train, run=run)
    assert not all(resumed.history["skipped"].to_pylist())
    assert_same_bits(resumed, alone)


class SmallBuckets(Noisy):
    """Many buckets, so that they go out during backward."""

    def setup(self, device):
        super().setup(device)
        buckets.BUCKET_BYTES["cpu"] = 256

    width = 160


@pytest.mark.parametrize("layout", ["aabb", "abbb", "abcd", "aaabb"])
def test_any_spread_over_nodes(fit, undisturbed, layout):
    spread = fit(SmallBuckets(), len(layout), cluster={"node_of": layout.__getitem__}, train=TRAIN)
    assert_same_bits(spread, undisturbed(SmallBuckets(), train=TRAIN))


class TwoBuffers(SmallBuckets):
    """Sums are moved in batches and offloaded, as on a GPU."""

    def setup(self, device):
        super().setup(device)
        buffer_pool.is_accelerator = lambda device: True


def test_a_gpus_way_of_summing_keeps_the_bits_across_a_kill_and_a_join(fit, undisturbed):
    train = TRAIN | {"global_batch_size": 54}
    task = TwoBuffers(faults=[Fault(1, 4, "compute", nth=7)])
    result = fit(task, (1, 3), {2: settled(3), 6: settled(3)}, train=train)
    assert_same_bits(result, undisturbed(SmallBuckets(), train=train))


def test_another_seed_gives_other_bits(fit, undisturbed):
    assert bits(undisturbed(Noisy(), train=TRAIN)) != bits(
        fit(Noisy(), train=TRAIN, run={"seed": 1})
    )


@pytest.mark.parametrize("phase", ["load", "compute", "reduce", "vote", "update"])
def test_a_kill_in_any_phase_restarts_no_survivor_and_repeats_no_step(fit, undisturbed, phase):
    pids = []

    def note_pids(trainer):
        settled(3)(trainer)
        pids.append({worker.id: worker.pid for worker in members(trainer)})

    task = SmallBuckets(faults=[Fault(0, 5, phase)])
    result = fit(task, (1, 3), {2: note_pids, 8: note_pids}, train=TRAIN)
    assert_same_bits(result, undisturbed(SmallBuckets(), train=TRAIN))
    assert [(pids[0][w], pids[1][w]) for w in (1, 2)] == [(pids[0][w],) * 2 for w in (1, 2)]
    assert [event.worker for event in events(result, "death")] == [0]
    assert not events(result, "rollback")


def test_a_tied_weight_stays_one_tensor_across_a_join_and_a_resume(fit):
    class Watched(Tokens):
        def after_update(self, model):
            assert model.head.weight is model.embed.weight

    script = {2: resize(1), 4: resize(2), 6: lambda trainer: trainer.stop()}
    fit(Watched(), (1, 2), script, train=TRAIN, run={"name": "tied"})
    result = fit(Watched(), 2, train=TRAIN, run={"name": "tied"})
    assert_same_bits(result, fit(Watched(), train=TRAIN))
    assert torch.equal(result.state_dict()["head.weight"], result.state_dict()["embed.weight"])


def test_loader_processes_change_no_bit_and_end_with_their_worker(fit, undisturbed):
    children = []

    def note_children(trainer):
        settled(2)(trainer)
        children.extend(c for w in members(trainer) for c in psutil.Process(w.pid).children())

    script = {2: note_children, 4: [kill(0), settled(2)], 8: resize(1)}
    result = fit(Noisy(), (1, 2), script, train=TRAIN | {"loader_workers": 2})
    assert_same_bits(result, undisturbed(Noisy(), train=TRAIN))
    assert len(children) == 4
    until(lambda: not psutil.wait_procs(children, 0)[1], "the loader processes to end")


def test_each_micro_batch_has_its_own_masks_and_each_sample_comes_once_an_epoch(fit, tmp_path):
    class Logging(Noisy):
        def model(self):
            return nn.Linear(1, 1)

        def dataset(self):
            return torch.arange(23)

        def loss(self, model, batch):
            if self.progress.training and not self.progress.rehearsal:
                with open(tmp_path / f"seen-{os.getpid()}", "a") as file:
                    print((self.progress.epoch, batch.tolist(), torch.rand(()).item()), file=file)
            return model(torch.ones(1)).sum()

        eval_dataset = dataset

    train = {"epochs": 3, "global_batch_size": 7, "micro_batch_size": 2, "eval_every_steps": 2}
    fit(Logging(), (1, 3), {2: resize(1), 6: resize(3), 10: resize(2)}, train=train)
    seen = [
        ast.literal_eval(line)
        for f in tmp_path.glob("seen-*")
        for line in f.read_text().splitlines()
    ]
    for epoch in range(3):
        assert sorted(i for e, batch, _ in seen if e == epoch for i in batch) == list(range(23))
    assert len({draw for *_, draw in seen}) == len(seen)


def test_a_slow_worker_gets_fewer_micro_batches_and_the_bits_stay(fit):
    class Uneven(Noisy):
        def loss(self, model, batch):
            time.sleep(0.1 if me() == 1 and self.progress.training else 0)
            return super().loss(model, batch)

    train = TRAIN | {"steps": 8, "drop_last": True}
    shares = []
    result = fit(Uneven(), 2, {8: lambda t: shares.append(until(lambda: _uneven(t)))}, train=train)
    assert_same_bits(result, fit(Noisy(), train=train))
    assert shares[0][0] > 0.7 > 0.3 > shares[0][1]
    assert events(result, "rebalance")


def _uneven(trainer):
    shares = [worker.share for worker in members(trainer)]
    return shares if shares[0] > 0.6 else None
