"""Whole runs on data without an index, through kills, joins and resumes."""

import itertools
import os
import time
from functools import partial

import psutil
import pytest

import elastic
from elastic import ElasticTrainer, TaskError
from elastic.data import Mixture, Packed, Planned, Shards
from tests.data import kinds
from tests.data.kinds import SIZE, TRAIN, Numbers, Tokens, documents, numbers, numbers_by_step
from tests.support.faults import Fault, Script, die, events, kill, members, resize, settled, until
from tests.support.local import LocalTrainer
from tests.support.reference import assert_matches, assert_same_bits, plain_loop
from tests.support.shaking import shaken

TWO_EPOCHS = TRAIN | {"steps": None, "epochs": 2}
SIZES = [8, 8, 8, 8, 8, 2] * 2
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    kinds.write_files(folder)
    return str(folder)


def calm(configure, task, **sections):
    config = configure(1, **sections)
    config["run"]["local"] = True
    return ElasticTrainer(task, config).fit()


KINDS = {
    "function": lambda files: kinds.globally_shuffled,
    "generator": lambda files: numbers(),
    "torch": lambda files: kinds.Plain(),
    "state_dict": lambda files: kinds.Resumable(),
    "own generator": lambda files: kinds.OwnGenerator(),
    "hugging face": kinds.hugging_face,
    "hugging face, shuffled": lambda files: kinds.hugging_face(files).shuffle(1, buffer_size=6),
    "webdataset": kinds.web_dataset,
    "shards": lambda files: Shards(f"{files}/*.jsonl"),
}


@pytest.mark.parametrize(
    ("kind", "loader_workers"),
    [
        ("function", 0),
        ("state_dict", 1),
        ("shards", 1),
        *(slow(kind, 2) for kind in KINDS),
        *(slow(kind, 0) for kind in KINDS if kind != "function"),
    ],
)
def test_each_sample_comes_once_an_epoch_with_the_same_bits(fit, files, kind, loader_workers):
    task = Numbers(partial(KINDS[kind], files))
    result = shaken(fit, task, train=TWO_EPOCHS | {"loader_workers": loader_workers})
    assert_same_bits(result, fit(task, 1, train=TWO_EPOCHS))
    steps = numbers_by_step(result, SIZES)
    assert [sorted(itertools.chain(*epoch)) for epoch in (steps[:6], steps[6:])] == [
        list(range(SIZE))
    ] * 2
    assert steps[0] != steps[6]
    assert result.history["epoch"].to_pylist() == [0] * 6 + [1] * 6
    assert [event.message for event in events(result, "finish")] == ["Finished at step 12"]


def packed_mixture():
    sources = {"long": documents(0, 90), "short": documents(100, 5), "listed": [[7, 8], [9]]}
    return Packed(Mixture(sources, {"long": 5, "short": 2, "listed": 1}), 5)


def ramp(step):
    first = sum(range(step))
    return [[index] for index in reversed(range(first, first + step))]


@pytest.mark.parametrize(
    ("task", "loader_workers"),
    [
        (Tokens(packed_mixture, lambda: Packed(documents(0, 9), 5)), 0),
        slow(Tokens(packed_mixture, lambda: Packed(documents(0, 9), 5)), 2),
        (Numbers(lambda: Planned(numbers, ramp), numbers), 1),
        slow(Numbers(lambda: Planned(list(numbers(78)), ramp)), 1),
        slow(Numbers(lambda: Mixture({"a": list(numbers(9)), "b": kinds.Resumable(30)})), 1),
    ],
)
def test_mixed_packed_and_planned_data_keep_their_bits(fit, configure, task, loader_workers):
    result = shaken(fit, task, train=TRAIN | {"loader_workers": loader_workers})
    assert_same_bits(result, calm(configure, task, train=TRAIN))
    replay = elastic.replay(task, result, 10)
    assert replay.matches
    assert len(replay.worst.sample_losses) == len(replay.worst.indices)


def test_an_unshuffled_stream_trains_as_a_plain_loop_over_its_records(configure):
    train = TWO_EPOCHS | {"shuffle": False}
    result = calm(configure, Numbers(lambda: numbers), train=train)
    listed = Numbers(lambda: list(numbers()))
    assert_matches(result, plain_loop(listed, configure(train=train), accumulate=True))


def test_on_a_mesh_webdataset_is_not_split_and_a_lost_replica_goes_back(fit, files):
    task = Numbers(partial(kinds.web_dataset, files))
    sections = {"train": TWO_EPOCHS, "mesh": {"shard": 2}, "checkpoint": {"every_steps": 3}}
    result = fit(task, 2, {8: kill(1)}, **sections)
    assert events(result, "rollback")
    steps = numbers_by_step(result, SIZES)
    assert sorted(itertools.chain(*steps[6:])) == list(range(SIZE))


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["load", "compute", "reduce", "vote", "update"])
def test_a_kill_inside_an_epochs_last_step_loses_no_sample(fit, phase):
    task = Numbers(kinds.Resumable, faults=[Fault(0, 5, phase, die)])
    result = fit(task, (1, 2), {2: settled(2)}, train=TWO_EPOCHS)
    assert_same_bits(result, fit(Numbers(kinds.Resumable), 1, train=TWO_EPOCHS))


def test_a_spare_reads_along_and_then_starts_the_run_again(fit, configure):
    task = Numbers(kinds.Plain)
    result = fit(task, 1, {8: kill(0)}, train=TWO_EPOCHS, scaling={"spares": 1})
    assert events(result, "rollback")
    assert_same_bits(result, calm(configure, task, train=TWO_EPOCHS))


def test_a_joiner_reads_past_the_records_before_it_is_let_in(fit, tmp_path):
    def source():
        from tests.support.faults import mailbox

        for row in numbers(800):
            status = mailbox().status
            if status.worker > 1 and status.built is not None:
                with open(tmp_path / "as a member", "a") as file:
                    file.write(f"{row['n']}\n")
            yield row

    train = TRAIN | {"steps": 44, "eval_every_steps": 20}
    script = {20: resize(1), 40: resize(2)}
    result = fit(Numbers(lambda: source), (1, 2), script, train=train)
    assert result.metrics["workers"] == 2
    assert min(map(int, (tmp_path / "as a member").read_text().split())) >= 320


def test_a_source_that_differs_between_workers_is_named_in_the_first_step(fit):
    def own_part():
        return ({"n": os.getpid() + n} for n in range(SIZE))

    task = Numbers(lambda: Mixture({"same": numbers, "split": own_part}))
    with pytest.raises(
        TaskError, match=r"dataset\(\)\['split'\] differs between workers, by step 1"
    ):
        fit(task, 2, train=TRAIN)


def test_a_worker_whose_reader_dies_goes_on_with_the_same_bits(fit, configure):
    class ByStep(Numbers):
        def loss(self, model, batch):
            return super().loss(model, batch + self.progress.step)

    def kill_reader(trainer):
        children = psutil.Process(members(trainer)[0].pid).children()
        max(children, key=lambda child: child.pid).kill()

    task = ByStep(lambda: partial(numbers, 9999))
    train = TRAIN | {"steps": 60, "eval_every_steps": 10}
    result = fit(task, 1, {10: kill_reader}, train=train | {"loader_workers": 1})
    assert "loader processes died" in events(result, "drain")[0].message
    assert_same_bits(result, calm(configure, task, train=train))


@pytest.mark.slow
def test_a_long_way_to_the_cursor_is_shown_and_a_stop_does_not_wait_for_it(configure, tmp_path):
    def source():
        for row in numbers(9999):
            if row["n"] > 300 and (tmp_path / "resumed").exists():
                time.sleep(0.05)
            yield row

    def stop_once_shown(trainer):
        until(lambda: "read its way" in trainer.status().waiting_for, "the explanation")
        trainer.stop()

    train = TRAIN | {"global_batch_size": 100, "micro_batch_size": 100, "eval_every_steps": None}
    config = configure(1, train=train | {"steps": 90})
    LocalTrainer(Numbers(lambda: source), config).fit()
    (tmp_path / "resumed").touch()
    config["train"]["steps"] = 99
    script = Script({"regroup": stop_once_shown})
    assert LocalTrainer(Numbers(lambda: source), config, [script]).fit().metrics["step"] == 90
