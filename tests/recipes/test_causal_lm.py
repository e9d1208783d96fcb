import json
import math
import shutil
from pydoc_data.topics import topics

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from elastic import CheckpointError, ConfigError, DataError, TaskError
from elastic.cli import main
from elastic.recipes import CausalLM
from elastic.recipes.causal_lm import save_pretrained
from tests.support.dying import dying
from tests.support.faults import events
from tests.support.reference import assert_matches, assert_same_bits, plain_loop
from tests.support.tiny_gpt2 import PRETRAINED, save_tiny_gpt2

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.usefixtures("warm_libraries")

TRAIN = {"steps": 4, "global_batch_size": 4, "micro_batch_size": 2, "clip_norm": 1.0}


@pytest.fixture
def text(tmp_path, monkeypatch):
    """Python's documentation, a paragraph to a line. Removes the runs, which can be large."""
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(tmp_path / "cache"))
    paragraphs = [" ".join(part.split()) for part in topics["specialnames"].split("\n\n")]
    lines = [json.dumps({"text": paragraph}) + "\n" for paragraph in paragraphs[:200]]
    (tmp_path / "docs.jsonl").write_text("".join(lines))
    yield tmp_path / "docs.jsonl"
    shutil.rmtree(tmp_path)


@pytest.fixture
def tiny(tmp_path):
    return save_tiny_gpt2(tmp_path / "tiny")


@pytest.fixture(params=["tiny", pytest.param("distilgpt2", marks=pytest.mark.slow)])
def base(request):
    return request.getfixturevalue("tiny") if request.param == "tiny" else PRETRAINED


@pytest.fixture
def lr(base):
    """Random weights need larger steps than the default, which is for fine-tuning."""
    return 5e-5 if base == PRETRAINED else 2e-2


def opened(task):
    task.setup(torch.device("cpu"))
    return task


def as_transformers_pads(samples):
    labels = pad_sequence(samples, True, -100)
    labels[:, 0] = -100  # never predicted, yet their Trainer would count it in the mean
    return {
        "input_ids": pad_sequence(samples, True),
        "attention_mask": pad_sequence([torch.ones_like(sample) for sample in samples], True),
        "labels": labels,
    }


@torch.no_grad()
def perplexity(model_or_folder, task):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_or_folder)
    return math.exp(model(**as_transformers_pads(list(task.eval_dataset()))).loss)


def test_a_model_improves_and_ends_with_the_same_bits_after_a_kill(fit, text, base, lr, tmp_path):
    task = CausalLM(base, text, context=24, lr=lr, max_eval_samples=16)
    calm = fit(task, 1, train=TRAIN)
    disturbed = fit(dying(task, 0, after=1), 2, train=TRAIN)
    assert [event.worker for event in events(disturbed, "death")] == [0]
    assert_same_bits(disturbed, calm)
    assert events(disturbed, "warning") == []

    assert main(["export", disturbed.path, str(tmp_path / "out")]) == 0
    before, after = perplexity(base, opened(task)), perplexity(tmp_path / "out", task)
    print(f"held-out perplexity {before:.1f} -> {after:.1f}")
    assert after == pytest.approx(disturbed.metrics["eval_perplexity"], rel=1e-4)
    assert after < 0.95 * before
    exported, original = map(transformers.AutoTokenizer.from_pretrained, (tmp_path / "out", base))
    assert exported("Hi there")["input_ids"] == original("Hi there")["input_ids"] != []


def test_a_model_follows_the_loss_curve_of_the_transformers_trainer(fit, text, base, lr, tmp_path):
    task = CausalLM(base, text, context=24, lr=lr, dropout=0, weight_decay=0.1, eval_fraction=0)
    history = fit(task, 1, train=TRAIN | {"shuffle": False}).history.to_pydict()

    off = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    samples = opened(task).dataset()
    assert len({len(samples[index]) for index in range(4)}) > 1
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(base, **off),
        transformers.TrainingArguments(
            str(tmp_path / "theirs"),
            max_steps=4,
            per_device_train_batch_size=4,
            train_sampling_strategy="sequential",
            learning_rate=task.lr,
            weight_decay=0.1,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        ),
        as_transformers_pads,
        samples,
    )
    rates = [rate / task.lr for rate in history["lr"]] + [0]
    trainer.create_optimizer()
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda i: rates[i])
    trainer.train()
    for name in ("loss", "grad_norm"):
        theirs = [row[name] for row in trainer.state.log_history[:4]]
        print(name, max(abs(a / b - 1) for a, b in zip(history[name], theirs, strict=True)))
        assert history[name] == pytest.approx(theirs, rel=5e-4)


def test_sharding_and_activation_checkpointing_change_nothing(fit, configure, text, tiny, tmp_path):
    options = {"context": 16, "lr": 1e-3, "max_eval_samples": 3}
    task = CausalLM(tiny, text, activation_checkpointing=True, **options)
    model = task.model()
    assert getattr(model, "is_activation_checkpointing", None) or model.is_gradient_checkpointing
    result = fit(task, 2, train=TRAIN, mesh={"shard": 2})
    plain = plain_loop(CausalLM(tiny, text, **options), configure(train=TRAIN), accumulate=True)
    assert_matches(result, plain, tolerance=1e-4)

    moved = tiny.rename(tmp_path / "moved")
    assert main(["export", result.path, str(tmp_path / "out")]) == 1
    assert main(["export", result.path, str(tmp_path / "out"), "--base", str(moved)]) == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(dict(exported.state_dict()), result.state_dict(), rtol=0, atol=0)


def test_mistakes_are_named(text, tiny, tmp_path):
    with pytest.raises(ConfigError, match="at most 32 tokens"):
        opened(CausalLM(tiny, text))
    with pytest.raises(TaskError, match=r"Cannot load .*absent"):
        opened(CausalLM(tmp_path / "absent", text))
    with pytest.raises(ConfigError, match="context is 1"):
        CausalLM(tiny, text, context=1)
    (tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises(DataError, match="too few"):
        opened(CausalLM(tiny, tmp_path / "short.txt", context=32))


def test_a_base_fills_in_only_weights_that_were_excluded_or_tied(tiny, tmp_path):
    original = transformers.AutoModelForCausalLM.from_pretrained(tiny).state_dict()
    second = [key for key in original if ".h.1." in key]
    weights = {key: original[key] + 1 for key in original.keys() - {*second, "lm_head.weight"}}
    with pytest.raises(CheckpointError, match=r"lack transformer\.h\.1\..*--base"):
        save_pretrained(str(tiny), weights, str(tmp_path / "out"))
    save_pretrained(str(tiny), weights, str(tmp_path / "out"), excluded=second)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    expected = original | weights | {"lm_head.weight": weights["transformer.wte.weight"]}
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)
