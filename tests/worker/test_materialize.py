"""A model on the meta device starts as it would in memory."""

import copy
import math

import pytest
import torch
from torch import nn

from elastic import TaskError
from elastic.worker.materialize import Blueprint
from tests.support.tasks import Regression

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 128, "intermediate_size": 96}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
VISION = SIZES | {"intermediate_size": 96, "image_size": 16, "patch_size": 8}
T5 = {"vocab_size": 128, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
BART = {"vocab_size": 128, "d_model": 64, "pad_token_id": 1} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 96}.items()
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ARCHITECTURES = {
    "GPT2LMHeadModel": TEXT | {"num_hidden_layers": 8},
    "LlamaForCausalLM": DECODER,
    "T5ForConditionalGeneration": T5,
    "CLIPModel": {"text_config": TEXT, "vision_config": VISION},
    "BertForPreTraining": TEXT,
    "RobertaForMaskedLM": TEXT,
    "AlbertForMaskedLM": TEXT,
    "ElectraForPreTraining": TEXT,
    "DebertaV2ForMaskedLM": TEXT,
    "ModernBertForMaskedLM": TEXT | {"pad_token_id": 0},
    "DistilBertForMaskedLM": SIZES | {"vocab_size": 128, "sinusoidal_pos_embds": True},
    "MistralForCausalLM": DECODER,
    "MixtralForCausalLM": DECODER,
    "Qwen3ForCausalLM": DECODER,
    "Qwen3MoeForCausalLM": DECODER | EXPERTS,
    "Gemma2ForCausalLM": DECODER,
    "Gemma3ForCausalLM": DECODER,
    "Phi3ForCausalLM": DECODER,
    "GPTNeoXForCausalLM": TEXT,
    "GPTJForCausalLM": TEXT | {"rotary_dim": 8},
    "GPTBigCodeForCausalLM": TEXT,
    "OPTForCausalLM": TEXT | {"ffn_dim": 96},
    "BloomForCausalLM": TEXT,
    "FalconForCausalLM": TEXT,
    "MambaForCausalLM": TEXT | {"rescale_prenorm_residual": True},
    "RwkvForCausalLM": TEXT,
    "XLNetLMHeadModel": {"vocab_size": 128, "d_model": 64, "n_layer": 2, "n_head": 4},
    "BartForConditionalGeneration": BART,
    "MarianMTModel": BART,
    "WhisperForConditionalGeneration": BART,
    "SwitchTransformersForConditionalGeneration": T5 | {"num_decoder_layers": 2},
    "ViTForImageClassification": VISION,
    "Dinov2Model": VISION,
    "SiglipModel": {"text_config": TEXT, "vision_config": VISION},
    "SwinModel": {"embed_dim": 32, "depths": [1, 1], "num_heads": [2, 2]},
    "ConvNextModel": {"hidden_sizes": [16, 32], "depths": [1, 1], "num_stages": 2},
    "ResNetForImageClassification": {"hidden_sizes": [32, 64], "depths": [1, 1]},
    "Wav2Vec2ForPreTraining": TEXT | {"conv_dim": [16] * 7},
    "LlavaForConditionalGeneration": {
        "text_config": DECODER | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
    },
}
QUICK = list(ARCHITECTURES)[:4]


def tiny(name):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**copy.deepcopy(ARCHITECTURES[name])))


def tensors(model):
    return {name: t.detach() for name, t in (*model.named_parameters(), *model.named_buffers())}


def from_meta(make):
    with torch.device("meta"):
        model = make()
    blueprint = Blueprint(model)
    blueprint.materialize(model, torch.device("cpu"), seed=0)
    blueprint.check(())
    return model


def differences(model, expected):
    """The tensors whose mean or spread is further from the expected one than chance allows."""

    def alike(a, b):
        if a.equal(b) or a.numel() == 1:
            return a.equal(b) or bool(a.isfinite() and a * b)
        spread, error = max(a.std(), b.std()), 5 / math.sqrt(a.numel())
        return max(abs(a.mean() - b.mean()) / 1.5, abs(a.std() - b.std())) <= error * spread

    own, others = tensors(model), tensors(expected)
    return [name for name in others if not alike(own[name].double(), others[name].double())]


def assert_as_in_memory(make):
    torch.manual_seed(0)
    expected = make()
    assert differences(from_meta(make), expected) == []


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in ARCHITECTURES]
)
def test_a_hugging_face_model(name):
    assert_as_in_memory(lambda: tiny(name))


def test_hugging_face_models_inside_a_module_of_the_tasks():
    assert_as_in_memory(lambda: nn.ModuleList([*map(tiny, QUICK[:2]), nn.Linear(64, 64)]))


def test_weights_that_the_task_has_loaded_stay():
    def make():
        model = tiny("GPT2LMHeadModel")
        loaded = {"transformer.h.0.mlp.c_proj.weight": torch.ones(256, 64, device="cpu")}
        model.load_state_dict(loaded, strict=False, assign=True)
        return model

    assert from_meta(make).transformer.h[0].mlp.c_proj.weight.eq(1).all()


class Reaching(nn.Module):
    """Its initialiser draws, scales, copies and replaces the tensors of its children."""

    def __init__(self, width=32, layers=6):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        self.register_buffer("frequencies", torch.empty(width), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        first, second, third, fourth, fifth, *_ = self.layers
        for layer in self.layers:
            layer.weight.data.mul_(0.5)
        nn.init.trunc_normal_(first.weight, std=0.01)
        nn.init.orthogonal_(second.weight)
        third.weight.data.copy_(first.weight.T)
        fourth.bias = nn.Parameter(torch.full_like(fourth.bias, 3.0))
        fifth.weight.data[::2] = 0
        self.frequencies = torch.arange(len(self.frequencies)) / 7

    def forward(self, x):
        return self.layers(x).sum(1, keepdim=True)


class Applying(nn.Sequential):
    """Its shared initialiser runs last, and so overrules what its child did to the weights."""

    def __init__(self):
        super().__init__(Scaling(), nn.Embedding(32, 32), nn.Linear(32, 32))
        self[2].weight = self[1].weight
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=0.02)


class Scaling(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(32, 32))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.uniform_(self[0].weight, -4, 4)


class Tied(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(32, 32), nn.Linear(32, 32))
        self[1].weight = self[0].weight
        self._init_weights()

    def _init_weights(self):
        nn.init.normal_(self[1].weight, std=0.1)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("make", [Reaching, Applying, Tied])
def test_initialisers_that_reach_into_children(make, nested):
    assert_as_in_memory((lambda: nn.Sequential(make())) if nested else make)


def test_to_initialise_a_child_again_in_the_same_way_changes_no_bit():
    class Again(nn.Sequential):
        def reset_parameters(self):
            for layer in reversed(self):
                layer.reset_parameters()

    plain, again = (
        from_meta(lambda kind=kind: kind(nn.Linear(8, 8), nn.Linear(8, 8)))
        for kind in (nn.Sequential, Again)
    )
    torch.testing.assert_close(tensors(again), tensors(plain), rtol=0, atol=0)
    assert not plain[0].weight.equal(plain[1].weight)


def test_an_initialiser_of_the_whole_model_never_has_it_in_memory():
    held = []

    class Watching(nn.Sequential):
        def reset_parameters(self):
            for layer in self:
                layer.weight.mul_(2)
                held.append(sum(p.untyped_storage().nbytes() for p in self.parameters()))

    from_meta(lambda: nn.Sequential(Watching(*(nn.Linear(64, 64) for _ in range(20)))))
    assert max(held) == 64 * 64 * 4


def test_a_tensor_that_is_only_partly_initialised_is_named():
    class Half(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.ones(4))

        def reset_parameters(self):
            self.table[:2] = 0

    with pytest.raises(TaskError, match="table was built on the meta device"):
        from_meta(Half)


@pytest.mark.parametrize(("shard", "tensor"), [(2, 1), pytest.param(2, 2, marks=pytest.mark.slow)])
def test_shards_get_the_bits_of_one_worker(fit, shard, tensor):
    class OnMeta(Regression):
        lr = 0.0

        def model(self):
            with torch.device("meta"):
                return nn.Sequential(nn.Linear(8, 13), Reaching(13))

        def parallelize(self, model, mesh):
            from torch.distributed.tensor import parallel as tp

            if mesh["tensor"].size() > 1:
                plan = tp.ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate())
                tp.parallelize_module(model[1].layers[0], mesh["tensor"], plan)
            return model

    train = {"steps": 1, "global_batch_size": 4, "micro_batch_size": 2}
    sharded = fit(OnMeta(), shard * tensor, train=train, mesh={"shard": shard, "tensor": tensor})
    weights = sharded.state_dict()
    torch.testing.assert_close(weights, fit(OnMeta(), train=train).state_dict(), rtol=0, atol=0)
    assert weights["1.layers.2.weight"].equal(weights["1.layers.0.weight"].T)
