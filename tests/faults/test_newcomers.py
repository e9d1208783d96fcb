"""Once training has begun, nothing that happens to a newcomer ends the run."""

import os
from itertools import pairwise

import pytest
import torch

from elastic import ClusterError, TaskError
from elastic.membership import newcomers
from elastic.rundir.storage import Folder
from tests.support.faults import Fault, Script, events, kill, mailbox, me, members, settled, until
from tests.support.tasks import GATED, Noisy

STRICT = {"max_failures": 0}


@pytest.fixture
def shared_memory():
    return True


def grow(trainer):
    trainer.cluster.resize(64)


class Throttled(Noisy):
    """The method `where` raises on the workers in `unlucky`."""

    where, unlucky = "", ()

    def maybe(self, method):
        if method == self.where and me() in self.unlucky:
            raise OSError(f"429 Too Many Requests, for request {me()}")

    def setup(self, device):
        self.maybe("setup")

    def dataset(self):
        self.maybe("dataset")
        return super().dataset()

    def model(self):
        self.maybe("model")
        return super().model()

    def loss(self, model, batch):
        if not self.progress.rehearsal:
            self.maybe("loss")
        return super().loss(model, batch)


@pytest.mark.parametrize("where", ["setup", "dataset", "model"])
def test_a_joiner_that_raises_is_refused_and_asked_for_again(survives, where):
    task = Throttled(where=where, unlucky=(1, 2, 3))
    result = survives(task, (1, 2), {2: [grow, settled(2)]}, cluster={"capacity": 1}, faults=STRICT)
    assert [event.worker for event in events(result, "eviction")] == [1, 2, 3]
    assert [event.worker for event in events(result, "join")] == [0, 4]
    (warning,) = events(result, "warning")
    assert f", in {where}\n" in warning.message, "its traceback"
    assert "OSError: 429" in warning.message


def test_a_spare_that_raises_is_refused(survives):
    def has_a_spare(trainer):
        until(lambda: [w.id for w in trainer.status().workers if w.state == "spare"] == [2])

    task = Throttled(where="model", unlucky=(1,))
    sections = {"cluster": {"capacity": 1}, "scaling": {"spares": 1}, "faults": STRICT}
    assert len(events(survives(task, 1, {2: [grow, has_a_spare]}, **sections), "warning")) == 1


def occupied():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize("phase", ["transfer", "update", "compute"])
def test_a_joiner_whose_gpu_is_occupied_costs_the_members_nothing(survives, phase):
    def joins(trainer):
        until(lambda: trainer.status().generation > 1)

    task = Noisy(faults=[Fault(1, None, phase, occupied)])
    script = {2: [grow, joins], 6: settled(2)}
    result = survives(task, (1, 2), script, cluster={"capacity": 1}, faults=STRICT)
    assert [event.worker for event in events(result, "eviction")] == [1]
    assert "out of memory" in events(result, "warning")[0].message


def test_an_error_that_a_joiner_meets_first_still_ends_the_run(fit):
    class Failing(Noisy):
        def loss(self, model, batch):
            assert self.progress.step < 3 or self.progress.rehearsal, "a bad sample"
            return super().loss(model, batch)

    with pytest.raises(TaskError, match=r"(?s)worker 0.*a bad sample"):
        fit(Failing(), (1, 2), {2: [grow, settled(2)]}, {"capacity": 1}, train=GATED)


def test_replacements_that_keep_dying_are_asked_for_at_growing_intervals(survives):
    class Dying(Noisy):
        def setup(self, device):
            if 1 < me() < 8:
                os._exit(1)

    script = {2: settled(2), 4: [kill(1), settled(2)]}
    result = survives(Dying(), (1, 2), script, faults={"max_failures": 1})
    deaths = [event.time for event in events(result, "death")][1:]
    pauses = [later - earlier for earlier, later in pairwise(deaths)]
    assert len(deaths) == 6
    assert all(
        pause >= least for pause, least in zip(pauses[1:], [0.1, 0.2, 0.4, 0.8], strict=True)
    )
    (warning,) = events(result, "warning")
    assert "growing intervals" in warning.message


def test_with_no_member_left_newcomers_are_tried_until_the_startup_timeout(fit):
    def run_out_of_time(trainer):
        until(lambda: any(w.id > 3 for w in trainer.status().workers), "more than max_failures")
        trainer.cluster.skipped_s += trainer.config.faults.startup_timeout_s

    task = Throttled(where="setup", unlucky=range(1, 99))
    faults = {"max_failures": 1, "silence_timeout_s": 900}
    with pytest.raises(ClusterError, match=r"startup_timeout_s.*keep failing.*429"):
        fit(task, 1, {4: [kill(0), run_out_of_time]}, train=GATED, faults=faults)


def test_before_the_run_has_begun_an_error_is_raised_at_once(fit):
    script = Script()
    with pytest.raises(TaskError, match="429"):
        fit(Throttled(where="dataset", unlucky=(1,)), 2, script)
    assert not events(script, "eviction")


def test_a_node_without_the_storage_is_avoided_for_a_while(survives, monkeypatch):
    monkeypatch.setattr(newcomers, "FIRST_PAUSE_S", 0.3)
    monkeypatch.setattr(newcomers, "_BAN_PAUSES", 50)

    class Unshared(Noisy):
        def setup(self, device):
            if me() in (1, 2):
                at = Folder.at
                Folder.at = staticmethod(lambda location: at(f"{location}-elsewhere"))

    avoided = []

    def replace_one(trainer):
        trainer.cluster.skipped_s += 30
        trainer.drain(members(trainer)[1].id)
        until(lambda: len(trainer.cluster.avoided) > 3)
        avoided.extend(trainer.cluster.avoided)

    cluster = {"node_of": lambda worker: "b" if worker in (1, 2) else "a", "capacity": 1}
    script = {2: [grow, settled(2), replace_one]}
    result = survives(Unshared(), (1, 2), script, cluster=cluster, faults=STRICT)
    assert [avoided[1], avoided[2], avoided[-1]] == [set(), {"b"}, set()]
    assert "cannot use" in events(result, "warning")[0].message


@pytest.mark.parametrize("spares", [0, 1])
def test_the_successor_of_the_last_veteran_fails_in_its_first_update(survives, spares):
    def drain(trainer):
        until(lambda: not spares or "spare" in [w.state for w in trainer.status().workers])
        trainer.drain(0)
        until(lambda: 0 not in [w.id for w in trainer.status().workers])

    def in_step_5():
        if mailbox().status.holds is not None:
            occupied()

    task = Noisy(faults=[Fault(1, 4, "update", in_step_5)])
    sections = {"cluster": {"capacity": 1}, "scaling": {"spares": spares}}
    result = survives(task, 1, {2: [grow] * spares, 4: drain}, **sections)
    assert [event.worker for event in events(result, "eviction")] == [1]
    assert events(result, "checkpoint")[0].step == 4


def test_a_joiner_fails_after_the_last_veteran_while_another_has_the_state(survives):
    task = Throttled(where="loss", unlucky=(1,))
    script = {4: [grow, settled(3), kill(0)]}
    result = survives(task, (1, 3), script, cluster={"capacity": 1})
    assert [event.worker for event in events(result, "eviction")] == [1]
    assert not events(result, "rollback")


def test_a_task_that_fails_on_every_successor_is_raised_in_the_end(fit):
    task = Throttled(where="loss", unlucky=range(1, 99))
    script = {4: [lambda trainer: trainer.checkpoint(), kill(0)]}
    with pytest.raises(TaskError, match=r"(?s)worker 2.*429"):
        fit(task, 1, script, train=GATED, faults={"max_failures": 2})


def test_at_a_fixed_size_joiners_do_not_count_as_failures(survives):
    task = Throttled(where="loss", unlucky=(2, 3, 4))
    result = survives(task, 2, {4: kill(1)}, faults={"max_failures": 1})
    assert [event.worker for event in events(result, "eviction")] == [2, 3, 4]
