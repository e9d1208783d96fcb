"""Which model CausalLM loads: its revision, and its own code."""

import json

import pytest
import torch

from elastic import TaskError
from elastic.recipes import CausalLM
from tests.support.tiny_chat import save_tiny_chat

pytest.importorskip("transformers")

OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_revision_chooses_among_a_models_commits(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    home = tmp_path / "models--someone--tiny"
    (home / "refs").mkdir(parents=True)
    for branch, layers in (("main", 1), ("older", 3)):
        commit = str(layers) * 40
        save_tiny_chat(home / "snapshots" / commit, num_hidden_layers=layers)
        (home / "refs" / branch).write_text(commit)
    assert len(CausalLM("someone/tiny", "a.txt").model().model.layers) == 1
    assert len(CausalLM("someone/tiny", "a.txt", revision="older").model().model.layers) == 3


def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    base = save_tiny_chat(tmp_path / "base")
    (base / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    with pytest.raises(TaskError, match="comes with code of its own"):
        CausalLM(base, "a.txt").setup(torch.device("cpu"))
    assert type(CausalLM(base, "a.txt", trust_remote_code=True).model()).__name__ == "OwnModel"
