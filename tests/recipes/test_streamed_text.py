"""The text recipes on shards, Hub datasets and mixtures.

The Hub is a local folder: `load_dataset` prefers one to the Hub's dataset of the same name.
"""

import io
import json
import tarfile
import traceback
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from torch.nn import functional as F

import elastic
from elastic import ConfigError, DataError, Progress
from elastic.cli import main
from elastic.config import load_config
from elastic.data.host import Host
from elastic.data.source import MicroBatchId, Source
from elastic.jobs.plan import plan_job
from elastic.recipes import CausalLM, TextGPT, language
from elastic.util.seeds import seed_all
from tests.support.faults import events
from tests.support.reference import Reference, assert_matches
from tests.support.shaking import assert_survives_shaking
from tests.support.tiny_gpt2 import save_tiny_gpt2

HUB = "hf://datasets/owner/name"
ROWS = [f"row {number} " + "ab" * (number % 5) for number in range(700)]
BOOK = "".join(f"Line {number} of a book.\n" for number in range(20))
MIXTURE = {
    "web": {"path": "shards", "stream": True, "weight": 3},
    "book": {"path": "book.txt", "weight": 1},
}
SMALL = {"width": 8, "layers": 1, "context": 15, "max_eval_samples": 8}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(tmp_path / "cache"))
    for name, value in {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "hf")}.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(datasets.config, name, value)
    monkeypatch.chdir(tmp_path)
    write_rows("shards", ROWS, "jsonl")
    write_rows("owner/name", ROWS)
    Path("book.txt").write_text(BOOK)


def write_rows(folder, rows, suffix="parquet"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for file in Path(folder).iterdir():
        file.unlink()
    for start in range(0, len(rows), 300):
        records = [{"text": row, "id": 1} for row in rows[start : start + 300]]
        file = Path(folder, f"train-{start:04}.{suffix}")
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(records), file, row_group_size=70)
        elif suffix == "tar":
            with tarfile.open(file, "w") as archive:
                for number, record in enumerate(records):
                    member = tarfile.TarInfo(f"{number:04}.text")
                    member.size = len(content := record["text"].encode())
                    archive.addfile(member, io.BytesIO(content))
        else:
            file.write_text("".join(json.dumps(record) + "\n" for record in records))


class Worker:
    """A worker's data, in this process."""

    def __init__(self, task, **train):
        self.warnings = []
        train = {"steps": 10**6, "global_batch_size": 32, "micro_batch_size": 32} | train
        task.setup(torch.device("cpu"))
        host = Host(warn=self.warnings.append)
        self.source = Source(task, load_config({"train": train}), str(id(self)), host)
        self.go_to(0, None)

    def go_to(self, step, cursor):
        self.step = step
        self.source.sampler.follow(step, cursor)

    def read(self):
        sampler = self.source.sampler
        self.step += 1
        sampler.prepare(self.step)
        batch, _ = self.source.load(MicroBatchId(self.step, 0))
        self.cursor, _, self.columns = sampler.end(self.step)
        sampler.follow(self.step, self.cursor)
        return batch

    def epoch(self):
        text = text_of(self.read())
        while not self.cursor["ends_epoch"]:
            text += text_of(self.read())
        return text

    def held_out(self):
        samples = self.source.eval_dataset
        return b"".join(text_of(samples[index]) for index in range(len(samples)))


def text_of(batch):
    return bytes(batch["input_ids"][batch["document_ids"] >= 0].tolist())


def documents(text):
    return [document.decode() for document in text.split(b"\xff")[:-1]]


@pytest.mark.parametrize("kind", ["hub", "parquet", "jsonl", "tar"])
def test_each_row_is_held_out_or_trained_on_once_an_epoch(kind):
    if kind != "hub":
        write_rows("shards", ROWS, kind)
    held = slice(35) if kind == "hub" else slice(-35, None)
    worker = Worker(TextGPT(HUB if kind == "hub" else "shards", stream=True))
    assert documents(worker.held_out()) == ROWS[held]
    first, second = documents(worker.epoch()), documents(worker.epoch())
    assert sorted(first + ROWS[held]) == sorted(second + ROWS[held]) == sorted(ROWS)
    assert first != second
    assert worker.warnings == []


@pytest.mark.parametrize(
    ("suffix", "fraction"),
    [
        ("parquet", 0.05),
        pytest.param("parquet", 0, marks=pytest.mark.slow),
        pytest.param("jsonl", 0.05, marks=pytest.mark.slow),
        pytest.param("jsonl", 0, marks=pytest.mark.slow),
    ],
)
def test_a_hub_dataset_goes_on_exactly_from_its_state_in_any_epoch(suffix, fraction):
    write_rows("owner/name", ROWS, suffix)

    def worker():
        task = TextGPT(HUB, stream=True, context=100, eval_fraction=fraction)
        return Worker(task, shuffle_window=90)

    whole = worker()
    steps = [(text_of(whole.read()), whole.cursor) for _ in range(10)]
    assert whole.cursor["epoch"] >= 2
    for step in (1, 3, 5, 8):
        resumed = worker()
        resumed.go_to(step, steps[step - 1][1])
        assert [text_of(resumed.read()) for _ in range(2)] == [t for t, _ in steps[step : step + 2]]
        assert resumed.warnings == []


def test_weights_are_shares_of_tokens_in_training_and_in_the_evaluation():
    Path("x.txt").write_text("x" * 5000)
    write_rows("y", ["y"] * 900)
    mixture = {"x": {"path": "x.txt", "weight": 1}, "y": {"path": "y", "weight": "3"}}
    mixture["unused"] = {"path": "absent", "weight": 0}
    worker = Worker(TextGPT(mixture, context=9, max_eval_samples=8))
    trained, held_out = text_of(worker.read()), worker.held_out()
    assert (trained.count(b"x"), len(trained)) == (80, 320)
    assert (held_out.count(b"x"), len(held_out)) == (20, 80)


def test_the_end_of_a_single_text_file_is_held_out_and_a_change_shows():
    def opened():
        return Worker(TextGPT({"book": "book.txt"}, context=19), shuffle=False)

    worker = opened()
    first, second = (text_of(worker.read()) for _ in range(2))
    held_out = worker.held_out()
    assert held_out == BOOK[-19:].encode() + b"\xff"
    assert first.startswith(BOOK[:-19].encode())
    assert b"19" not in first + second
    Path("book.txt").write_text(BOOK.replace("Line 3", "Lime 3"))
    assert opened().source.descriptions != worker.source.descriptions


def test_a_file_that_is_read_in_pieces_is_closed_once(monkeypatch):
    monkeypatch.setattr("elastic.recipes.documents.PIECE", 64)
    worker = Worker(TextGPT({"book": "book.txt"}, context=19, eval_fraction=0), shuffle=False)
    assert text_of(worker.read()).startswith(BOOK.encode() + b"\xffLine 0")


def test_a_stream_follows_a_plain_loop(fit):
    task = TextGPT("shards", stream=True, dropout=0, **SMALL)
    train = {"steps": 4, "global_batch_size": 6, "micro_batch_size": 2, "shuffle": False}
    result = fit(task, 2, train=train)

    text = b"".join(row.encode() + b"\xff" for row in ROWS)
    seed_all(0, "model")
    model = task.model()
    optimizer = task.optimizer(model)
    scheduler = language.warmup_cosine(optimizer, 4, task.warmup)
    reference = Reference(model, [optimizer], [], [])
    for batch in torch.tensor(list(text[: 4 * 6 * 16])).view(4, 6, 16):
        loss = F.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
        reference.step(loss)
        scheduler.step()
    assert_matches(result, reference)


def test_padding_is_not_learned():
    task = TextGPT({"book": "book.txt"}, dropout=0, **SMALL)
    model = task.model()
    tokens = torch.tensor([[5, 6, 255, 7, 0, 0]])
    loss = task.loss(
        model, {"input_ids": tokens, "document_ids": torch.tensor([0, 0, 0, 1, -1, -1])}
    )
    torch.testing.assert_close(loss.value, task.loss(model, tokens[:, :4]).value)
    assert loss.weight == 3


def test_a_mixture_survives_shaking(fit):
    result = assert_survives_shaking(fit, TextGPT(MIXTURE, **SMALL))
    assert events(result, "warning") == []
    assert (result.metrics["data_web_samples"], result.metrics["data_book_samples"]) == (144, 48)
    assert result.metrics["data_book_epoch"] >= 1


@pytest.mark.slow
@pytest.mark.usefixtures("warm_libraries")
@pytest.mark.parametrize("loader_workers", [0, 1])
def test_causal_lm_on_all_three_kinds_survives_shaking(fit, tmp_path, loader_workers):
    write_rows("owner/name", ROWS[:40])
    mixture = MIXTURE | {"hub": {"path": HUB, "weight": 4}}
    task = CausalLM(save_tiny_gpt2(tmp_path / "tiny"), mixture, context=16, lr=1e-2)
    train = {"shuffle_window": 16, "loader_workers": loader_workers}
    result = assert_survives_shaking(fit, task, train=train)
    assert events(result, "warning") == []
    assert result.metrics["data_hub_epoch"] >= 2
    assert result.metrics["eval_perplexity"] < result.history["eval_perplexity"][1].as_py()
    assert elastic.replay(task, result, 11).matches


@pytest.mark.slow
def test_the_commands_take_a_mixture(tmp_path):
    mixture = MIXTURE | {"hub": {"path": HUB, "split": "train", "weight": 4}}
    base = str(save_tiny_gpt2(tmp_path / "tiny"))
    config = {
        "task": {"_target_": "elastic.recipes.CausalLM", "model": base, "path": mixture},
        "train": {"steps": 3, "global_batch_size": 4, "micro_batch_size": 2},
        "run": {"name": "mixed", "local": True},
    }
    Path("run.yaml").write_text(yaml.safe_dump(config))
    assert main(["check", "run.yaml", "task.context=16"]) == 0
    assert main(["train", "run.yaml", "task.context=16", "task.path.web.weight=8"]) == 0
    assert main(["replay", "runs/mixed", "2"]) == 0
    assert main(["export", "runs/mixed", "out"]) == 0
    assert Path("out/config.json").exists()
    job = plan_job("run.yaml", [f"run.storage_path={tmp_path}", "task.path.web.weight=8"])
    assert job.entrypoint.endswith("task.path.web.weight=8")
    with pytest.raises(ConfigError, match="holds a secret"):
        plan_job("run.yaml", [f"run.storage_path={tmp_path}", "task.path.web.path=s3://a:b@c/d"])


def test_no_file_of_a_run_and_no_error_has_a_uris_credentials(configure):
    secret = "s3://id:hunter2@bucket/web"
    task = TextGPT(MIXTURE | {"off": {"path": secret, "stream": True, "weight": 0}}, **SMALL)
    result = elastic.ElasticTrainer(task, configure(run={"local": True}, train={"steps": 1})).fit()
    files = [file for file in Path(result.path).rglob("*") if file.is_file()]
    assert {"config.yaml", "manifest.json"} <= {file.name for file in files}
    assert [file for file in files if b"hunter2" in file.read_bytes()] == []
    unknown = "nowhere://id:hunter2@bucket/web"
    for source in ({"path": [secret]}, {"path": unknown}, {"path": unknown, "stream": True}):
        with pytest.raises(elastic.ElasticError, match="://bucket/web") as caught:
            TextGPT({"web": source}).dataset()
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("recipe", [TextGPT, lambda *a, **k: CausalLM("gpt2", *a, **k)])
@pytest.mark.parametrize(
    ("path", "arguments", "message"),
    [
        ({}, {}, "needs a name for each source"),
        ({"path": "a"}, {}, "needs a name for each source"),
        ({"a b": "a"}, {}, "'a b' cannot name"),
        ({"a": {"weight": 1}}, {}, "path.a.path is None"),
        ({"a": {"path": "a", "wieght": 1}}, {}, "path.a.wieght is unknown.*weight"),
        ({"a": {"path": HUB, "revision": "v1"}}, {}, "NAME@REVISION"),
        ({"a": {"path": "a", "weight": "lots"}}, {}, "weight of a is 'lots'"),
        ({"a": {"path": "a", "weight": 0.7}, "b": "b"}, {}, "only some sources"),
        ({"a": {"path": "a", "stream": "maybe"}}, {}, "path.a.stream is 'maybe'"),
        ({"a": HUB}, {"subset": "en"}, "subset belongs in a source"),
        (HUB, {"subset": "en"}, "subset is 'en'.*stream: true"),
        ("shards", {"stream": True, "split": "test"}, "split is 'test'.*hf://"),
    ],
)
def test_a_wrong_argument_is_named(recipe, path, arguments, message):
    with pytest.raises(ConfigError, match=message):
        recipe(path, **arguments)


@pytest.mark.parametrize(("path", "arguments"), [(HUB, {}), ("a.jsonl", {"text_field": "body"})])
def test_text_gpt_does_not_read_rows_as_raw_bytes_by_mistake(path, arguments):
    with pytest.raises(ConfigError, match="add stream: true"):
        TextGPT(path, **arguments)


@pytest.mark.parametrize(
    ("path", "arguments", "message"),
    [
        (HUB, {"text_field": "body"}, r"no field 'body'.*\['text', 'id'\]"),
        (HUB, {"text_field": "id"}, "'id' holds a int, not text"),
        (HUB, {"split": "dev"}, "Cannot stream hf://datasets/owner/name.*dev"),
        ("shards", {"text_field": "body"}, "body"),
        ("one", {}, "1 rows: too few"),
    ],
)
def test_unusable_data_is_named(path, arguments, message):
    write_rows("one", ["only"])
    with pytest.raises(DataError, match=message):
        Worker(TextGPT(path, stream=True, **arguments)).read()


def test_the_path_and_the_arguments_choose_what_the_hub_streams(monkeypatch):
    calls = []
    local = datasets.load_dataset("owner/name", split="train", streaming=True)
    monkeypatch.setattr(datasets, "load_dataset", lambda *a, **k: calls.append((a, k)) or local)
    Worker(TextGPT(f"{HUB}@refs%2Fpr%2F1", stream=True, subset="en", split="test")).read()
    options = {"split": "test", "revision": "refs/pr/1", "streaming": True}
    assert calls == [(("owner/name", "en"), options)]


def test_epochs_of_unknown_length_are_refused():
    task = TextGPT("shards", stream=True)
    task.progress = Progress(0, 0, Worker(task, steps=None, epochs=1).source.total_steps, True)
    with pytest.raises(ConfigError, match=r"Give train\.steps in place of train\.epochs"):
        task.scheduler(task.optimizer(task.model()))
