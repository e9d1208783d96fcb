"""CausalLM on chats: packing, LoRA, a mesh's memory, and the export."""

import shutil
import threading
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from elastic import ConfigError, TaskError
from elastic.cli import main
from elastic.recipes import CausalLM
from elastic.util.seeds import seed_all
from tests.support.faults import events
from tests.support.reference import Reference, assert_matches, assert_same_bits, plain_loop
from tests.support.shaking import assert_survives_shaking
from tests.support.tiny_chat import MARKED, chat_tokenizer, counting_chats, save_tiny_chat, write_rows

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.usefixtures("warm_libraries")

ROWS = counting_chats(24)
LORA = {"r": 2, "lora_alpha": 6, "target_modules": "all-linear"}
TRAIN = {"steps": 3, "global_batch_size": 4, "micro_batch_size": 2, "shuffle": False}
PROBE = torch.arange(5, 20)[None]


@pytest.fixture
def chats(tmp_path, monkeypatch):
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(tmp_path / "cache"))
    yield write_rows(tmp_path / "chats.jsonl", ROWS)
    shutil.rmtree(tmp_path)


@pytest.fixture
def base(tmp_path):
    return save_tiny_chat(tmp_path / "base", tie_word_embeddings=True)


def token_losses(model, rows):
    """Each chat by itself, with the answers that transformers finds by a template's marks."""
    tokenizer, losses = chat_tokenizer(MARKED), []
    for row in rows:
        chat = tokenizer.apply_chat_template(
            row["messages"], return_dict=True, return_assistant_tokens_mask=True
        )
        tokens, answers = torch.tensor(chat["input_ids"]), torch.tensor(chat["assistant_masks"])
        each = F.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
        losses.append(each[answers[1:].bool()])
    return torch.cat(losses)


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_packed_and_unpacked_give_each_token_the_same_loss(chats, tmp_path, kind):
    base = save_tiny_chat(tmp_path / kind, kind)
    rows = ROWS[:7]
    write_rows(chats, rows)
    for packing in (False, True):
        task = CausalLM(base, chats, context=96, packing=packing, eval_fraction=0)
        task.setup(torch.device("cpu"))
        model, data = task.model(), task.dataset()
        assert len(data) <= 3 if packing else len(data) == 7
        batch = task.collate([data[index] for index in range(len(data))])
        assert batch["input_ids"].shape[1] <= 96
        found = {}
        for row, place in (batch["labels"] != -100).nonzero().tolist():
            only = torch.full_like(batch["labels"], -100)
            only[row, place] = batch["labels"][row, place]
            start = place - batch["position_ids"][row, place] if packing else 0
            history = tuple(batch["input_ids"][row, start : place + 1].tolist())
            with torch.no_grad():
                found[history] = task.loss(model, batch | {"labels": only}).value
        if not packing:
            unpacked = found
            torch.testing.assert_close(torch.stack([*found.values()]), token_losses(model, rows))
    torch.testing.assert_close(found, unpacked)


def test_packing_is_refused_for_a_model_that_would_mix_documents(chats, tmp_path):
    task = CausalLM(save_tiny_chat(tmp_path / "bloom", "bloom"), chats, packing=True)
    with pytest.raises(ConfigError, match="packed documents would see each other"):
        task.model()


def test_lora_matches_a_plain_loop_and_exports_for_peft_and_merged(fit, chats, base, tmp_path):
    task = CausalLM(base, chats, context=96, lora=LORA, lr=1e-2, eval_fraction=0)
    result = fit(task, 2, train=TRAIN)
    assert events(result, "warning") == []

    seed_all(0, "model")
    model = peft.get_peft_model(loaded(base), peft.LoraConfig(**LORA))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    reference = Reference(model, [optimizer], [], [])
    for step, rate in enumerate(result.history["lr"].to_pylist()):
        optimizer.param_groups[0]["lr"] = rate
        reference.step(token_losses(model, ROWS[4 * step : 4 * step + 4]).mean())
    assert_matches(result, reference, tolerance=1e-4)
    [file] = tmp_path.glob("run-0/checkpoints/*/model*.safetensors")
    assert all("lora_" in key for key in load_file(file))

    chats.unlink()  # an export reads no chats
    assert main(["export", result.path, str(tmp_path / "adapter")]) == 0
    assert main(["export", result.path, str(tmp_path / "merged"), "--merge"]) == 0
    adapted = peft.PeftModel.from_pretrained(loaded(base), tmp_path / "adapter")
    expected = model(PROBE).logits
    assert (loaded(base)(PROBE).logits - expected).abs().max() > 0.1
    for exported in (adapted, loaded(tmp_path / "merged")):
        torch.testing.assert_close(exported(PROBE).logits, expected, rtol=0, atol=1e-3)
    assert not (tmp_path / "merged/adapter_config.json").exists()
    for folder in ("adapter", "merged"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / folder)
        assert tokenizer.chat_template == chat_tokenizer().chat_template

    other = save_tiny_chat(tmp_path / "other", tie_word_embeddings=True, initializer_range=0.1)
    assert main(["export", result.path, str(tmp_path / "wrong"), "--base", str(other)]) == 1


def test_packed_lora_survives_shaking(fit, chats, base):
    lora = LORA | {"lora_dropout": 0.1}
    task = CausalLM(base, chats, context=96, lora=lora, packing=True, lr=1e-2)
    train = {"steps": 8, "global_batch_size": 2, "micro_batch_size": 1}
    result = assert_survives_shaking(fit, task, train=train | {"steps": 10})
    assert events(result, "warning") == []


class Watched(CausalLM):
    """Reports the most private memory that its worker has gained since `model()` began."""

    def model(self):
        process = psutil.Process()

        def private():
            memory = process.memory_info()
            return memory.rss - memory.shared  # less the pages of files, which the kernel may drop

        def watch():
            while True:
                self.peaks[0] = max(self.peaks[0], private() - before)
                time.sleep(0.001)

        before, self.peaks = private(), [0]
        threading.Thread(target=watch, daemon=True).start()
        model = super().model()
        self.peaks[0] = max(self.peaks[0], private() - before)
        return model

    def after_update(self, model):
        with open(f"{self.path}.peaks", "a") as file:
            print(self.peaks[0], file=file)


def test_no_worker_of_a_mesh_holds_the_whole_model(fit, chats, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24}
    base = save_tiny_chat(tmp_path / "large", dtype=torch.bfloat16, **sizes)
    whole = 2 * (base / "model.safetensors").stat().st_size
    lora = {"r": 2, "target_modules": ["q_proj"]}
    task = Watched(base, chats, context=96, lora=lora, packing=True, eval_fraction=0)
    train = {"steps": 2, "global_batch_size": 4, "micro_batch_size": 1}
    fit(task, 4, train=train, mesh={"shard": 4})
    peaks = [int(line) / whole for line in (tmp_path / "chats.jsonl.peaks").read_text().split()]
    print(f"{whole >> 20} MiB", peaks)
    assert len(peaks) >= 4
    assert 0.25 < max(peaks) < 0.7
    assert list((tmp_path / "cache/weights").iterdir()) == []


def test_lora_on_a_mesh_matches_a_plain_loop_and_exports(fit, configure, chats, tmp_path):
    # Wide enough for its weights to be mapped from files.
    base = save_tiny_chat(tmp_path / "wide", hidden_size=128, tie_word_embeddings=True, initializer_range=0.02)
    task = CausalLM(base, chats, context=96, lora=LORA, packing=True, lr=1e-3)
    result = fit(task, 2, train=TRAIN, mesh={"shard": 2})
    plain = plain_loop(task, configure(train=TRAIN))
    assert_matches(result, plain, tolerance=1e-4)
    result.export(tmp_path / "merged", merge=True)
    logits = loaded(tmp_path / "merged")(PROBE).logits
    torch.testing.assert_close(logits, plain.model(PROBE).logits, rtol=0, atol=1e-3)
