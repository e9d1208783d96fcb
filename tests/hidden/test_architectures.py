"""Stock Hugging Face models, made tiny from their configs, draw no warning and keep their bits."""

import pytest
import torch

from elastic.testing import check
from tests.support.faults import events
from tests.support.shaking import TRAIN, assert_survives_shaking
from tests.support.tasks import Regression

WIDTHS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
ENCODER = WIDTHS | {"num_attention_heads": 2}
TOKENS = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = ENCODER | TOKENS | {"num_key_value_heads": 1, "head_dim": 8}
IMAGES = {"image_size": 8, "patch_size": 4}
BART = TOKENS | {"d_model": 16, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "vocab_size": 32}
WAVES = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (4, 2), "mask_time_length": 2}
ARCHITECTURES = {
    "bert": ("MaskedLM", ENCODER | TOKENS),
    "gpt2": ("CausalLM", ENCODER | TOKENS),
    "llama": ("CausalLM", DECODER),
    "t5": ("Seq2SeqLM", T5 | {"decoder_start_token_id": 0}),
    "vit": ("ImageClassification", ENCODER | IMAGES),
    "roberta": ("MaskedLM", ENCODER | TOKENS),
    "deberta-v2": ("MaskedLM", ENCODER | TOKENS | {"relative_attention": True}),
    "albert": ("MaskedLM", ENCODER | TOKENS | {"embedding_size": 8}),
    "modernbert": ("MaskedLM", ENCODER | TOKENS | {"cls_token_id": 1, "sep_token_id": 2}),
    "mistral": ("CausalLM", DECODER | {"sliding_window": 4}),
    "mixtral": ("CausalLM", DECODER | {"num_local_experts": 4, "output_router_logits": True}),
    "qwen3": ("CausalLM", DECODER),
    "gemma2": ("CausalLM", DECODER),
    "phi3": ("CausalLM", ENCODER | TOKENS),
    "gpt_neox": ("CausalLM", ENCODER | TOKENS),
    "opt": ("CausalLM", ENCODER | TOKENS | {"ffn_dim": 32, "layerdrop": 0.3}),
    "bloom": ("CausalLM", ENCODER | TOKENS),
    "mamba": ("CausalLM", TOKENS | {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}),
    "bart": ("Seq2SeqLM", BART | {"encoder_layerdrop": 0.3}),
    "resnet": ("ImageClassification", {"hidden_sizes": [8, 16], "depths": [1, 1]}),
    "swin": ("ImageClassification", IMAGES | {"depths": [2], "num_heads": [2], "window_size": 2}),
    "wav2vec2": ("AudioClassification", ENCODER | WAVES | {"num_conv_pos_embeddings": 4}),
}


class Stock(Regression):
    rows, lr = 48, 1e-3

    def model(self):
        import transformers

        head, sizes = ARCHITECTURES[self.name]
        config = transformers.AutoConfig.for_model(self.name, **sizes)
        return getattr(transformers, f"AutoModelFor{head}").from_config(config)

    def dataset(self):
        head = ARCHITECTURES[self.name][0]
        if head.endswith("LM"):
            tokens = torch.randint(3, 32, (self.rows, 12))
            return torch.utils.data.StackDataset(input_ids=tokens, labels=tokens)
        key, shape = ("pixel_values", (3, 8, 8)) if "Image" in head else ("input_values", (64,))
        inputs = {key: torch.randn(self.rows, *shape), "labels": torch.randint(2, (self.rows,))}
        return torch.utils.data.StackDataset(**inputs)

    def eval_dataset(self):
        return torch.utils.data.Subset(self.dataset(), range(8))

    def collate(self, samples):
        """Lengths vary from batch to batch, so that caches by length come into play."""
        batch = super().collate(samples)
        length = int(torch.randint(6, 13, ()))
        cut = {key: value[:, :length].clone() for key, value in batch.items() if value.dim() > 1}
        return cut if "input_ids" in batch else batch

    def loss(self, model, batch):
        return model(**batch).loss


@pytest.mark.parametrize("name", list(ARCHITECTURES)[:5])
def test_the_best_known_pass_the_check(name):
    check(Stock(name=name), {"train": TRAIN})


@pytest.mark.slow
@pytest.mark.usefixtures("warm_libraries")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_shaken_run_keeps_its_bits_with_no_warning(fit, name):
    result = assert_survives_shaking(fit, Stock(name=name), faults={"audit_every_steps": 1})

    assert events(result, "warning") == []
