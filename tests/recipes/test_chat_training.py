"""CausalLM on chats: packing, LoRA, a mesh's memory, and the export."""

import shutil
import threading
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from elastic import ConfigError, export
from elastic.cli import main
from elastic.recipes import CausalLM
from elastic.util.seeds import seed_all
from tests.support.faults import events
from tests.support.reference import Reference, assert_matches, plain_loop
from tests.support.shaking import assert_survives_shaking
from tests.support.tiny_chat import (
    MARKED,
    chat_tokenizer,
    counting_chats,
    save_tiny_chat,
    turns,
    write_rows,
)

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.usefixtures("warm_libraries", "one_thread")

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


@pytest.fixture
def one_thread():
    """Tiny passes on a busy machine mostly wait for torch's other threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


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


@pytest.mark.parametrize("tied", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens"]])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_on_a_tied_weight_is_merged_into_its_own_side(base, tmp_path, tied):
    task = CausalLM(base, "unread", lora={"target_modules": tied, "init_lora_weights": False})
    model = task.model()
    expected = model(PROBE).logits
    export.write_model(task, model, tmp_path / "merged", merge=True)
    torch.testing.assert_close(
        loaded(tmp_path / "merged")(PROBE).logits, expected, rtol=1e-4, atol=1e-4
    )


def test_an_adapter_whose_base_peft_cannot_make_again_is_only_exported_merged(base, tmp_path):
    task = CausalLM(base, "unread", lora={"r": 2, "init_lora_weights": "pissa_niter_2"})
    with pytest.raises(ConfigError, match="--merge"):
        export.write_model(task, task.model(), tmp_path / "out", merge=False)
    export.write_model(task, task.model(), tmp_path / "out", merge=True)


@pytest.mark.parametrize("setting", ["target_modules", "modules_to_save"])
def test_a_name_in_lora_that_fits_no_module_is_told(base, setting):
    with pytest.warns(UserWarning, match=rf"lora\.{setting} has \['v_porj'\]"):
        CausalLM(base, "unread", lora={setting: ["mlp.up_proj", "v_porj"]}).model()


@pytest.mark.slow
def test_packed_lora_survives_shaking(fit, chats, base):
    lora = LORA | {"lora_dropout": 0.1}
    task = CausalLM(base, chats, context=96, lora=lora, packing=True, lr=1e-2)
    train = {"steps": 9, "global_batch_size": 2, "micro_batch_size": 1}
    result = assert_survives_shaking(fit, task, train=train)
    assert events(result, "warning") == []


def private_bytes():
    """Without the pages of files, which a node's workers share and the kernel may drop."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


class Watched(CausalLM):
    """Notes the most memory that its worker has gained since `model()` began."""

    def model(self):
        before, gained = private_bytes(), [0]

        def watch():
            while True:
                gained[0] = max(gained[0], private_bytes() - before)
                time.sleep(0.01)

        def note(phase):
            with open(f"{self.path}.{phase}", "a") as file:
                print(max(gained[0], private_bytes() - before), file=file)

        threading.Thread(target=watch, daemon=True).start()
        self.note = note
        model = super().model()
        note("built")
        return model

    def optimizer(self, model):
        self.note("built")
        return super().optimizer(model)

    def after_update(self, model):
        self.note("trained")


@pytest.mark.parametrize(
    ("width", "layers", "shard", "phase"),
    [(512, 6, 2, "built"), pytest.param(768, 32, 4, "trained", marks=pytest.mark.slow)],
)
def test_no_worker_of_a_mesh_holds_the_whole_model(
    fit, chats, tmp_path, width, layers, shard, phase
):
    """A step's buffers would outweigh the small model, so that one is measured until sharded."""
    sizes = {"hidden_size": width, "intermediate_size": 2048, "num_hidden_layers": layers}
    base = save_tiny_chat(tmp_path / "large", dtype=torch.bfloat16, **sizes)
    whole = 2 * (base / "model.safetensors").stat().st_size
    write_rows(chats, [{"messages": turns("one", "two")}] * shard)
    task = Watched(base, chats, context=20, lora={"r": 2}, packing=True, eval_fraction=0)
    train = {"steps": 1, "global_batch_size": shard, "micro_batch_size": 1}
    fit(task, shard, train=train, mesh={"shard": shard})
    peak = max(map(int, (tmp_path / f"chats.jsonl.{phase}").read_text().split()))
    print(f"{peak >> 20} MiB of {whole >> 20}")
    assert 0.9 / shard < peak / whole < 0.8
    assert list((tmp_path / "cache/weights").iterdir()) == []


@pytest.mark.slow
def test_lora_on_a_mesh_matches_a_plain_loop_and_exports(fit, configure, chats, tmp_path):
    # Wide enough for its weights to be mapped from files.
    base = save_tiny_chat(
        tmp_path / "wide", hidden_size=128, tie_word_embeddings=True, initializer_range=0.02
    )
    task = CausalLM(base, chats, context=96, lora=LORA, packing=True, lr=1e-3)
    result = fit(task, 2, train=TRAIN, mesh={"shard": 2})
    plain = plain_loop(task, configure(train=TRAIN))
    assert_matches(result, plain, tolerance=1e-4)
    result.export(tmp_path / "merged", merge=True)
    logits = loaded(tmp_path / "merged")(PROBE).logits
    torch.testing.assert_close(logits, plain.model(PROBE).logits, rtol=0, atol=1e-3)
