"""Iterables, mixtures, packing and plans, read in this process as a worker reads them."""

import itertools
import json
import operator
import random
from collections import Counter, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch

from elastic import ConfigError, DataError, ElasticTrainer, TaskError
from elastic.config import load_config
from elastic.data import Mixture, Packed, Planned, spooled
from elastic.data.host import Host
from elastic.data.source import MicroBatchId, Source
from elastic.state.codec import decode, encode
from elastic.testing import check
from tests.data import kinds
from tests.data.kinds import SIZE, TRAIN, Numbers, documents, numbers


class Collecting(Numbers):
    def collate(self, samples):
        return samples


class Reading:
    """A worker's data, without the worker."""

    def __init__(self, make, evaluation=None, **train):
        self.warnings = []
        config = load_config({"train": TRAIN | {"steps": 10**6} | train})
        task = Collecting(make, evaluation)
        self.source = Source(task, config, str(random.SystemRandom().random()), self._host())
        self.sampler = self.source.sampler
        self.step, self.cursor = 0, None
        self.sampler.follow(0, None)

    def _host(self):
        return Host(warn=self.warnings.append)

    def steps(self, count):
        batches = []
        while len(batches) < count and not self.source.ends_after(self.step):
            self.step += 1
            self.sampler.prepare(self.step)
            ids = [MicroBatchId(self.step, i) for i in range(self.sampler.micro_batches(self.step))]
            batches.append([sample for each in ids for sample in self.source.load(each)[0]])
            self.cursor, _, self.columns = self.sampler.end(self.step)
            self.sampler.follow(self.step, self.cursor)
        return batches

    def samples(self, steps):
        return list(itertools.chain(*self.steps(steps)))

    def resume(self, other):
        """From `other`'s cursor, as a checkpoint keeps it."""
        tensors = {}
        tree = json.dumps(encode(other.cursor, "cursor", tensors.__setitem__))
        self.step, self.cursor = other.step, decode(json.loads(tree), tensors.__getitem__)
        self.sampler.follow(self.step, self.cursor)
        self.sampler.catch_up()
        return self


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    kinds.write_files(folder)
    return str(folder)


def batched_map(files):
    return kinds.hugging_face(files).map(lambda rows: rows, batched=True, batch_size=4)


def nested(_):
    inner = Mixture({"x": documents(0, 11), "y": [[1, 2, 3]] * 3})
    return Mixture({"a": Packed(inner, 4), "b": Packed(documents(50, 70), 4)}, {"a": 1, "b": 0.3})


@pytest.mark.parametrize(
    "make",
    [
        lambda files: kinds.globally_shuffled,
        lambda files: numbers(),
        lambda files: numbers(40),
        lambda files: kinds.Resumable(),
        lambda files: kinds.OwnGenerator(),
        lambda files: kinds.Offset(clears=True),
        lambda files: kinds.Offset(clears=False),
        lambda files: Packed(documents(0, 64), 9),
        kinds.hugging_face,
        lambda files: kinds.hugging_face(files).shuffle(1, buffer_size=6),
        batched_map,
        kinds.web_dataset,
        nested,
    ],
)
def test_a_resume_after_any_step_goes_on_with_the_same_samples(files, make):
    whole = repr(Reading(lambda: make(files)).steps(17))
    first = Reading(lambda: make(files))
    spare = Reading(lambda: make(files))
    done = []
    for step in range(1, 15):
        done += first.steps(1)
        resumed = Reading(lambda: make(files)).resume(first)
        assert repr(done + resumed.steps(17 - step)) == whole
        spare.resume(first)
    assert repr(done + spare.steps(3)) == whole


@pytest.mark.parametrize(
    ("size", "drop_last", "sizes"),
    [(42, False, [8] * 5 + [2]), (42, True, [8] * 5), (40, False, [8] * 5), (3, False, [3])],
)
def test_an_epoch_ends_with_its_data(size, drop_last, sizes):
    reading = Reading(lambda: numbers(size), steps=None, epochs=2, drop_last=drop_last)
    assert reading.source.total_steps is None
    assert [len(batch) for batch in reading.steps(99)] == sizes * 2


def test_records_are_shuffled_within_their_window_and_otherwise_each_epoch():
    order = [row["n"] for row in Reading(lambda: numbers).samples(12)]
    assert [n // 10 for n in order] == [n // 10 for n in range(SIZE)] * 2
    assert list(range(SIZE)) != order[:SIZE] != order[SIZE:]


def test_a_source_with_a_state_dict_resumes_without_reading_the_past(tmp_path):
    first = Reading(lambda: kinds.Resumable(4000))
    first.steps(400)
    Reading(lambda: kinds.Resumable(4000, tmp_path / "reads")).resume(first).steps(1)
    reads = list(map(int, (tmp_path / "reads").read_text().split()))
    assert [n for n in reads if 300 <= n < 3190] == []
    assert max(reads) > 3200


def test_a_state_dict_that_loses_records_is_named(files):
    def make():
        return kinds.hugging_face(files).shuffle(1, buffer_size=6)

    assert "does not go on exactly" in Reading(make).warnings[0]
    assert Reading(lambda: kinds.hugging_face(files)).warnings == []


def test_a_long_source_without_a_state_dict_gets_one_warning(monkeypatch):
    monkeypatch.setattr("elastic.data.iterables._LONG_WAY", 25)
    reading = Reading(lambda: numbers(99))
    reading.steps(12)
    assert ["has no state_dict()" in warning for warning in reading.warnings] == [True]


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Packed(data, 3)])
def test_a_resume_on_other_records_is_refused(wrap):
    def make(changed):
        return lambda: wrap(lambda: ([n + (n == changed)] for n in range(900)))

    first = Reading(make(None))
    first.steps(30)
    with pytest.raises(DataError, match=r"dataset\(\) gives other records here"):
        Reading(make(200)).resume(first)


def test_a_shuffle_without_a_seed_is_named_before_the_first_step(files):
    class Unseeded(kinds.OwnGenerator):
        def __init__(self):
            self.random = random.Random()

    for make in (Unseeded, lambda: kinds.web_dataset(files).shuffle(20)):
        with pytest.raises(TaskError, match="other records each time"):
            Reading(make)


def test_a_loaded_state_that_lingers_only_in_a_later_file_loses_no_records():
    class Files(kinds.Resumable):
        first_file = skip = at = 0

        def __iter__(self):
            skip, self.skip = self.skip, 0
            for n in range(300 * self.first_file + skip, 900):
                self.at = n + 1
                yield {"n": n}
            self.at = 0

        def load_state_dict(self, state):
            self.at = int(state["at"])
            self.first_file, self.skip = divmod(self.at, 300)

    train = {"global_batch_size": 100, "micro_batch_size": 100}
    first = Reading(Files, **train)
    first.steps(7)
    resumed = Reading(Files, **train).resume(first)
    assert resumed.steps(15) == first.steps(15)


def test_a_state_that_counts_the_epochs_holds_in_the_next_one():
    class Curriculum(kinds.Resumable):
        epoch = skip = 0

        def __iter__(self):
            self.at, self.skip = self.skip, 0
            while self.at < 20 + 10 * self.epoch:
                self.at += 1
                yield {"n": self.at}
            self.at, self.epoch = 0, self.epoch + 1

        def state_dict(self):
            return {"at": self.at, "epoch": self.epoch}

        def load_state_dict(self, state):
            vars(self).update(state, skip=state["at"])

    first = Reading(Curriculum)
    first.steps(5)
    resumed = Reading(Curriculum).resume(first)
    assert resumed.steps(15) == first.steps(15)
    assert not resumed.warnings


def test_a_source_is_not_asked_for_an_epoch_that_the_run_lacks():
    class OneEpoch(kinds.Resumable):
        def set_epoch(self, epoch):
            assert epoch == 0

    assert len(Reading(OneEpoch, steps=None, epochs=1).samples(99)) == SIZE


def test_reading_and_planning_leave_the_tasks_progress_as_it_was():
    class Ramp(Collecting):
        def dataset(self):
            def plan(step):
                assert (self.progress.step, self.progress.total_steps) == (step, 9)
                return [range((step - 1) * 8, step * 8)]

            return Planned(numbers(), plan)

    task = Ramp(None)
    source = Source(task, load_config({"train": TRAIN | {"steps": 9}}), "", Host())
    source.sampler.follow(0, None)
    source.announce(2)
    source.sampler.prepare(9)
    assert task.progress.step == 2


def test_a_length_gives_the_number_of_steps_and_a_wrong_one_a_warning():
    def claiming(length):
        return type("Sized", (kinds.Plain,), {"__len__": lambda self: length})

    for length, total, warnings in [(SIZE, 12, 0), (30, 8, 2)]:
        reading = Reading(claiming(length), steps=None, epochs=2)
        assert (reading.source.total_steps, len(reading.steps(99))) == (total, 12)
        assert len(reading.warnings) == warnings


def test_a_mixture_has_exact_shares_and_each_source_its_own_epochs():
    sources = {"web": lambda: range(100, 150), "code": range(7), "off": [None]}
    reading = Reading(lambda: Mixture(sources, {"web": 0.75, "code": 0.25, "off": 0}))
    batches = reading.steps(14)
    assert {sum(n < 100 for n in batch) for batch in batches} == {2}
    code = [n for batch in batches for n in batch if n < 100]
    assert [sorted(code[at : at + 7]) for at in range(0, 28, 7)] == [list(range(7))] * 4
    assert code[:7] != code[7:14]
    assert reading.columns == {
        "data_code_samples": 28,
        "data_code_epoch": 3,
        "data_web_samples": 84,
        "data_web_epoch": 1,
    }


def test_packing_keeps_every_token_and_marks_the_documents():
    rows = [[1, 2, 3], [], {"input_ids": np.array([4, 5, 6]), "labels": [-100, 5, -100]}, b"\7"]
    (batch,) = Reading(lambda: Packed(rows, 5), steps=None, epochs=1, shuffle=False).steps(9)
    assert [{key: value.tolist() for key, value in sample.items()} for sample in batch] == [
        {
            "input_ids": [1, 2, 3, 4, 5],
            "labels": [-100, 2, 3, -100, 5],
            "position_ids": [0, 1, 2, 0, 1],
            "document_ids": [0, 0, 0, 1, 1],
        },
        {
            "input_ids": [6, 7, 0, 0, 0],
            "labels": [-100] * 5,
            "position_ids": [0, 0, 0, 1, 2],
            "document_ids": [0, 1, -1, -1, -1],
        },
    ]


def test_each_token_is_packed_once_an_epoch():
    reading = Reading(lambda: Packed(documents(1, 100), 6), steps=None, epochs=2)
    tokens = [s["input_ids"][s["document_ids"] >= 0].tolist() for s in reading.samples(99)]
    assert Counter(itertools.chain(*tokens)) == {d: 2 * (d % 7 + 1) for d in range(1, 101)}


def test_a_plan_chooses_the_micro_batches():
    reading = Reading(lambda: Planned(["a", "b", "c", "d"], lambda step: [[3], np.arange(step)]))
    assert reading.steps(2) == [["d", "a"], ["d", "a", "b"]]
    assert reading.sampler.micro_batches(2) == 2


def test_an_evaluation_stream_is_read_once_and_must_end(monkeypatch):
    reading = Reading(lambda: numbers, evaluation=lambda: numbers(5))
    assert list(map(reading.source.eval_dataset.__getitem__, range(5))) == list(numbers(5))
    assert reading.source.eval_sets[None].batches == 3
    monkeypatch.setattr(spooled, "MOST_SAMPLES", 1000)
    with pytest.raises(TaskError, match="It must end"):
        Reading(lambda: numbers, evaluation=itertools.count)


USED_UP = iter(range(300))


@pytest.mark.parametrize(
    ("make", "train", "message"),
    [
        (lambda: iter([]), {}, "the iterable is empty"),
        (lambda: lambda: None, {}, "function that returned a NoneType"),
        (lambda: USED_UP, {}, "in dataset.., not in setup"),
        (lambda: numbers(3), {"drop_last": True}, "drop_last leaves nothing"),
        (lambda: Mixture({"a": [1]}), {"steps": None, "epochs": 1}, "Give train.steps"),
        (lambda: Mixture({"a": [1], "b": []}), {}, r"\['b'\] returned no samples"),
        (lambda: Mixture({"a": "x.jsonl"}), {}, r"\['a'\] returned a str"),
        (lambda: Mixture({"a": [1]}, {"b": 1}), {}, "one number for each source: a"),
        (lambda: Mixture({"a": [1]}, {"a": -1}), {}, "weight of a is -1"),
        (lambda: Mixture({"a": [1]}, {"a": 0}), {}, "all weights are 0"),
        (lambda: Mixture({"a\n": [1]}), {}, "cannot name"),
        (lambda: Mixture({"a_b": [1], "a": Mixture({"b": [1]})}), {}, "share the column"),
        (lambda: Packed(["text"], 4), {}, "got a str .* tokenize="),
        (lambda: Packed([[0.5]], 4), {}, "a list of 1 floats"),
        (lambda: Packed([{"input_ids": [1], "labels": [1, 2]}], 4), {}, "one integer for each"),
        (lambda: Packed([[]], 4), {}, "nothing to pack"),
        (lambda: Packed([[1]], 0), {}, "length is 0"),
        (lambda: Packed(Planned([[1]], lambda step: [[0]]), 4), {}, "goes around everything"),
        (lambda: Planned([1], lambda step: [[step - 1]]), {}, r"plan\(2\) gives the index 1"),
        (lambda: Planned([1], lambda step: [0]), {}, "list of micro-batches"),
        (lambda: Planned([1], lambda step: [[]]), {}, "micro-batch 0 is empty"),
        (lambda: Planned(numbers, lambda step: [[0, 1]]), {}, "samples 2 to 3 once"),
        (lambda: Planned([1], lambda _, n=itertools.count(): [[next(n)]]), {}, "step alone"),  # noqa: B008
    ],
)
def test_bad_data_is_refused_with_its_cause(make, train, message):
    with pytest.raises((TaskError, ConfigError), match=message):
        Reading(make, **train).steps(2)


def test_released_cursors_and_orders_still_hold():
    def make():
        sources = {"a": documents(0, 30), "b": [[n] * 3 for n in range(100, 120)]}
        return Packed(Mixture(sources, {"a": 2, "b": 1}), 4)

    saved = json.loads(Path(__file__).with_name("cursor-format-2.json").read_text())
    reading = Reading(make)
    reading.step, reading.cursor = saved["step"], decode(saved["cursor"], {}.__getitem__)
    resumed = Reading(make).resume(reading)
    assert resumed.source.descriptions["dataset()"] == saved["description"]
    assert [sample["input_ids"].tolist() for sample in resumed.samples(2)] == saved["next"]


def local(configure, task, **sections):
    config = configure(1, **sections)
    config["run"] |= {"local": True, "name": "same"}
    return ElasticTrainer(task, config).fit()


def test_a_finished_run_of_unknown_length_resumes_for_more_epochs_and_not_for_fewer(configure):
    task = Numbers(kinds.Plain)
    train = TRAIN | {"eval_every_steps": None, "skip_steps": [2]}
    for epochs, steps in [(1, 6), (1, 6), (2, 12)]:
        result = local(configure, task, train=train | {"epochs": epochs})
        assert result.metrics["step"] == steps
        assert result.metrics["eval_loss"] is not None
        assert json.loads(Path(result.path, "run.json").read_text())["state"] == "finished"
        assert [event.message for event in result.events if event.kind == "warning"] == []
    with pytest.raises(ConfigError, match=r"past the 1 of train\.epochs"):
        local(configure, task, train=train | {"epochs": 1})
    with pytest.raises(ConfigError, match="shuffle_window of 10, and is now"):
        local(configure, task, train=train | {"epochs": 3, "shuffle_window": 11})


def test_a_run_that_is_past_the_length_that_its_iterable_claims_resumes(configure):
    task = Numbers(type("Short", (kinds.Plain,), {"__len__": lambda self: 8}))
    for epochs in (1, 2):
        assert (
            local(configure, task, train=TRAIN | {"epochs": epochs}).metrics["step"] == 6 * epochs
        )


def test_a_tokenizer_without_python_frames_is_blamed_and_not_the_trainer(configure):
    task = Numbers(lambda: Packed([{}], 4, tokenize=operator.itemgetter("ids")))
    with pytest.raises(TaskError, match="The Task raised"):
        local(configure, task, train=TRAIN)


def test_a_record_that_cannot_be_copied_is_blamed_and_not_the_trainer(configure):
    class Pair(namedtuple("Pair", "n double")):
        def __new__(cls, n):
            return super().__new__(cls, n, 2 * n)

    with pytest.raises(TaskError, match="The Task raised"):
        local(configure, Numbers(lambda: map(Pair, range(SIZE))), train=TRAIN)


def test_check_takes_streams_and_names_a_state_that_cannot_be_saved(configure):
    class Opaque(kinds.Resumable):
        def state_dict(self):
            return super().state_dict() | {"file": Path("a")}

    config = configure(train=TRAIN | {"epochs": 1})
    check(Numbers(lambda: numbers(3), numbers), config)
    with pytest.raises(TaskError, match=r"dataset\(\)/stream/state/file is a PosixPath"):
        check(Numbers(Opaque), config)


def test_a_schedule_over_an_unknown_length_says_what_to_do(configure):
    class Scheduled(Numbers):
        def scheduler(self, optimizer):
            return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.progress.total_steps)

    with pytest.raises(TaskError, match=r"give train\.steps in place"):
        local(configure, Scheduled(kinds.Plain), train=TRAIN | {"epochs": 1})
