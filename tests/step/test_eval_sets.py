import math

import pytest
import torch
from torch.nn import functional as F

import elastic
from elastic import ElasticTrainer, Loss, TaskError
from elastic.config import load_config
from elastic.data import Mixture
from elastic.step import eval_outputs
from elastic.step.evaluate import evaluate
from elastic.worker.solo import open_solo
from tests.support.faults import Fault, events, me, settled
from tests.support.kinds import TRAIN, changed
from tests.support.reference import assert_same_bits, plain_loop
from tests.support.tasks import Regression, table


class Named(Regression):
    def eval_dataset(self):
        streams = {name: lambda n=n: iter(list(table(n, n))) for name, n in [("s", 4), ("é 2", 5)]}
        return {"near": table(7, seed=1)} | streams

    def collate(self, samples):
        return *super().collate(samples), self.progress.dataset

    def loss(self, model, batch):
        assert batch[2] == self.progress.dataset
        assert self.progress.training == (batch[2] is None)
        return Loss(super().loss(model, batch), outputs={"y": batch[1]})

    def eval_metrics(self, outputs):
        return {"rows": len(outputs["y"]), "name": self.progress.dataset, "lines": ["1", "2"]}


def scored(task, **options):
    with open_solo(task, load_config({"train": TRAIN})) as solo:
        return evaluate(solo.context, solo.groups, **options)


def test_each_set_has_its_columns(fit, configure):
    result = fit(Named(), 2, train=TRAIN | {"loader_workers": 1})
    model = plain_loop(Named(), configure(train=TRAIN)).model
    expected = {}
    for name, data in {"near": table(7, 1), "s": table(4, 4), "é 2": table(5, 5)}.items():
        loss = pytest.approx(F.mse_loss(model(data[:][0]), data[:][1]).item(), rel=1e-4)
        own = {"loss": loss, "rows": len(data), "name": name, "lines": "1\n2"}
        expected |= {f"eval_{name}_{key}": value for key, value in own.items()}
    assert {k: v for k, v in result.metrics.items() if k.startswith("eval")} == expected
    assert events(result, "warning") == []


def test_after_a_kill_a_survivor_scores_nothing_twice(fit, tmp_path):
    def loss(self, model, batch):
        if self.progress.step == 4 and not (self.progress.training or self.progress.rehearsal):
            with (tmp_path / f"scored-{me()}").open("a") as file:
                file.write(f"{batch[1].sum()}\n")
        return Named.loss(self, model, batch)

    train = TRAIN | {"eval_every_steps": 2}
    task = changed(Named, loss=loss, faults=[Fault(1, 4, "load", nth=2)])  # in the second set
    result = fit(task, (1, 2), {2: settled(2)}, train=train)
    lines = [line for file in tmp_path.glob("scored-*") for line in file.read_text().split()]
    assert len(lines) == len(set(lines)) == 3 + 2 + 2
    assert_same_bits(result, fit(Named(), train=train))


def test_an_evaluation_may_only_predict():
    def loss(self, model, batch):
        return Loss(None, metrics={"one": 1}, outputs={"x": batch[0]})

    found = scored(changed(Regression, loss=loss), keep_outputs=True)
    assert math.isnan(found.columns["eval_loss"])
    assert found.columns["eval_one"] == 1
    assert torch.equal(found.outputs["x"], table(7, seed=1)[:][0])


def test_the_warning_of_a_first_evaluation_names_its_set(configure):
    def eval_metrics(self, outputs):
        assert not (self.progress.rehearsal and self.progress.dataset == "s")
        return {}

    task = changed(Named, eval_metrics=eval_metrics)
    result = ElasticTrainer(task, configure(train={"steps": 1}, run={"local": True})).fit()
    (warning,) = events(result, "warning")
    assert "samples of eval_dataset()['s']" in warning.message


def giving(sets):
    return {"eval_dataset": lambda self: sets}


BREACHES = {
    "an empty dict": giving({}),
    r"calls a set 'a\\n'": giving({"a\n": table(3)}),
    "calls a set 2": giving({"a": table(3), 2: table(3)}),
    r"\['b'\] returned None": giving({"a": table(3), "b": None}),
    r"\['a'\] returned no samples": giving({"a": []}),
    r"\['a'\] returned a dict": giving({"a": {"b": table(3)}}),
    r"\['a'\] has a Mixture": giving({"a": Mixture({"b": table(3)}, {"b": 1})}),
    "share the column eval_a_b_loss": giving({"a": table(3), "a_b": table(3)})
    | {"eval_metrics": lambda self, outputs: {"b_loss": 1}},
    "the key 'loss'": {"eval_metrics": lambda self, outputs: {"loss": "low"}},
    "over the limit": {
        "eval_metrics": lambda s, o: {"x": "." * (eval_outputs.MOST_CHARACTERS + 1)}
    },
    "must be one number": {"eval_metrics": lambda self, outputs: {"x": ["a", 1]}},
}


@pytest.mark.parametrize("message", BREACHES)
def test_check_names_a_breach(message):
    with pytest.raises(TaskError, match=message):
        elastic.testing.check(changed(Named, **BREACHES[message]), {"train": TRAIN})
