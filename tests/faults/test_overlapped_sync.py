"""A generation's audit and hand-over run beside its first step, and change no bit."""

import threading
import time
from collections import Counter

import pytest
import torch

from elastic.data.stream_sampler import StreamSampler
from elastic.protocol.states import Directive
from elastic.state import background_digest
from elastic.worker import hooks, overlapped_sync
from tests.faults.transports import gloo_on_demand
from tests.support.devices import as_on_a_gpu, nccl_group
from tests.support.faults import (
    Fault,
    die,
    die_half_way,
    events,
    mailbox,
    me,
    settled,
    until,
    wrap_groups,
)
from tests.support.kinds import Contrastive
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Noisy, table

slow = pytest.mark.slow
once = pytest.mark.parametrize("shared_memory", [True], ids=["shared"])


class Marking(Noisy):
    """Its workers tell one another, and the test, how far they are. A step has ten leaves."""

    folder = None
    bytes_per_s = 1.0
    """So that a joiner sits its step out, however long the last step took."""

    def setup(self, device):
        super().setup(device)
        overlapped_sync._BYTES_PER_S = self.bytes_per_s

    def mark(self, name):
        with open(self.folder / name, "a") as file:
            file.write(f"{me()}\n")

    def marks(self, name):
        """How often each worker has left it."""
        path = self.folder / name
        return Counter(map(int, path.read_text().split() if path.exists() else ()))

    def await_mark(self, name, times=1):
        until(lambda: self.marks(name).total() >= times, name, timeout_s=30)

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        if self.folder and self.progress.training and not self.progress.rehearsal:
            self.mark(f"step {self.progress.step}")
            self.after_forward(self.progress.step)
        return loss

    def after_forward(self, step):
        pass


class Joined(Marking):
    """The worker after the `donors` joins between steps 3 and 4, where no evaluation is due."""

    donors = 1

    def setup(self, device):
        super().setup(device)
        if self.folder and me() == self.donors:
            hooks.current().on_phase(lambda phase: phase == "reduce" and self.mark("installed"))
            self.await_mark("step 3")

    def after_forward(self, step):
        if step == 3:
            until(lambda: mailbox().assignment.directive > Directive.RUN, "the pause")


def join(run, task, then=(), **sections):
    """`run` is `survives` or `fit`."""
    grow = [settled(task.donors), lambda trainer: trainer.cluster.resize(64)]
    script = {2: grow, 6: list(then)}
    return run(task, (1, task.donors + 1), script, cluster={"capacity": task.donors}, **sections)


@once
def test_a_joiner_computes_at_once_if_that_saves_more_than_its_transfer_takes(survives, tmp_path):
    class Slow(Joined):
        bytes_per_s = overlapped_sync._BYTES_PER_S

        def setup(self, device):
            super().setup(device)
            if self.folder and me() == 1:  # its pass changes BatchNorm's buffers meanwhile
                before_digests(self.await_own_pass)

        def await_own_pass(self):
            until(lambda: self.marks("step 4")[1], "the joiner's pass", timeout_s=30)

        def after_forward(self, step):
            super().after_forward(step)
            time.sleep(0.02 * (step == 3))

    task = Slow(folder=tmp_path)
    join(survives, task)
    assert task.marks("step 4") == {0: 5, 1: 5}


def before_digests(action):
    digest = background_digest.digest

    def delayed(*args, **kwargs):
        action()
        return digest(*args, **kwargs)

    background_digest.digest = delayed


class Interleaved(Joined):
    """Stands still unless every part of the hand-over runs beside the step.

    The state is digested and sent while each donor is in a pass that has changed its buffers.
    """

    def setup(self, device):
        super().setup(device)
        wrap_groups(self.delay_transfer)
        if me() == self.donors:
            before_digests(lambda: self.await_mark("installed"))
        else:
            before_digests(lambda: mailbox().step == 3 and self.await_mark("step 4", self.donors))

    def delay_transfer(self, groups):
        link = groups.control.link

        def late(*peers):
            if mailbox().step == 3:
                self.await_mark("step 4", self.donors)
            link(*peers)

        groups.control.link = late
        return groups

    def after_forward(self, step):
        super().after_forward(step)
        if step == 4:
            self.await_mark("installed")


@gloo_on_demand
def test_the_state_is_digested_and_sent_while_the_donors_compute(survives, tmp_path):
    task = Interleaved(folder=tmp_path, donors=2)
    result = join(survives, task)

    assert task.marks("step 4") == {0: 5, 1: 5}
    assert task.marks("step 5").keys() == {0, 1, 2}
    assert result.history["workers"].to_pylist()[2:] == [2] + [3] * 9


@slow
@once
def test_the_same_over_nccl(survives, tmp_path):
    class OverNccl(Interleaved):
        def setup(self, device):
            as_on_a_gpu(lambda *arguments: nccl_group(*arguments, stub=True)[0])
            super().setup(device)

    task = OverNccl(folder=tmp_path, donors=2)
    join(survives, task)
    assert task.marks("step 4") == {0: 5, 1: 5}


def case(name, *fault, marks=slow, **options):
    return pytest.param(Fault(*fault, **options), id=name, marks=marks)


@gloo_on_demand
@pytest.mark.parametrize(
    "fault",
    [
        case("donor-sending", 0, 3, "transfer", die_half_way, marks=()),
        case("donor-computing", 1, 3, "compute"),
        case("donor-reducing", 0, 3, "reduce"),
        case("donor-comparing", 0, 3, "audit", nth=2),
        case("donor-committing", 1, 3, "update"),
        case("joiner-receiving", 2, None, "transfer", die_half_way),
        case("joiner-installing", 2, None, "update"),
        case("joiner-reducing", 2, None, "reduce"),
        case("joiner-comparing", 2, None, "audit", nth=2),
        case("joiner-committing", 2, None, "update", nth=2),
    ],
)
def test_a_death_at_any_point(survives, tmp_path, fault):
    task = Joined(folder=tmp_path, donors=2, faults=[fault])
    # A wait for a timeout would outlast the test's own.
    result = join(survives, task, faults={"silence_timeout_s": 900, "hang_timeout_s": 900})

    assert [event.worker for event in events(result, "death")] == [fault.worker]
    assert not events(result, "eviction") + events(result, "rollback") + events(result, "drift")


@slow
@once
def test_a_joiner_goes_on_when_its_only_donor_dies_in_that_step(survives, tmp_path):
    class Orphaned(Joined):
        def setup(self, device):
            super().setup(device)
            if me() == 1:
                before_digests(self.await_the_abort)

        def await_the_abort(self):
            until(lambda: mailbox().assignment.aborts or mailbox().step)

        def after_forward(self, step):
            super().after_forward(step)
            if (me(), step) == (0, 4):
                self.await_mark("installed")
                die()

    result = join(survives, Orphaned(folder=tmp_path))
    assert not events(result, "rollback")


@slow
@once
def test_a_joiner_whose_state_does_not_restore_is_refused(survives, tmp_path):
    class Forgetful(Joined):
        def scheduler(self, optimizer):
            scheduler = super().scheduler(optimizer)
            if me() == 1:
                type(scheduler).load_state_dict = lambda self, saved: None
            return scheduler

    task = Forgetful(folder=tmp_path)
    result = join(survives, task, then=[settled(2)], faults={"max_failures": 0})

    (refusal,) = events(result, "eviction")
    assert (refusal.worker, "does not restore" in refusal.message) == (1, True)
    assert not any(1 in task.marks(f"step {step}") for step in range(1, 13))


@slow
@once
def test_a_joiner_that_fails_in_its_first_pass_is_still_a_newcomer(survives, tmp_path):
    def occupied():
        raise torch.OutOfMemoryError("CUDA out of memory")

    task = Joined(folder=tmp_path, faults=[Fault(1, 4, "compute", occupied)])
    result = join(survives, task, faults={"max_failures": 0})
    assert [event.worker for event in events(result, "eviction")] == [1]


@slow
@once
def test_a_write_to_a_parameter_that_no_version_counts_reaches_the_joiner(fit, tmp_path):
    class Clamping(Joined):
        def loss(self, model, batch):
            if self.progress.step == 4 and self.progress.training and not self.progress.rehearsal:
                if self.folder:
                    self.await_mark("installed")
                model[0].weight.data.clamp_(-0.1, 0.1)
            return super().loss(model, batch)

    result = join(fit, Clamping(folder=tmp_path), train=GATED)
    assert_same_bits(result, fit(Clamping(), train=GATED, run={"name": "alone"}))


@slow
@once
@pytest.mark.parametrize(
    ("sections", "computes"),
    [
        ({}, False),
        ({"train": {"skip_steps": [4]}}, False),
        ({"checkpoint": {"every_steps": 3}}, True),
        ({"faults": {"verify_every_steps": 100}}, True),
    ],
    ids=["plain", "skipped", "saved", "verified"],
)
def test_where_the_groups_are_needed_first_the_transfer_ends_first(
    fit, undisturbed, tmp_path, sections, computes
):
    sections = sections | {"train": GATED | sections.get("train", {})}
    task = Joined(folder=tmp_path)
    result = join(fit, task, **sections)

    assert_same_bits(result, undisturbed(Noisy(), train=sections["train"]))
    assert task.marks("step 5").keys() == {0, 1}
    assert (task.marks("step 4")[1] > 1) == computes
    assert len(events(result, "regroup")) == 2


@slow
@once
def test_a_joint_task_waits_for_the_transfer(fit, undisturbed, tmp_path):
    class Joint(Contrastive):
        def setup(self, device):
            marks.setup(device)

        def embed(self, model, batch):
            if self.progress.training and not self.progress.rehearsal:
                marks.mark(f"step {self.progress.step}")
                marks.after_forward(self.progress.step)
            return super().embed(model, batch)

    marks = Joined(folder=tmp_path)
    result = join(fit, Joint(donors=1), train=GATED)

    assert_same_bits(result, undisturbed(Contrastive(), train=GATED))
    assert marks.marks("step 4").keys() == {0, 1}


class Logging(Noisy):
    last = None

    def loss(self, model, batch):
        self.last = batch[1].mean()
        return super().loss(model, batch)

    def after_update(self, model):
        self.last.item()


@slow
@once
@pytest.mark.parametrize("after", [0, 3], ids=["before an update is rehearsed", "later"])
def test_a_joiner_computes_if_the_update_reads_what_loss_left(fit, after):
    result = fit(Logging(faults=[Fault(1, after, "compute")]), 2, train=GATED)
    assert not any("refused" in event.message for event in result.events)


class Streamed(Joined):
    def dataset(self):
        return lambda: iter(table(self.rows))


@slow
@once
def test_a_joiner_follows_a_stream_through_the_step_that_it_sits_out(fit, undisturbed, tmp_path):
    task = Streamed(folder=tmp_path)
    assert_same_bits(join(fit, task, train=GATED), undisturbed(Streamed(), train=GATED))
    assert (task.marks("step 4").keys(), task.marks("step 5").keys()) == ({0}, {0, 1})


@slow
@once
def test_a_stop_does_not_wait_for_a_joiner_to_reach_the_cursor(fit, tmp_path):
    class Lagging(Streamed):
        def setup(self, device):
            super().setup(device)
            if me() == 1:
                catch_up = StreamSampler.catch_up
                StreamSampler.catch_up = lambda sampler: self.lag(sampler) or catch_up(sampler)

        def lag(self, sampler):
            if mailbox().assignment.plan:
                self.mark("lagging")
                until(sampler._host.tick, "the stop", timeout_s=30)

    def stop(trainer):
        trainer.cluster.resize(2)
        threading.Thread(target=lambda: (task.await_mark("lagging"), trainer.stop())).start()

    task = Lagging(folder=tmp_path)
    result = fit(task, (1, 2), {2: stop}, {"capacity": 1}, train=GATED)
    assert (result.metrics["step"], events(result, "eviction")) == (3, [])


class Replaced(Marking):
    """Worker 1 dies in step 4, when worker 0 has computed its five leaves and before its own."""

    def setup(self, device):
        super().setup(device)
        self.passes = 0  # a change to the Task brings a rehearsal on at a join

    def after_forward(self, step):
        self.passes += 1


@once
def test_a_survivor_keeps_its_sums_while_a_spare_steps_in(survives, tmp_path):
    def die_once_the_other_is_done():
        until(lambda: Marking(folder=tmp_path).marks("step 4")[0] == 5)
        die()

    def await_the_spare(trainer):
        until(lambda: "spare" in [worker.state for worker in trainer.status().workers])

    def start_the_spare(trainer):
        trainer.cluster.resize(3)

    task = Replaced(folder=tmp_path, faults=[Fault(1, 3, "load", die_once_the_other_is_done)])
    script = {2: [start_the_spare, await_the_spare]}
    survives(task, 2, script, cluster={"capacity": 2}, scaling={"spares": 1})

    assert task.marks("step 4") == {0: 10}


class Bereaved(Marking):
    """Worker 0 dies as step 4 begins. The others' digests wait until they compute it again."""

    drifts = None

    def setup(self, device):
        super().setup(device)
        hooks.current().on_phase(self.at_phase)
        before_digests(lambda: mailbox().step == 3 and self.await_mark("again"))

    def at_phase(self, phase):
        if (me(), mailbox().step, phase) == (0, 3, "load"):
            until(lambda: len(self.marks("step 4")) == 3, "the others' step 4")
            die()

    def optimizer(self, model):
        self.drift = lambda: model[0].bias.data.add_(1) if me() == self.drifts else None
        hooks.current().on_phase(lambda p: (p, mailbox().step) == ("form", 3) and self.drift())
        return super().optimizer(model)

    def after_forward(self, step):
        if step == 4 and all(member.id for member in mailbox().assignment.plan.members):
            self.mark("again")


@once
@pytest.mark.parametrize("drifts", [pytest.param(None, marks=slow), 2])
def test_after_a_death_the_audit_runs_beside_the_step_and_still_heals(survives, tmp_path, drifts):
    script = {2: [settled(4), lambda trainer: trainer.cluster.resize(0)]}
    result = survives(Bereaved(folder=tmp_path, drifts=drifts), (1, 4), script)

    assert [event.worker for event in events(result, "drift")] == [2] * bool(drifts)
