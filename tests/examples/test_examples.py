import math
from pathlib import Path

import pytest
import torch
from sklearn.metrics import roc_auc_score

from elastic import load_weights
from examples import cosine_schedule, lora, mixup_ema, recommender
from tests.support.dying import dying
from tests.support.faults import events
from tests.support.local import LocalTrainer
from tests.support.reference import assert_matches, assert_same_bits, plain_loop
from tests.support.tiny_gpt2 import save_tiny_gpt2

pytestmark = pytest.mark.usefixtures("warm_libraries")


@pytest.fixture
def across_a_kill(configure):
    """An example's run on its own config with a worker killed, and its plain loop."""

    def run(task, config, after=5, **train):
        config = configure((1, 2), **{**config, "train": config["train"] | train})
        config["scaling"]["min_workers"] = 2  # so that the replacement has to join
        result = LocalTrainer(dying(task, 0, after), config).fit()
        assert len(events(result, "death")) == 1
        assert events(result, "warning") == []
        assert len(events(result, "join")) >= 3
        return result, plain_loop(task, config, accumulate=True)

    return run


def test_cosine_schedule(across_a_kill):
    result, reference = across_a_kill(cosine_schedule.Diabetes(), cosine_schedule.CONFIG)
    assert_matches(result, reference)
    cosine = [0.025 * (1 + math.cos(math.pi * step / 70)) for step in range(70)]
    assert result.history["lr"].to_pylist() == pytest.approx(cosine)


def test_mixup_and_ema(across_a_kill, fit):
    result, reference = across_a_kill(mixup_ema.Digits(), mixup_ema.CONFIG)
    # The plain loop's BatchNorm statistics follow every micro-batch, and the trainer's the first.
    learned = {key: value for key, value in reference.model.named_parameters()}
    weights = result.state_dict()
    torch.testing.assert_close({key: weights[key] for key in learned}, learned, atol=1e-4, rtol=0)
    assert_same_bits(result, fit(mixup_ema.Digits(), train=mixup_ema.CONFIG["train"]))
    assert weights["ema.n_averaged"] == len(result.history)
    assert not torch.equal(weights["ema.module.4.weight"], weights["net.4.weight"])
    assert result.metrics["eval_accuracy"] > 0.85


def test_recommender(across_a_kill):
    task = recommender.Recommender()
    result, reference = across_a_kill(task, recommender.CONFIG)
    assert_matches(result, reference, tolerance=1e-4)
    users, items, clicked = task.eval_dataset().tensors
    auc = roc_auc_score(clicked, reference.model(users, items).detach())
    assert result.metrics["eval_auc"] == pytest.approx(auc, abs=1e-4)
    assert auc > 0.8


@pytest.mark.parametrize(
    ("tiny", "most_bytes"),
    [(True, 1e5), pytest.param(False, 10e6, marks=pytest.mark.slow)],
    ids=["tiny", "distilgpt2"],
)
def test_lora(across_a_kill, tmp_path, monkeypatch, tiny, most_bytes):
    if tiny:  # `from_pretrained` prefers a local folder to the Hub's model of the same name
        save_tiny_gpt2(tmp_path / lora.BASE, positions=4096)
        monkeypatch.chdir(tmp_path)
    result, reference = across_a_kill(lora.Lora(), lora.CONFIG, after=1, steps=3)
    assert_matches(result, reference, tolerance=2e-4)
    trained = {key for key, value in reference.model.named_parameters() if value.requires_grad}
    assert set(load_weights(result.path)) == trained
    saved = sum(file.stat().st_size for file in Path(result.checkpoint.path).iterdir())
    assert saved < most_bytes < sum(value.nbytes for value in reference.model.parameters())
