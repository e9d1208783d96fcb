"""Large buffers, whose changes follow the vote on the data group."""

import contextlib
from functools import partial

import pytest
import torch

from elastic import TaskError
from elastic.comm.gloo import GlooGroup
from elastic.config import load_config
from elastic.state import buffers
from elastic.state.patches import BLOCK
from elastic.worker.solo import open_solo
from tests.protection.test_mixed_shards import die_once_committed, miss_the_verdict
from tests.step.test_worst_group import GarblingGroup
from tests.support.devices import as_on_a_gpu
from tests.support.faults import (
    Fault,
    death_after_the_vote,
    events,
    mailbox,
    me,
    miss_the_end,
    settled,
)
from tests.support.reference import assert_matches, assert_same_bits, plain_loop
from tests.support.tasks import GATED, GATED_MESH, Regression

slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def _restoring_the_limit(monkeypatch):
    monkeypatch.setattr(buffers, "WATCHED", buffers.WATCHED)


class Banked(Regression):
    """Its loss reads a bank of 1 MiB. From step 4, it writes four rows behind autograd's back."""

    watched_from = buffers.LARGE

    def setup(self, device):
        super().setup(device)
        buffers.WATCHED = self.watched_from

    def model(self):
        model = super().model()
        model.register_buffer("bank", torch.randn(1024, 256))
        return model

    def loss(self, model, batch):
        value = super().loss(model, batch) * (1 + model.bank[:64].square().mean())
        if (step := self.progress.step) >= 4 and self.progress.training:
            model.bank.data[4 * step : 4 * step + 4] = batch[1].mean()
        return value


@pytest.mark.slow
def test_against_a_plain_loop(fit, configure):
    train = {"micro_batch_size": 20}
    reference = plain_loop(Banked(), configure(train=train))
    assert_matches(fit(Banked(), 2, train=train), reference)


class Metered(Banked):
    """Logs the bytes of each message that a worker receives in step 7, but for gradients."""

    def setup(self, device):
        super().setup(device)
        as_on_a_gpu(lambda rendezvous, rank, size: GlooGroup(rendezvous, "data", rank, size))
        post = GlooGroup.post

        def logging(group, sends, receives):
            for _, tensor in receives if mailbox().step == 6 else ():
                if tensor.dtype == torch.uint8:
                    with open(self.log, "a") as file:
                        print(me(), group._name == "data", tensor.nbytes, file=file)
            return post(group, sends, receives)

        GlooGroup.post = logging


@pytest.mark.slow
def test_each_worker_receives_the_changed_block_once_and_not_in_the_vote(
    fit, undisturbed, tmp_path
):
    log = tmp_path / "log"
    result = fit(Metered(log=log), 4, train=GATED, scaling={"shared_memory": False})
    assert_same_bits(result, undisturbed(Banked(), train=GATED))
    lines = [line.split() for line in log.read_text().splitlines()]
    patches = [(worker, int(size)) for worker, is_data, size in lines if is_data == "True"]
    assert [size for _, size in patches] == [BLOCK + 8] * len(dict(patches)) == [BLOCK + 8] * 3
    assert max(int(size) for _, is_data, size in lines if is_data == "False") < BLOCK


@pytest.mark.parametrize(
    "fault",
    [slow(Fault(0, 5, "reduce", nth=2)), slow(Fault(1, 5, "vote", nth=2))],
    ids=["the source, before it sends", "another, before the second vote"],
)
def test_a_death_between_the_votes(fit, undisturbed, fault):
    result = fit(Banked(faults=[fault]), (1, 3), {2: settled(3), 8: settled(3)}, train=GATED)
    assert_same_bits(result, undisturbed(Banked(), train=GATED))


def test_a_worker_that_missed_the_second_vote_s_end_holds_the_patch(fit, undisturbed, tmp_path):
    voted, die_once_the_vote_has_ended_for_all = death_after_the_vote(tmp_path)
    faults = [
        Fault(0, 5, "update", die_once_the_vote_has_ended_for_all),
        Fault(1, 5, "vote", lambda: miss_the_end(voted), nth=2),
        Fault(2, 5, "update", voted),
    ]
    result = fit(Banked(faults=faults), (1, 3), {2: settled(3)}, train=GATED)
    assert result.history["workers"][5].as_py() == 3
    assert not events(result, "drift")
    assert_same_bits(result, undisturbed(Banked(), train=GATED))


class Garbled(Banked):
    def setup(self, device):
        super().setup(device)
        GarblingGroup.when = ()
        as_on_a_gpu(lambda rendezvous, rank, size: GarblingGroup(rendezvous, "data", rank, size))


@pytest.mark.slow
def test_a_patch_from_an_aborted_source_is_not_applied(fit, undisturbed):
    def garble():
        GarblingGroup.when = (5, "reduce")

    result = fit(Garbled(faults=[Fault(0, 5, "reduce", garble, nth=2)]), 3, train=GATED)
    assert len(events(result, "regroup")) == 2
    assert not events(result, "drift")
    assert_same_bits(result, undisturbed(Banked(), train=GATED))


@pytest.mark.slow
def test_a_shard_s_copy_in_memory_holds_the_patch(fit, undisturbed, tmp_path):
    def shrink(trainer):
        settled(4)(trainer)
        trainer.cluster.resize(2)

    faults = [
        Fault(None, 4, "reduce", partial(miss_the_verdict, tmp_path), nth=2),
        Fault(None, 5, "load", partial(die_once_committed, tmp_path)),
    ]
    sections = {"train": GATED_MESH, "mesh": {"shard": 2}}
    result = fit(Banked(faults=faults), (2, 4), {2: shrink}, **sections)
    assert events(result, "recovery")
    assert not events(result, "rollback")
    assert result.history["workers"].to_pylist()[4:6] == [4, 2]
    assert_same_bits(result, undisturbed(Banked(), 2, **sections))
    unsharded = undisturbed(Banked(), train=GATED_MESH)
    assert torch.equal(result.state_dict()["bank"], unsharded.state_dict()["bank"])


def train_alone(task, configure):
    with open_solo(task, load_config(configure())) as solo:
        for _ in range(12):
            solo.step()


def test_a_write_through_a_kept_address_is_an_error(configure):
    class Aliased(Banked):
        def loss(self, model, batch):
            if self.progress.step == 1:
                self.alias = torch.from_dlpack(model.bank)
            if self.progress.step == 5:
                self.alias[0] = 1
            return Regression.loss(self, model, batch)

    with pytest.raises(TaskError, match="By step 12, the buffer bank was written through"):
        train_alone(Aliased(), configure)


@pytest.mark.parametrize("method", ["loss", "after_update"])
def test_growing_a_watched_buffer_in_place_works_or_says_what_to_do(configure, method):
    class Growing(Banked):
        asks_first = False

        def grow(self, model, caller):
            if caller == method and self.progress.step == 4:
                if self.asks_first:
                    model.bank.data_ptr()
                model.bank.resize_(2000, 256)
                if method == "loss" or self.asks_first:
                    model.bank.fill_(1)

        def loss(self, model, batch):
            value = Regression.loss(self, model, batch)
            self.grow(model, "loss")
            return value

        def after_update(self, model):
            self.grow(model, "after_update")

    train_alone(Growing(watched_from=buffers.WATCHED), configure)
    train_alone(Growing(asks_first=True), configure)
    with contextlib.suppress(TaskError):  # in place of the internal error of some releases
        train_alone(Growing(), configure)
