import pytest

from tests.conftest import small_config
from tests.evaluation.scoring import Evaluator, Predicting
from tests.support.local import LocalTrainer


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """`Predicting` after 12 steps, with a checkpoint and an evaluation at every fourth."""
    sections = {"train": {"eval_every_steps": 4}, "checkpoint": {"every_steps": 4}}
    config = small_config("trained", tmp_path_factory.mktemp("trained"), True, 1, sections)
    return LocalTrainer(Predicting(), config).fit()


@pytest.fixture
def evaluate(configure):
    """`evaluate(task, source, workers, train={...}, ...)`, without Ray."""

    def evaluate(task, source, workers=1, **sections):
        return Evaluator(task, configure(workers, **sections)).evaluate(source)

    return evaluate
