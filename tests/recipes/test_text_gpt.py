import argparse
import gzip
import tracemalloc

import pytest
import torch

from elastic import ConfigError, DataError, ElasticError, Progress
from elastic.recipes import TextGPT
from elastic.task import set_progress
from tests.support.faults import events
from tests.support.reference import assert_matches, plain_loop


def predicted(dataset):
    return b"".join(bytes(dataset[i][1:].tolist()) for i in range(len(dataset)))


def test_a_folder_is_its_text_files_in_name_order_with_the_tail_held_out(tmp_path):
    files = {
        "b/deep.md": "0123456789é".encode(),
        "a.txt": b"abcdefg",
        "c.txt": b"",
        "d": b"ABCDEF",
        ".hidden": b"no",
        "picture.png": b"no\0",
        "runs/one/run.json": b"no",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    task = TextGPT(tmp_path, context=4, eval_fraction=0.3)
    assert predicted(task.dataset()) == b"bcdefg0123456789"
    assert predicted(task.eval_dataset()) == "éABCDEF".encode()
    assert TextGPT(tmp_path, context=4, eval_fraction=0).eval_dataset() is None


def test_memory_does_not_grow_with_the_text(tmp_path):
    with open(tmp_path / "big.txt", "wb") as file:
        file.write(b"text " * 1000)
        file.truncate(1 << 30)
    task = TextGPT(tmp_path / "big.txt")
    tracemalloc.start()
    try:
        dataset = task.dataset()
        assert len(dataset[len(dataset) - 1]) == 65
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert len(task.eval_dataset()) == task.max_eval_samples


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "holds no text"),
        (b"short", "holds 5 bytes.*at least 129"),
        (gzip.compress(b"text" * 99), "unpack it"),
    ],
    ids=["missing", "empty", "short", "compressed"],
)
def test_unusable_text_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "book").write_bytes(content)
    with pytest.raises(DataError, match=f"book.*{message}"):
        TextGPT(tmp_path / "book").dataset()


@pytest.mark.parametrize(
    "wrong", [{"layers": 0}, {"width": 65}, {"lr": "fast"}, {"dropout": 1}, {"path": None}]
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        TextGPT(**{"path": "book.txt", **wrong})


def test_the_model_is_causal_and_tied():
    model = TextGPT("book.txt").model().eval()
    tokens = torch.randint(255, (1, 10))
    changed = tokens.clone()
    changed[0, 6] += 1
    same = torch.isclose(model(tokens), model(changed)).all(-1)[0]
    assert same.tolist() == [True] * 6 + [False] * 4
    assert model.head.weight is model.embedding.weight


def test_the_rate_rises_then_falls_to_a_tenth_at_the_last_step():
    task = TextGPT("book.txt", lr=1.0, warmup=0.1)
    set_progress(task, Progress(step=0, epoch=0, total_steps=41, training=True))
    optimizer = task.optimizer(task.model())
    scheduler, rates = task.scheduler(optimizer), []
    for _ in range(41):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates[:6] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 1])
    assert rates[5:] == sorted(rates[5:], reverse=True)
    assert rates[-1] == pytest.approx(0.1)


@pytest.mark.parametrize(("shard", "tensor"), [pytest.param(1, 2, marks=pytest.mark.slow), (2, 2)])
def test_a_mesh_trains_as_one_process_does(fit, configure, shard, tensor):
    task = TextGPT(argparse.__file__, width=16, context=8, max_eval_samples=5)
    train = {"steps": 4, "global_batch_size": 8, "micro_batch_size": 2, "clip_norm": 1.0}
    result = fit(task, shard * tensor, train=train, mesh={"shard": shard, "tensor": tensor})
    assert_matches(result, plain_loop(task, configure(train=train), accumulate=True))
    assert events(result, "warning") == []


def test_heads_must_divide_among_tensor_ranks(fit):
    with pytest.raises(ElasticError, match="does not divide 1 heads"):
        fit(TextGPT(argparse.__file__, heads=1), 2, mesh={"tensor": 2})


def test_the_fingerprint_follows_the_text_and_not_the_path(tmp_path):
    found = []
    for name, word in {"a": "old", "b": "old", "c": "new"}.items():
        (tmp_path / name).write_text("text " * 20_000 + word + " text" * 100)
        found.append(TextGPT(tmp_path / name).dataset().elastic_fingerprint)
    assert found[0] == found[1] != found[2]
