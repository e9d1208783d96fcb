"""A pretrained chat model, which this downloads, tuned beside TRL's SFTTrainer."""

import shutil

import pytest
import torch

from benchmarks.chat import MODEL, SETTINGS, TRAIN, sft_trainer, write_chats
from elastic.cli import main
from elastic.recipes import CausalLM
from elastic.util.seeds import seed_all
from tests.support.dying import dying
from tests.support.faults import events

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytest.importorskip("trl")

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("warm_libraries")]

STEPS = 10


@pytest.mark.timeout(1800)
def test_lora_follows_the_sft_trainer_through_two_kills_and_loads_in_peft(
    fit, tmp_path, monkeypatch
):
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(tmp_path / "cache"))
    chats = write_chats(tmp_path / "chats.jsonl", STEPS * TRAIN["global_batch_size"])
    task = CausalLM(MODEL, chats, **SETTINGS)
    twice = dying(dying(task, 0, after=3), 1, after=6)
    result = fit(twice, 2, train=TRAIN | {"steps": STEPS})
    assert [event.worker for event in events(result, "death")] == [0, 1]
    assert events(result, "warning") == []
    history = result.history.to_pydict()

    peer = sft_trainer(chats, STEPS)
    seed_all(0, "model")
    peer.model.load_state_dict(task.model().state_dict())  # the same first adapter
    rates = [rate / task.lr for rate in history["lr"]] + [0]
    peer.create_optimizer()
    peer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(peer.optimizer, lambda i: rates[i])
    peer.train()
    for name in ("loss", "grad_norm"):
        ours, theirs = history[name], [row[name] for row in peer.state.log_history[:STEPS]]
        apart = max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True))
        print(f"{name}: from {ours[0]:.3f} to {ours[-1]:.3f}, within {apart:.0e}")
        assert ours == pytest.approx(theirs, rel=1e-3)

    assert main(["export", result.path, str(tmp_path / "adapter")]) == 0
    exported = peft.AutoPeftModelForCausalLM.from_pretrained(
        tmp_path / "adapter", dtype=torch.float32
    )
    tokens = torch.tensor([peer.train_dataset[0]["input_ids"]])
    with torch.no_grad():
        tuned, expected = exported(tokens).logits, peer.model.eval().get_base_model()(tokens).logits
        with exported.disable_adapter():
            untuned = exported(tokens).logits
    apart, moved = ((logits - expected).abs().max() for logits in (tuned, untuned))
    print(f"logits within {apart:.0e}; tuning has moved them by {moved:.1f}")
    assert apart < 0.01 * moved
    shutil.rmtree(tmp_path)
