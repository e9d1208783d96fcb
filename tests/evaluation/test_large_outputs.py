"""Outputs that are too large for every worker to get: one joins them, to the same results."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from elastic import Loss
from elastic.step import eval_parcels
from tests.evaluation.scoring import Evaluator, Predicting, assert_same, eval_columns
from tests.support.faults import Fault, events, me, settled
from tests.support.kinds import changed
from tests.support.reference import assert_same_bits

TRAIN = {"steps": 4, "eval_every_steps": 2}


class Wide(Predicting):
    """Each sample's output has `width` floats. `eval_metrics` notes its worker in `log`."""

    eval_rows = 24
    width = 1 << 16
    log = None

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        if self.progress.training:
            return loss
        wide = loss.outputs["predicted"].expand(-1, 1 if self.progress.rehearsal else self.width)
        return Loss(loss.value, outputs={"row": batch[2], "wide": wide})

    def eval_metrics(self, outputs):
        if self.progress.rehearsal:
            return {}
        assert outputs["row"].tolist() == list(range(self.eval_rows))
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{me()}\n")
        return {"last": outputs["wide"][:, -1].sum()}


def evaluations(result):
    return [eval_columns(row) for row in result.history.to_pylist()]


@pytest.fixture
def alone(undisturbed):
    return undisturbed(Wide(), 1, train=TRAIN)


def test_one_worker_joins_them_and_another_if_that_one_dies(fit, alone, tmp_path):
    task = Wide(log=tmp_path / "log", faults=[Fault(0, 4, "transfer", nth=2)])
    result = fit(task, 2, train=TRAIN)
    assert evaluations(result) == evaluations(alone)
    assert task.log.read_text().split() == ["0", "1"]
    assert events(result, "warning") == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "mesh", "fault"),
    [
        (3, {}, Fault(1, 4, "transfer", nth=2)),
        (3, {}, Fault(2, 4, "load", nth=2)),
        (3, {}, Fault(0, 4, "audit")),  # just before eval_metrics
        (4, {"shard": 2}, Fault(0, 4, "transfer", nth=2)),
        (4, {"shard": 2}, Fault(1, 4, "transfer", nth=4)),  # while the siblings exchange
        (4, {"shard": 2}, Fault(3, 4, "transfer")),
    ],
)
def test_a_kill_in_training_changes_no_metric(workers, mesh, fault, fit, undisturbed):
    sections = {"train": TRAIN | {"global_batch_size": 6}, "mesh": mesh}

    def grow(trainer):  # only now, so that workers 0 and 1 come first, whoever boots faster
        trainer.cluster.resize(workers)
        settled(workers)(trainer)

    result = fit(Wide(faults=[fault]), (2, workers), {2: grow}, {"capacity": 2}, **sections)
    assert evaluations(result) == evaluations(undisturbed(Wide(), 2, **sections))


@pytest.mark.parametrize(
    ("workers", "mesh", "fault"),
    [
        (2, {}, Fault(0, None, "transfer", nth=40)),  # in the second round
        pytest.param(2, {}, Fault(1, None, "transfer", nth=40), marks=pytest.mark.slow),
        pytest.param(2, {}, Fault(0, None, "save"), marks=pytest.mark.slow),
        pytest.param(4, {"shard": 2}, Fault(0, None, "transfer", nth=9), marks=pytest.mark.slow),
    ],
)
def test_a_kill_in_an_evaluation_alone_changes_no_output(workers, mesh, fault, trained, evaluate):
    task = partial(Wide, eval_rows=300, width=1 << 12)
    expected = evaluate(task(), trained.path, run={"local": True})
    sections = {"mesh": mesh, "train": {"global_batch_size": 6}}
    assert_same(evaluate(task(faults=[fault]), trained.path, workers, **sections), expected)


def halve_rate(task):
    task.made.param_groups[0]["lr"] /= 2


def halve_weights(task):
    task.made.param_groups[0]["params"][0].data /= 2


def halve_attribute(task):
    task.scale /= 2


def halve_data(task):
    task.data.tensors[0].div_(2)


class Changing(Wide):
    scale = 1.0

    def dataset(self):
        self.data = super().dataset()
        return self.data

    def optimizer(self, model):
        self.made = super().optimizer(model)
        return self.made

    def eval_metrics(self, outputs):
        if not self.progress.rehearsal:
            self.change(self)
        return super().eval_metrics(outputs)


@pytest.mark.parametrize(
    "change",
    [
        halve_rate,
        pytest.param(halve_weights, marks=pytest.mark.slow),
        pytest.param(halve_attribute, marks=pytest.mark.slow),
        pytest.param(halve_data, marks=pytest.mark.slow),
    ],
)
def test_an_eval_metrics_that_changes_something_runs_on_every_worker(change, fit, tmp_path):
    result = fit(Changing(change=change, log=tmp_path / "log"), 2, train=TRAIN)
    assert sorted((tmp_path / "log").read_text().split()) == ["0", "0", "1", "1"]
    assert_same_bits(result, fit(Changing(change=change), train=TRAIN, run={"local": True}))


@pytest.mark.parametrize(
    "change", [halve_rate, pytest.param(halve_weights, marks=pytest.mark.slow)]
)
def test_a_kill_before_the_others_have_made_that_change_does_not_repeat_it(change, fit):
    kill = Fault(1, 2, "transfer", nth=5)  # it has sent its four scores, and is to get the others
    result = fit(Changing(change=change, faults=[kill]), 2, train=TRAIN)
    assert_same_bits(result, fit(Changing(change=change), train=TRAIN, run={"local": True}))


def test_a_parcel_keeps_types_and_strides():
    tensors = [
        torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.rand(4, 4)[1:, ::2],
        torch.rand(3).bfloat16(),
        torch.tensor(True),
        torch.empty(0, 2),
        torch.rand(2, dtype=torch.cfloat).conj(),
    ]
    arrays = (np.arange(6).reshape(2, 3).T, np.array(["a", "bc"]), np.array([{}]), np.array(1.5))
    parcel = eval_parcels.pack({"tensors": tensors, "arrays": arrays, "other": [None, "text"]})
    value, blocks = eval_parcels.unpack(parcel.outline)
    for block, sent in zip(blocks, parcel.blocks, strict=True):
        block.copy_(sent)
    assert value["other"] == [None, "text"]
    for got, sent in zip(value["tensors"], tensors, strict=True):
        torch.testing.assert_close(got, sent, rtol=0, atol=0, check_stride=True)
    assert isinstance(value["arrays"], tuple)
    for got, sent in zip(value["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def watch_memory(self, device):
    """Notes by how much the worker has grown at most, since it began to score."""
    from elastic.worker import hooks

    before = []

    def note(phase):
        if phase == "evaluate" and not before:
            Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
            before.append(megabytes("VmRSS"))
        if before:
            with open(self.folder / f"grown-{me()}", "a") as file:
                file.write(f"{megabytes('VmHWM') - before[0]}\n")

    mailbox = hooks.current().mailbox
    send = mailbox.note
    mailbox.note = lambda message: (note("save"), send(message))  # the run may end with it
    hooks.current().on_phase(note)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [6, 240], ids=["2 micro-batches", "80 micro-batches"])
@pytest.mark.parametrize("call", ["fit", "evaluate"])
def test_200_megabytes_take_one_worker_at_most_500(call, rows, trained, configure, tmp_path):
    task = changed(Wide, setup=watch_memory, folder=tmp_path)
    task.eval_rows = rows
    task.width = 200_000_000 // 4 // rows
    trainer = Evaluator(task, configure(2, train={"steps": 2}))
    trainer.fit() if call == "fit" else trainer.evaluate(trained.path)
    first, second = (float((tmp_path / f"grown-{n}").read_text().split()[-1]) for n in range(2))
    print("GROWN", call, rows, first, second)
    assert 200 < first <= 2.5 * 200
    assert second <= 0.75 * 200  # its own half
