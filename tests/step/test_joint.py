import math

import pytest
import torch
from torch import nn

import elastic
from elastic import ElasticTrainer, JointTask, Loss, TaskError
from elastic.data.sampler import Sampler
from tests.support.faults import events
from tests.support.kinds import TRAIN, Contrastive, changed, rows_of
from tests.support.reference import assert_matches, assert_same_bits, plain_loop
from tests.support.tasks import Regression, table


class Queued(Contrastive):
    """One tensor, two optimizers, and buffers that `embed` and `joint_loss` each write."""

    def model(self):
        model = super().model()
        model.register_buffer("queue", torch.zeros(20, 10))
        model.register_buffer("calls", torch.zeros(()))
        return model

    def optimizer(self, model):
        own = [model.centers, *model.first.parameters()]
        rest = [p for p in model.parameters() if all(p is not other for other in own)]
        return [torch.optim.SGD(part, 0.05) for part in (own, rest)]

    def embed(self, model, batch):
        model.calls += 1
        return model(batch[0]) + 0.1 * model.queue.mean()

    def joint_loss(self, model, z):
        spread = (z @ model.queue.clone().T).logsumexp(1).mean() + z.var(0).mean()
        pull = (z.mean(0) - model.centers).square().mean()
        model.queue.copy_(z.detach())  # needs a whole global batch, in a rehearsal too
        return Loss([pull, spread if self.progress.step % 2 else None], sums={"rows": len(z)})

    def eval_dataset(self):
        return None

    def after_update(self, model):
        assert self.progress.sums["rows"] == 20


def test_a_joint_loss_may_write_buffers_and_have_a_loss_for_each_optimizer(fit, configure):
    result = fit(Queued(rows=60), 2, train=TRAIN)
    assert_matches(result, plain_loop(Queued(rows=60), configure(train=TRAIN)))
    assert result.state_dict()["calls"] == 6
    assert events(result, "warning") == []


def test_an_evaluation_goes_by_global_batches_also_with_idle_workers_and_loaders(fit):
    task = changed(Contrastive, eval_dataset=lambda self: table(11, seed=1))
    train = {"steps": 2, "global_batch_size": 5, "micro_batch_size": 3}
    result = fit(task, 3, train=train | {"loader_workers": 1})
    assert result.metrics["eval_rows"] == pytest.approx((5 * 5 + 5 * 5 + 1 * 1) / 11)
    labels = (table(11, seed=1)[:][1][:, 0] > 0).long().tolist()
    assert result.metrics["eval_labels"] == "".join(map(str, labels))
    assert_same_bits(result, fit(task, train=train))


def test_a_weight_of_zero_skips_the_step_and_any_other_changes_nothing():
    def weighted(weight):
        def joint_loss(self, model, embeddings):
            return Loss(Contrastive.joint_loss(self, model, embeddings).value, weight)

        return rows_of(changed(Contrastive, joint_loss=joint_loss))[0][0]

    assert weighted(0)["skipped"]
    assert weighted(77)["grad_norm"] == rows_of(Contrastive())[0][0]["grad_norm"] > 0


def test_an_embedding_that_does_not_repeat_gets_a_warning():
    generator = torch.Generator()

    def embed(self, model, batch):
        batch[0] += torch.randn(batch[0].shape, generator=generator)
        return Contrastive.embed(self, model, batch)

    (warning,) = rows_of(changed(Contrastive, embed=embed), 2)[1]
    assert "embed() gave other values" in warning


def test_a_replay_names_the_micro_batch_whose_embedding_is_not_finite(configure):
    def dataset(self):
        data = table(50)
        data.tensors[0][Sampler(50, 20, 3, shuffle_seed=0).samples(2, 4)[0]] = math.nan
        return data

    task = changed(Contrastive, dataset=dataset)
    result = ElasticTrainer(task, configure(train={"steps": 2}, run={"local": True})).fit()
    bad, good = (elastic.replay(task, result, step) for step in (2, 1))
    assert bad.skipped
    assert bad.worst is bad.micro_batches[4]
    assert {each.loss for each in good.micro_batches} == {good.loss}
    assert (
        sum(each.grad_norm for each in good.micro_batches) > good.grad_norm > good.worst.grad_norm
    )


BREACHES = {
    r"no embed\(\)": {"embed": JointTask.embed},
    r"no joint_loss\(\)": {"joint_loss": JointTask.joint_loss},
    r"loss\(\) would never be called": {"loss": Regression.loss},
    "returned is a tuple": {"embed": lambda self, model, batch: (model(batch[0]), batch[1])},
    r"\['scale'\] is a scalar": {"embed": lambda self, model, batch: {"scale": model.scale}},
    r"\(3, 3\) for one.*\(2, 2\) for another": {"embed": lambda s, m, b: m(b[0]) @ m(b[0]).T},
    r"joint_loss\(\) returned a tensor of shape": {"joint_loss": lambda self, m, e: e["z"]},
    "no trainable parameter": {"joint_loss": lambda self, model, e: e["z"].detach().sum()},
    "changed the parameter centers": {
        "joint_loss": lambda self, m, e: (nn.init.ones_(m.centers), e["z"].sum())[1]
    },
}


@pytest.mark.parametrize("message", BREACHES)
def test_a_breach_is_named(message):
    with pytest.raises(TaskError, match=message):
        rows_of(changed(Contrastive, **BREACHES[message]))
