"""`trainer.evaluate()` gives the history's bits, and a plain loop's predictions."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import schedulefree
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

from elastic import Evaluation, KeepBest, Loss
from elastic.rundir import checkpoints
from elastic.rundir.storage import Folder
from tests.evaluation.scoring import Evaluator, Predicting, contents, eval_columns
from tests.support.faults import Script
from tests.support.reference import plain_loop
from tests.support.s3 import SECRET, s3_bucket
from tests.support.tasks import Noisy, Regression, Tokens, table

LOCAL = {"local": True}


def test_it_matches_the_history_and_a_plain_loop_and_leaves_the_run_alone(trained, configure):
    run = Path(trained.path)
    before = contents(run.parent)
    script = Script()
    config = configure(2, run={"name": run.name, "storage_path": str(run.parent)})
    evaluation = Evaluator(Predicting(), config, [script, KeepBest()]).evaluate()
    assert isinstance(evaluation, Evaluation)
    assert evaluation.metrics == eval_columns(trained.metrics)
    assert (evaluation.step, evaluation.checkpoint) == (12, trained.checkpoint.path)
    x, y, rows = Predicting().eval_dataset().tensors
    predicted = plain_loop(Predicting(), config).model(x).detach()
    torch.testing.assert_close(evaluation.outputs["predicted"], predicted)
    assert evaluation.metrics["eval_loss"] == pytest.approx(F.mse_loss(predicted, y).item())
    assert torch.equal(evaluation.outputs["row"], rows)
    assert contents(run.parent) == before
    assert script.steps == script.events == []


def test_progress_is_the_checkpoints_whatever_the_data_and_batches_are_now(trained, evaluate):
    (checkpoint,) = Path(trained.path).glob("checkpoints/step-00000008-*")
    train = {"steps": 1, "global_batch_size": 6, "micro_batch_size": 2, "loader_workers": 1}

    class Collating(Predicting):
        def collate(self, samples):
            assert self.progress.training or self.progress.epoch == 2
            return super().collate(samples)

    task = Collating(rows=9, eval_rows=11)
    assert evaluate(task, checkpoint, train=train).outputs["seen"] == [(8, 2)] * 11


def test_a_checkpoint_that_records_no_progress_has_its_epoch_too(trained, evaluate, tmp_path):
    older = Folder.at(shutil.copytree(trained.checkpoint.path, tmp_path / "older"))
    manifest = checkpoints.verify(older)
    del manifest["progress"]
    checkpoints.write_manifest(older, manifest)
    evaluation = evaluate(Predicting(), older.path, run=LOCAL, train={"global_batch_size": 50})
    assert evaluation.outputs["seen"][0] == (12, 3)


class ScheduleFree(Regression):
    def optimizer(self, model):
        return schedulefree.AdamWScheduleFree(model.parameters(), 0.02)

    def scheduler(self, optimizer):
        return None


class ReadsItsOptimizer(ScheduleFree):
    def optimizer(self, model):
        self.made = super().optimizer(model)
        return self.made

    def loss(self, model, batch):
        return Loss(super().loss(model, batch), metrics={"k": self.made.param_groups[0]["k"]})


class Averaged(Noisy):
    def model(self):
        live = super().model()
        return nn.ModuleDict({"live": live, "ema": copy.deepcopy(live).requires_grad_(False)})

    def optimizer(self, model):
        return super().optimizer(model["live"])

    def loss(self, model, batch):
        return super().loss(model["live" if self.progress.training else "ema"], batch)

    def after_update(self, model):
        for mean, now in zip(model["ema"].parameters(), model["live"].parameters(), strict=True):
            mean.lerp_(now, 0.1)


class PartlyFrozen(Regression):
    def model(self):
        model = super().model()
        model[0].requires_grad_(False)
        return model


@pytest.mark.parametrize(
    ("task", "sections"),
    [
        (ScheduleFree(), {}),
        (ReadsItsOptimizer(), {}),
        (Averaged(), {"train": {"precision": "bf16"}}),
        (Noisy(), {"train": {"precision": "fp16"}}),
        (PartlyFrozen(), {"checkpoint": {"exclude": ["0.*"]}}),
    ],
    ids=["schedule-free", "reads its optimizer", "ema", "fp16", "exclude"],
)
def test_the_bits_are_the_historys_and_the_last_fit_is_the_default(task, sections, configure):
    trainer = Evaluator(task, configure(run={"name": None, **LOCAL}, **sections))
    result = trainer.fit()
    trainer.config.run.seed = 5  # the model is still built as it was
    assert trainer.evaluate().metrics == eval_columns(result.metrics)


def test_the_seed_decides_the_random_draws(trained, evaluate):
    class Drawing(Predicting):
        def eval_dataset(self):
            return [(x + torch.randn(8), y) for x, y in table(3)]

        def collate(self, samples):
            return super().collate(samples)[0], torch.randn(3)

        def loss(self, model, batch):
            return Loss(None, outputs={"data": batch[0], "load": batch[1], "loss": torch.randn(3)})

    one, other = (evaluate(Drawing(), trained.path, run={"seed": s, **LOCAL}) for s in (0, 1))
    assert torch.equal(one.outputs["data"], other.outputs["data"])
    assert not torch.equal(one.outputs["load"], other.outputs["load"])
    assert not torch.equal(one.outputs["loss"], other.outputs["loss"])


def test_a_sharded_checkpoint_is_evaluated_on_any_mesh(fit, evaluate):
    train = {"steps": 2, "micro_batch_size": 5}
    result = fit(Tokens(), 2, mesh={"shard": 2}, train=train)
    expected = eval_columns(result.metrics)
    assert evaluate(Tokens(), result.path, 2, mesh={"shard": 2}, train=train).metrics == expected
    for workers, mesh in [(1, {}), (2, {"tensor": 2})]:
        evaluation = evaluate(Tokens(), result.path, workers, mesh=mesh, train=train)
        assert evaluation.metrics == pytest.approx(expected, rel=1e-5)


def test_no_gradient_is_computed_or_given_room(trained, evaluate):
    passes = []

    class Watching(Predicting):
        def loss(self, model, batch):
            assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
            passes.append(self.progress.training)
            return super().loss(model, batch)

    evaluate(Watching(), trained.path, run=LOCAL)
    assert passes == [False] * 3


def test_named_sets_have_their_columns_and_outputs(trained, evaluate):
    class Named(Predicting):
        def eval_dataset(self):
            whole = super().eval_dataset()
            return {"all": whole, "last": [whole[6]]}

    evaluation = evaluate(Named(), trained.checkpoint, run=LOCAL)
    assert list(evaluation.metrics) == ["eval_all_loss", "eval_last_loss"]
    assert evaluation.metrics["eval_all_loss"] == trained.metrics["eval_loss"]
    assert evaluation.outputs["last"]["row"].tolist() == [6]


def test_best_is_the_checkpoint_that_keep_best_has_kept(configure):
    config = configure(run=LOCAL, train={"eval_every_steps": 4})
    best = KeepBest(mode="max")
    trainer = Evaluator(Predicting(), config, [best])
    result = trainer.fit()
    for spelling in ("best", Path(result.path, "best")):
        evaluation = trainer.evaluate(spelling)
        assert (evaluation.step, evaluation.metrics["eval_loss"]) == (best.step, best.value)
    assert best.step < 12


def test_a_safetensors_file_may_be_a_link(trained, evaluate, tmp_path):
    save_file(trained.state_dict(), tmp_path / "blob")
    (tmp_path / "model.safetensors").symlink_to("blob")
    evaluation = evaluate(Predicting(), tmp_path / "model.safetensors", run=LOCAL)
    assert (evaluation.step, evaluation.metrics) == (0, eval_columns(trained.metrics))


def test_the_first_weights_may_be_gone(trained, evaluate):
    evaluation = evaluate(Predicting(), trained.path, run={"init_from": "/gone", **LOCAL})
    assert evaluation.metrics == eval_columns(trained.metrics)


def test_storage_and_checkpoint_may_each_be_a_uri(trained, configure, evaluate):
    with s3_bucket() as uri:
        trainer = Evaluator(Predicting(), configure(run={"storage_path": uri, **LOCAL}))
        result = trainer.fit()
        evaluations = [
            trainer.evaluate(),
            trainer.evaluate(trained.path),
            evaluate(Predicting(), result.checkpoint, run=LOCAL),
        ]
        assert Folder.at(uri).names() == [trainer.config.run.name]
    assert [each.metrics for each in evaluations] == [eval_columns(trained.metrics)] * 3
    assert SECRET not in json.dumps([each.checkpoint for each in evaluations])
