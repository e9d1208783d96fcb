import math

import pytest
import torch
from torch import nn

import elastic
from elastic import ElasticTrainer, JointTask, Loss, TaskError
from elastic.data.sampler import Sampler
from tests.support.faults import events
from tests.support.kinds import EVEN, TRAIN, Contrastive, changed, rows_of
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


def stashing(self, model, batch):
    self.width = int(torch.randint(2, 100, ()))
    return Contrastive.embed(self, model, batch)


class Centered(Contrastive):
    def model(self):
        model = super().model()
        model.register_buffer("center", torch.zeros(10))
        return model

    def embed(self, model, batch):
        z = model(batch[0])
        model.center.lerp_(z.detach().mean(0), 0.5)
        return z

    def joint_loss(self, model, z):
        return (z - model.center).square().mean()

    def eval_metrics(self, outputs):
        return {}


def taken(model):
    value, model.aux = model.aux, 0
    return value


def auxiliary(self, model, batch):
    model.aux = model.first(batch[0]).square().mean()
    return Contrastive.embed(self, model, batch)


@pytest.mark.parametrize(
    "task",
    [
        changed(Centered, embed=stashing, joint_loss=lambda s, m, e: e["z"].var() / s.width),
        changed(Centered, embed=auxiliary, joint_loss=lambda s, m, e: e["z"].var() + m.aux),
        changed(Centered, embed=auxiliary, joint_loss=lambda s, m, e: e["z"].var() + taken(m)),
        Centered(),
    ],
)
def test_what_passes_from_embed_to_the_joint_loss_on_the_side_is_found(task):
    with pytest.raises(TaskError, match=r"reads what embed\(\) has left"):
        elastic.testing.check(task, {"train": TRAIN})


def test_views_that_are_stacked_along_the_samples_get_a_warning():
    def task(stack):
        def embed(self, model, batch):
            return stack([model(batch[0]), model(-batch[0])])

        return changed(Contrastive, embed=embed, joint_loss=lambda s, m, z: z.var())

    (warning,) = rows_of(task(torch.cat), 2)[1]
    assert "has 2 rows for each sample" in warning
    (warning,) = rows_of(task(torch.stack), global_batch_size=18)[1]
    assert "has the shape (2, 3, 10) for 3 samples" in warning
    assert rows_of(task(lambda views: torch.stack(views, 1)))[1] == []


class Momentum(Queued):
    """As in MoCo, keys without a gradient go into the queue as they are."""

    def embed(self, model, batch):
        return {"q": model(batch[0]), "k": model(-batch[0]).detach()}

    def joint_loss(self, model, embeddings):
        value = (embeddings["q"] @ model.queue.clone().T).logsumexp(1).mean()
        model.queue.copy_(nn.functional.normalize(embeddings["k"]))
        return Loss(value, sums={"rows": 20})


def test_a_queue_of_keys_keeps_no_graph(fit, configure):
    result = fit(Momentum(rows=60), train=TRAIN)
    assert_matches(result, plain_loop(Momentum(rows=60), configure(train=TRAIN)))


class SharedMean(Regression):
    """An ordinary Task, which writes a buffer of two modules from a graph, and keeps a cache."""

    def model(self):
        model = super().model()
        mean = torch.zeros(1)
        for module in (model[0], model[2]):
            module.register_buffer("mean", mean)
        return model

    def loss(self, model, batch):
        self.cache = getattr(self, "cache", torch.ones(()))
        predicted = model(batch[0])
        model[0].mean.lerp_(predicted.mean(0), 0.1)
        return nn.functional.mse_loss(predicted * self.cache, batch[1])

    def after_update(self, model):
        assert model[0].mean is model[2].mean


def test_a_buffer_that_is_written_from_a_graph_stays_the_same_tensor(configure):
    result = ElasticTrainer(SharedMean(), configure(run={"local": True})).fit()
    assert result.state_dict()["2.mean"].item() != 0
    assert events(result, "warning") == []


def test_a_constant_that_must_have_no_gradient_is_explained(configure):
    task = changed(Contrastive, joint_loss=lambda s, m, e: e["z"].sum() * e["z"].numpy().max())
    with pytest.raises(TaskError, match=r"Call \.detach\(\) there on labels"):
        ElasticTrainer(task, configure(run={"local": True})).fit()


class Distinct(Centered):
    """Every other sample is a negative, and no two have one id."""

    def embed(self, model, batch):
        return {"z": model(batch[0]), "id": (batch[1][:, 0] * 1e6).long()}

    def joint_loss(self, model, embeddings):
        z, ids = embeddings.values()
        return (z @ z.T)[ids[:, None] != ids].view(len(z), len(z) - 1).sum(1).tanh().mean()


def test_a_loss_that_needs_distinct_samples_is_rehearsed_on_a_mesh(fit, configure):
    result = fit(Distinct(), 2, train=EVEN, mesh={"shard": 2})
    assert_matches(result, plain_loop(Distinct(), configure(train=EVEN)))
    assert events(result, "warning") == []


def test_hidden_state_shows_though_copies_of_one_sample_give_one_loss():
    def embed(self, model, batch):
        self.calls = getattr(self, "calls", 0) + 1
        return model(batch[0]) * (1 + 0.1 * self.calls)

    task = changed(Centered, embed=embed, joint_loss=lambda s, m, z: (z - z[0]).square().mean())
    train = TRAIN | {"micro_batch_size": 1}
    with pytest.raises(TaskError, match=r"self\.calls"):
        elastic.testing.check(task, {"train": train})


def test_the_first_micro_batch_may_have_nothing_to_learn():
    def task(empty):
        def embed(self, model, batch):
            return empty(model, batch[0]) if torch.equal(batch[0], first) else model(batch[0])

        return changed(Centered, embed=embed)

    first = table(50)[:3][0]
    detached, sliced = (
        rows_of(task(empty), shuffle=False)
        for empty in (lambda model, x: torch.empty(0, 10), lambda model, x: model(x)[:0])
    )
    assert detached[0][0]["grad_norm"] == sliced[0][0]["grad_norm"] > 0
    assert detached[1] == []
    (warning,) = rows_of(changed(Centered, embed=lambda s, m, b: m(b[0]).detach()))[1]
    assert "no trainable parameter" in warning


def test_a_plain_task_with_a_joint_loss_is_told_its_base_class():
    task = changed(Regression, loss=elastic.Task.loss, joint_loss=Contrastive.joint_loss)
    with pytest.raises(TaskError, match=r"subclass elastic\.JointTask"):
        ElasticTrainer(task, {"train": TRAIN})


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
