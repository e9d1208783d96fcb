"""An error inside a worker is the Task's only if the Task may have caused it."""

import pytest
import torch

from elastic import ElasticError, ElasticTrainer, TaskError
from tests.support.tasks import Regression


def fit_here(configure, task):
    config = configure()
    config["run"]["local"] = True
    ElasticTrainer(task, config).fit()


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("elastic.step.step.clip_factor", None),
        ("elastic.step.step.count_ballots", len),
        ("elastic.step.load_balance.LoadBalancer.shares", dict.keys),
        ("elastic.data.sampler._BLOCK", "text"),
    ],
)
def test_a_bug_of_ours_is_called_ours(configure, monkeypatch, name, broken):
    monkeypatch.setattr(name, broken)
    with pytest.raises(ElasticError, match=r"(?s)bug of ours.*TypeError") as raised:
        fit_here(configure, Regression())
    assert not isinstance(raised.value, TaskError)


def changes_what_backward_needs(self, model, batch):
    value = model(batch[0]).exp()
    return value.add_(1).mean()


CAUSES = {
    "inplace operation": {"loss": changes_what_backward_needs},
    "equal size": {"dataset": lambda self: [torch.ones(1 + i) for i in range(50)]},
    "KeyError": {"dataset": lambda self: {2 * i: torch.ones(8) for i in range(50)}},
    "positional argument": {"loss": lambda self, batch: None},
    "capturable": {"optimizer": lambda _, m: torch.optim.Adam(m.parameters(), capturable=True)},
}


@pytest.mark.parametrize("message", CAUSES)
def test_what_the_task_causes_under_our_frames_stays_the_tasks(configure, message):
    with pytest.raises(TaskError, match=f"(?s)The Task raised.*{message}"):
        fit_here(configure, type("Faulty", (Regression,), CAUSES[message])())
