"""Workers that freeze, hang, drift or cannot be reached.

These show what only real processes can, under short limits. When each limit runs out, and who is
blamed then, is tested on a fake clock in tests/membership/test_timeouts.py.
"""

import os
import platform
import signal
import time

import psutil
import pytest
import torch

from elastic import ClusterError
from elastic.protocol import pings
from tests.faults.transports import gloo_on_demand, no_peers
from tests.support.faults import (
    Fault,
    events,
    freeze,
    lose_messages_to,
    mailbox,
    me,
    settled,
    skip_time,
    until,
)
from tests.support.tasks import GATED, Noisy

SILENCE = {"silence_timeout_s": 2}
APART = {"node_of": lambda worker: f"node-{worker}"}
"""A node for each worker, so that a silent one is pinged."""


def evicted(result):
    return [event.worker for event in events(result, "eviction")]


@pytest.mark.parametrize("phase", ["compute", "update"])
def test_a_frozen_worker_is_evicted_and_nothing_of_it_is_published_when_it_wakes(survives, phase):
    zombie = []

    def spare(trainer):
        settled(2)(trainer)
        trainer.cluster.spared.add(0)
        zombie.append(trainer.cluster.processes[0].process.pid)

    def wake(trainer):
        os.kill(zombie[0], signal.SIGCONT)

    task = Noisy(faults=[Fault(0, 4, phase, freeze)])
    result = survives(
        task,
        (1, 2),
        {2: spare, 6: wake},
        cluster=APART,
        faults=SILENCE,
        checkpoint={"every_steps": 5, "keep": 1},
    )
    assert evicted(result) == [0]
    assert "did not answer" in events(result, "eviction")[0].message
    assert [event.step for event in events(result, "checkpoint")][-2:] == [10, 12]


def test_a_lost_node_that_ray_has_yet_to_notice_costs_no_timeout(survives):
    def report_no_death(trainer):
        settled(2)(trainer)
        trainer.cluster.unnoticed.add(0)

    task, faults = Noisy(faults=[Fault(0, 3, "compute")]), {"silence_timeout_s": 900}
    assert evicted(survives(task, (1, 2), {2: report_no_death}, faults=faults)) == [0]


def freeze_worker_0(trainer):
    process = psutil.Process(trainer.status().workers[0].pid)
    process.suspend()
    until(lambda: process.status() == psutil.STATUS_STOPPED)


@gloo_on_demand
def test_a_worker_whose_kernel_does_not_answer_costs_no_silence_timeout(survives, monkeypatch):
    """test_network.py drops real packets."""

    class Witness(Noisy):
        def setup(self, device):
            pings.kernel_answers = lambda *_: False

    def silence_node_0(trainer):
        port = trainer.cluster.link.owner.supervisor.decisions.snapshot.statuses[0].ping_port
        monkeypatch.setattr(pings, "kernel_answers", lambda _, ports, __: port not in ports)
        freeze_worker_0(trainer)

    script = {2: [settled(2), silence_node_0]}
    result = survives(Witness(), (1, 2), script, cluster=APART, faults={"silence_timeout_s": 900})
    assert evicted(result) == [0]
    assert "its node went silent" in events(result, "eviction")[0].message


@no_peers
def test_the_last_copy_is_waited_for_past_the_silence_timeout(survives):
    def wake(trainer):
        trainer.cluster.signal(0, signal.SIGCONT)

    script = {4: [freeze_worker_0, skip_time(150), wake]}
    assert evicted(survives(Noisy(), 1, script, faults={"silence_timeout_s": 60})) == []


@no_peers
def test_a_last_copy_that_never_wakes_is_given_up_after_the_hang_timeout(fit):
    script = {4: [freeze_worker_0, skip_time(600)]}
    result = fit(Noisy(), 1, script, train=GATED, faults={"hang_timeout_s": 600})
    assert evicted(result) == [0]
    assert [event.step for event in events(result, "rollback")] == [0]


@gloo_on_demand
def test_a_worker_that_hangs_in_getitem_is_evicted_with_its_stack(survives):
    class Stuck(torch.utils.data.Subset):
        def __getitems__(self, indices):
            if me() == 0 and mailbox().step == 3:
                time.sleep(999)
            return super().__getitems__(indices)

    class Hanging(Noisy):
        def dataset(self):
            return Stuck(super().dataset(), range(self.rows))

    result = survives(Hanging(), (1, 3), {2: settled(3)}, faults={"hang_timeout_s": 2.5})
    assert evicted(result) == [0]
    assert "in __getitems__\n    time.sleep(999)" in events(result, "eviction")[0].message


@gloo_on_demand
def test_a_step_that_outlasts_the_silence_timeout_evicts_nobody(survives):
    slow = Fault(1, 2, "compute", lambda: time.sleep(1.5 * SILENCE["silence_timeout_s"]))
    assert evicted(survives(Noisy(faults=[slow]), 2, faults=SILENCE)) == []


def test_of_two_that_cannot_reach_each_other_the_younger_goes(survives):
    task = Noisy(faults=[Fault(0, 3, "reduce", lambda: lose_messages_to(1))])
    result = survives(task, (1, 3), {2: settled(3)}, faults=SILENCE)
    assert evicted(result) == [1]
    assert "cannot reach each other" in events(result, "eviction")[0].message


def test_an_abort_that_hangs_costs_that_process(survives):
    faults = [Fault(0, 3, "reduce", lambda: time.sleep(999)), Fault(1, 3, "reduce")]
    result = survives(Noisy(faults=faults), (1, 3), {2: settled(3)}, faults=SILENCE)
    assert evicted(result) == [0]
    assert "an abort did not free it" in events(result, "eviction")[0].message


class Drifting(Noisy):
    """One worker's memory flips a bit, between the audits of steps 3 and 6."""

    culprit = 0

    def after_update(self, model):
        if self.progress.step == 6 and me() == self.culprit:
            model[0].weight.view(torch.int32)[0, 0] ^= 1


def test_a_replica_that_drifts_is_named_and_healed_from_the_majority(survives):
    result = survives(Drifting(), 3, faults={"audit_every_steps": 3})
    assert [event.worker for event in events(result, "drift")] == [0]


@gloo_on_demand
def test_drift_without_a_majority_stops_the_run(fit):
    with pytest.raises(ClusterError, match=r"drifted apart by step 6, with no majority.*worker 1"):
        fit(Drifting(), 2, train=GATED, faults={"audit_every_steps": 3})


@gloo_on_demand
def test_other_hardware_gets_one_warning_and_follows_the_first(survives):
    class Mixed(Drifting):
        def setup(self, device):
            if me():
                platform.machine = lambda: "another chip"

    result = survives(Mixed(culprit=1), 2, faults={"audit_every_steps": 3})
    (warning,) = events(result, "warning")
    assert "another chip" in warning.message
