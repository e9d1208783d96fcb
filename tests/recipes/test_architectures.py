"""CausalLM on models that are unlike GPT-2, made tiny from their configs."""

import json
import math
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from elastic import ConfigError
from elastic.data.records import Pieces
from elastic.recipes import CausalLM
from elastic.recipes.causal_lm import save_pretrained
from tests.support.dying import dying
from tests.support.reference import assert_matches, assert_same_bits, plain_loop
from tests.support.tiny_gpt2 import tiny_tokenizer

transformers = pytest.importorskip("transformers")

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = SMALL | {"vocab_size": 600, "num_key_value_heads": 2, "max_position_embeddings": 32}
ROUTED = TEXT | {"num_local_experts": 4, "output_router_logits": True}
GEMMA = {
    "text_config": TEXT | {"head_dim": 8, "attention_dropout": 0.5},
    "vision_config": SMALL | {"image_size": 8, "patch_size": 4, "attention_dropout": 0.5},
    "mm_tokens_per_image": 4,
}
MAMBA = {"mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 4, "attn_layer_indices": [1]}
BATCH = torch.tensor([[5, 9, 14, 7, 30, 2], [8, 21, 3, -100, -100, -100]])


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(tmp_path / "cache"))

    def save(kind, settings, dtype=torch.float32):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(settings)))
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.to(dtype).save_pretrained(tmp_path / kind)
        tiny_tokenizer().save_pretrained(tmp_path / kind)
        return tmp_path / kind

    return save


def test_dropout_and_the_context_limit_reach_a_nested_config(saved):
    base = saved("gemma3", GEMMA)
    for dropout in (None, 0):
        task = CausalLM(base, "a.txt", dropout=dropout)
        model = task.model().train()
        first, second = (task.loss(model, BATCH).value for _ in range(2))
        assert bool(first == second) is (dropout == 0)
    assert model.config.vision_config.attention_dropout == 0
    with pytest.raises(ConfigError, match="at most 32 tokens"):
        task.setup(torch.device("cpu"))


def test_dropout_can_be_turned_off_where_a_config_declares_it_an_int(saved):
    base = saved("mpt", {"d_model": 16, "n_heads": 2, "n_layers": 1, "resid_pdrop": 0.5})
    config = CausalLM(base, "a.txt", dropout=0).model().config
    assert (config.resid_pdrop, config.attn_config.attn_pdrop) == (0, 0)


@pytest.mark.parametrize(
    ("kind", "settings", "checkpointing"),
    [
        ("mixtral", ROUTED | {"router_aux_loss_coef": 0.5}, False),
        ("mixtral", ROUTED | {"router_aux_loss_coef": 0.5}, True),
        ("bamba", TEXT | MAMBA | {"z_loss_coefficient": 0.1}, False),
    ],
)
def test_an_auxiliary_loss_is_trained_on_and_left_out_of_the_perplexity(
    saved, kind, settings, checkpointing
):
    base = saved(kind, settings)
    task = CausalLM(base, "a.txt", activation_checkpointing=checkpointing)
    ours = task.model().train()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base).train()
    expected = theirs(input_ids=BATCH.clamp(min=0), attention_mask=BATCH >= 0, labels=BATCH)
    entropy = F.cross_entropy(expected.logits[:, :-1].transpose(1, 2), BATCH[:, 1:]).item()
    assert expected.loss > entropy + 0.1

    loss = task.loss(ours, BATCH)
    torch.testing.assert_close(loss.value, expected.loss)
    assert loss.weight == 7
    loss.value.backward()
    expected.loss.backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (ours, theirs)))

    scored = task.loss(ours.eval(), BATCH)
    torch.testing.assert_close(scored.value, expected.loss)
    assert task.eval_metrics(scored.outputs)["perplexity"] == pytest.approx(math.exp(entropy), 1e-4)


@pytest.mark.parametrize("off", [{"output_router_logits": False}, {"router_aux_loss_coef": 0.0}])
def test_without_one_the_loss_has_the_bits_of_plain_cross_entropy(saved, off):
    task = CausalLM(saved("mixtral", ROUTED | {"attention_dropout": 0.5} | off), "a.txt")
    model = task.model().train()
    inputs = BATCH[:, :-1]
    torch.manual_seed(1)
    logits = model(input_ids=inputs.clamp(min=0), attention_mask=(inputs >= 0).long()).logits
    expected = F.cross_entropy(logits.flatten(0, 1), BATCH[:, 1:].flatten())
    torch.manual_seed(1)
    assert torch.equal(task.loss(model, BATCH).value, expected)


def packed(task, *documents):
    return task.collate([Pieces([np.array([each, each]) for each in documents], 12).sample()])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "settings", "separates"),
    [
        ("gpt2", SMALL, True),
        ("mixtral", ROUTED | {"output_router_logits": False}, True),
        ("gemma3", GEMMA, True),
        ("bamba", TEXT | MAMBA, False),
        slow("llama", TEXT, True),
        slow("qwen2", TEXT, True),
        slow("qwen3", TEXT, True),
        slow("mistral", TEXT | {"sliding_window": 3}, True),
        slow("gpt_neox", TEXT, True),
        slow("phi3", TEXT | {"pad_token_id": 0}, True),
        slow("bloom", SMALL, False),
        slow("mpt", {"d_model": 16, "n_heads": 2, "n_layers": 1}, False),
        slow("mamba", SMALL, False),
    ],
)
def test_packed_documents_have_the_loss_of_one_at_a_time_or_there_is_a_warning(
    saved, kind, settings, separates
):
    base = saved(kind, settings | {"initializer_range": 0.3})
    task = CausalLM(base, "a.jsonl", stream=True, dropout=0, activation_checkpointing=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = task.model().train()
    ours = [str(each.message) for each in caught if "CausalLM:" in str(each.message)]
    assert ["where a document ends" in message for message in ours] == [True] * (not separates)

    documents = [[5, 9, 14, 7], [8, 21], [30, 2, 11, 3]]
    together = task.loss(model, packed(task, *documents))
    alone = [task.loss(model, torch.tensor([document])) for document in documents]
    assert together.weight == sum(loss.weight for loss in alone) == 7
    expected = sum(loss.value * loss.weight for loss in alone) / 7
    assert torch.allclose(together.value, expected, rtol=1e-6, atol=0) is separates


def test_a_packed_sample_has_its_auxiliary_loss_and_may_have_nothing_to_predict(saved):
    task = CausalLM(saved("mixtral", ROUTED | {"router_aux_loss_coef": 0.5}), "a", stream=True)
    model = task.model().eval()
    full = task.loss(model, packed(task, [5, 9, 14, 7], [8, 21]))
    empty = task.loss(model, packed(task, [5]))
    assert full.value > full.outputs["loss"] + 0.1
    outputs = {key: torch.cat([full.outputs[key], empty.outputs[key]]) for key in full.outputs}
    assert task.eval_metrics(outputs) == task.eval_metrics(full.outputs)


@pytest.mark.parametrize(
    ("kind", "settings", "dtype"),
    [("gemma3", GEMMA, torch.bfloat16), ("mixtral", ROUTED, torch.float16)],
)
def test_an_export_has_the_dtype_of_its_base(saved, tmp_path, kind, settings, dtype):
    base = saved(kind, settings, dtype)
    weights = {key: value + 0.1 for key, value in CausalLM(base, "a").model().state_dict().items()}
    assert {value.dtype for value in weights.values()} == {torch.float32}
    save_pretrained(str(base), weights, str(tmp_path / "out"))
    written = load_file(tmp_path / "out/model.safetensors")
    assert {value.dtype for value in written.values()} == {dtype}
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    rounded = {key: value.to(dtype) for key, value in weights.items()}
    torch.testing.assert_close(dict(exported), rounded, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.usefixtures("warm_libraries")
@pytest.mark.parametrize(("kind", "settings"), [("gemma3", GEMMA), ("mixtral", ROUTED)])
def test_a_run_follows_a_plain_loop_and_survives_a_kill(
    fit, configure, saved, tmp_path, kind, settings
):
    (tmp_path / "a.txt").write_text("one two three four five six seven " * 30)
    task = CausalLM(saved(kind, settings), tmp_path / "a.txt", context=12, lr=1e-3, dropout=0)
    train = {"steps": 3, "global_batch_size": 4, "micro_batch_size": 2}
    calm = fit(task, 1, train=train)
    assert_matches(calm, plain_loop(task, configure(train=train), accumulate=True), tolerance=1e-4)
    assert_same_bits(fit(dying(task, 0, after=1), 2, train=train), calm)
