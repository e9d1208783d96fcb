"""A second fork server, for Tasks that import scikit-learn, transformers or what builds on it.

Each worker would spend seconds on those imports. In the first server they would slow down every
other test's start and forks.
"""

import contextlib
from multiprocessing import forkserver
from pathlib import Path

import pytest

from elastic.util.environment import environment

_SERVER = forkserver.ForkServer()
_SERVER.set_forkserver_preload(
    [
        "sklearn.datasets",
        "sklearn.metrics",
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.auto.tokenization_auto",
        "peft",
        "trl.trainer.sft_trainer",
        "trl.trainer.dpo_trainer",
        "sentence_transformers",
        "pytorch_optimizer",
        "schedulefree",
        "torchmetrics",
        "lightning.pytorch",
        "tests.support.warm",  # last, since it freezes what has been imported
    ]
)


@pytest.fixture
def warm_libraries(monkeypatch):
    """This test's `LocalTrainer` workers fork from the second server."""
    from tests.support.local import LocalCluster

    root = Path(__file__).parents[2]  # where the server finds `tests`
    with contextlib.chdir(root), environment({"PYTHONHASHSEED": str(LocalCluster.hash_seed)}):
        _SERVER.ensure_running()
    monkeypatch.setattr(forkserver, "connect_to_new_process", _SERVER.connect_to_new_process)
