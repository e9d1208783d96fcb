"""The step against a group that behaves like NCCL at its worst."""

import time

import pytest
import torch

from elastic.comm.gloo import GlooGroup
from elastic.comm.group import Group, GroupBroken
from tests.support.devices import as_on_a_gpu
from tests.support.faults import Fault, events, mailbox, me, settled, until
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Noisy


class WorstGroup(GlooGroup):
    """An exchange hangs on a dead peer until the abort, then leaves garbage and reports success."""

    depth = Group.depth
    start = Group.start

    def exchange(self, sends, receives):
        self._swallow(lambda: GlooGroup.exchange(self, sends, receives), [t for _, t in receives])

    def allreduce(self, tensor):
        self._swallow(lambda: GlooGroup.allreduce(self, tensor), [tensor])

    def _swallow(self, call, targets):
        try:
            call()
        except GroupBroken:
            until(lambda: self.aborted)
            for target in targets:
                target.view(torch.uint8).fill_(0x3C)  # finite, so that no overflow gives it away


class LateGroup(WorstGroup):
    """Also, a state transfer's calls return at once, and the data comes only with `confirm`.

    A reduction's cannot be late here: its sums rely on a stream's order, and the CPU has none.
    """

    pending = ()

    def exchange(self, sends, receives):
        if any(tensor.dtype != torch.uint8 for _, tensor in [*sends, *receives]):
            return super().exchange(sends, receives)
        for _, target in receives:
            target.fill_(0x3C)
        self.pending = [*self.pending, (sends, receives)]

    def confirm(self):
        pending, self.pending = self.pending, ()
        for sends, receives in pending:
            super().exchange(sends, receives)
        super().confirm()


class GarblingGroup(LateGroup):
    """Worker 0 is aborted once, yet still signals its peers, which finish normally on garbage."""

    when = None
    """(finished steps, phase)."""
    garbling = False

    def exchange(self, sends, receives):
        self.garbling |= (me(), mailbox().step, mailbox().phases.read()[0]) == (0, *self.when)
        if self.garbling:
            sends = [(peer, tensor.clone()) for peer, tensor in sends]
            for _, tensor in sends:
                tensor.view(torch.uint8).fill_(0x3C)
        super().exchange(sends, receives)

    def confirm(self):
        super().confirm()
        if self.garbling:
            GarblingGroup.when = ()
            time.sleep(0.3)  # the peers get as far as they can
            self.abort()
            self.check()


class OnWorstGroup(Noisy):
    garbles = ()

    def setup(self, device):
        super().setup(device)
        GarblingGroup.when = self.garbles
        as_on_a_gpu(lambda rendezvous, rank, size: GarblingGroup(rendezvous, "data", rank, size))


@pytest.mark.parametrize(
    "fault", [Fault(1, 3, "reduce"), Fault(0, 4, "transfer")], ids=["step", "join"]
)
def test_no_buffer_of_an_aborted_exchange_is_applied(fit, undisturbed, fault):
    def hold_replacements(trainer):
        settled(4)(trainer)
        trainer.cluster.resize(0)

    def allow_replacements(trainer):
        trainer.cluster.resize(4)
        settled(4)(trainer)

    faults = [Fault(2, 3, "compute"), fault] if fault.phase == "transfer" else [fault]
    script = {2: hold_replacements, 4: allow_replacements}
    result = fit(OnWorstGroup(faults=faults), (1, 4), script, train=GATED)
    assert_same_bits(result, undisturbed(Noisy(), train=GATED))


def test_garbage_from_an_aborted_peer_stays_in_no_padding(fit, undisturbed):
    result = fit(OnWorstGroup(garbles=(3, "reduce")), 3, train=GATED)
    assert len(events(result, "regroup")) == 2
    assert_same_bits(result, undisturbed(Noisy(), train=GATED))


def test_garbage_from_an_aborted_donor_is_not_installed(fit, undisturbed):
    def grow(trainer):
        trainer.cluster.resize(2)
        until(lambda: trainer.status().generation == 3, "the second try")

    task = OnWorstGroup(garbles=(4, "transfer"))
    result = fit(task, (1, 2), {4: grow}, {"capacity": 1}, train=GATED)
    assert not events(result, "drift")
    assert result.history["workers"].to_pylist() == [1] * 4 + [2] * 8
    assert_same_bits(result, undisturbed(Noisy(), train=GATED))


def test_nor_of_an_aborted_allreduce(fit):
    train = GATED | {"deterministic": False}
    result = fit(OnWorstGroup(faults=[Fault(1, 3, "reduce")]), (1, 3), {2: settled(3)}, train=train)
    alone = fit(Noisy(), train=train).history["loss"].to_pylist()
    assert result.history["loss"].to_pylist() == pytest.approx(alone, rel=1e-3)
