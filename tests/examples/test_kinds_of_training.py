"""Each example against the loop that one would write in plain PyTorch, and shaken."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy, softplus
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from elastic.data.sampler import Sampler
from elastic.util.seeds import seed_all
from examples import gan, mixture_of_experts, plateau, two_towers
from tests.support.faults import Fault, arm, events, settled
from tests.support.reference import Reference, assert_matches, assert_same_bits
from tests.support.shaking import shaken

pytestmark = pytest.mark.usefixtures("warm_libraries")


def settings(example, steps):
    train = {"eval_every_steps": 4} | example.CONFIG["train"] | {"steps": steps}
    train.pop("epochs", None)
    return train


def seeded(task, method):
    seed_all(0, method)
    return getattr(task, method)()


def steps_of(task, train):
    """(step, its micro-batches), in the trainer's order."""
    dataset = seeded(task, "dataset")
    sizes = train["global_batch_size"], train["micro_batch_size"]
    sampler = Sampler(len(dataset), *sizes, shuffle_seed=0)
    for step in range(1, train["steps"] + 1):
        yield step, [dataset[sampler.samples(step, i)] for i in range(sampler.micro_batches(step))]


def whole(micro_batches):
    return [torch.cat(column) for column in zip(*micro_batches, strict=True)]


def calm_and_shaken(fit, task, train):
    """The result of a shaken run, which has the bits of an undisturbed one."""
    result = shaken(fit, task, train=train)
    assert_same_bits(result, fit(task, train=train))
    assert events(result, "warning") == []
    return result


def contrastive(model, top, bottom):
    scores = top @ bottom.T / model.log_temperature.exp()
    partners = torch.arange(len(scores))
    return (cross_entropy(scores, partners) + cross_entropy(scores.T, partners)) / 2


def test_two_towers_with_dropout(fit):
    task, train = two_towers.Matching(), settings(two_towers, 24)
    model = seeded(task, "model")
    reference = Reference(model, [task.optimizer(model)], [], [])
    for step, micro_batches in steps_of(task, train):
        parts = []
        for index, batch in enumerate(micro_batches):
            seed_all(0, "loss", step, index)  # for the same dropout
            parts.append(list(model(*batch).values()))
        reference.step(contrastive(model, *whole(parts)))
    result = calm_and_shaken(fit, task, train)
    assert_matches(result, reference)
    assert abs(result.state_dict()["log_temperature"] + 2) > 0.01
    assert result.metrics["eval_recall"] > 3 / 128


def test_two_towers_without_dropout_are_one_process_on_the_whole_batch(fit):
    task, train = two_towers.Matching(dropout=0.0), settings(two_towers, 8)
    model = seeded(task, "model")
    reference = Reference(model, [task.optimizer(model)], [], [])
    for _, micro_batches in steps_of(task, train):
        reference.step(contrastive(model, *model(*whole(micro_batches)).values()))
    result = fit(task, 3, train=train)
    assert_matches(result, reference)
    batches = list(torch.utils.data.DataLoader(task.eval_dataset(), 128))
    total = sum(len(batch[0]) * contrastive(model, *model(*batch).values()) for batch in batches)
    assert [len(batch[0]) for batch in batches] == [128, 128, 5]
    assert result.metrics["eval_loss"] == pytest.approx(total.item() / 261, rel=1e-5)


def test_gan(fit):
    task, train = gan.Gan(), settings(gan, 24)
    model = seeded(task, "model")
    critic, generator = model.values()
    optimizers = task.optimizer(model)
    schedulers = [ExponentialLR(optimizer, 0.998) for optimizer in optimizers]
    reference = Reference(model, optimizers, [], [])
    for step, micro_batches in steps_of(task, train):
        noise = []
        for index, real in enumerate(micro_batches):
            seed_all(0, "loss", step, index)
            noise.append(torch.randn(len(real), 4))
        real, fake = torch.cat(micro_batches), generator(torch.cat(noise))
        model.zero_grad()
        losses = [softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()]
        losses[0].backward()
        if step % 2 == 0:
            critic.requires_grad_(False)
            losses.append(softplus(-critic(fake)).mean())
            losses[1].backward()
            critic.requires_grad_(True)
        reference.losses.append(sum(losses).item())
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        reference.norms.append(torch.nn.utils.get_total_norm(gradients).item())
        for stepped in optimizers[: len(losses)] + schedulers[: len(losses)]:
            stepped.step()
    assert_matches(calm_and_shaken(fit, task, train), reference)


def test_mixture_of_experts(fit):
    task, train = mixture_of_experts.Balanced(), settings(mixture_of_experts, 24)
    model = seeded(task, "model")
    optimizer = task.optimizer(model)
    reference = Reference(model, [optimizer], [], [])
    for _, micro_batches in steps_of(task, train):
        pixels, labels = whole(micro_batches)
        logits, loads = model(pixels)
        reference.step(cross_entropy(logits, labels))
        model.bias += 0.02 * (128 / 4 - loads).sign()
    result = calm_and_shaken(fit, task, train)
    assert_matches(result, reference)
    assert result.state_dict()["bias"].abs().max() > 0.05


class Interrupted(plateau.Digits):
    faults = ()

    def setup(self, device):
        arm(self.faults)


def test_plateau(fit):
    task, train = Interrupted(), plateau.CONFIG["train"]
    model = seeded(task, "model")
    sets = seeded(task, "eval_dataset")
    optimizer = task.optimizer(model)
    scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    reference, rates, scores = Reference(model, [optimizer], [], []), [], []
    for step, micro_batches in steps_of(task, train):
        rates.append(optimizer.param_groups[0]["lr"])
        pixels, labels = whole(micro_batches)
        reference.step(cross_entropy(model(pixels), labels))
        if step % 4 == 0:
            scores.append([cross_entropy(model(s[:][0]), s[:][1]).item() for s in sets.values()])
            scheduler.step(scores[-1][1])
    first_cut = next(step for step, rate in enumerate(rates) if rate < rates[0])
    assert scores[first_cut // 4 - 1][0] < scores[first_cut // 4 - 2][0], "the clean loss fell"

    # The run stops between the evaluation that cuts the rate and the step that feels it.
    result = shaken(fit, task, kill_after=4, stop_after=first_cut, train=train)
    assert_matches(result, reference, tolerance=3e-4)  # Adam magnifies rounding on rare pixels
    assert result.history["lr"].to_pylist() == rates
    evaluated = result.history.to_pylist()[3::4]
    found = [[row["eval_clean_loss"], row["eval_noisy_loss"]] for row in evaluated]
    torch.testing.assert_close(found, scores, rtol=1e-4, atol=0)
    assert result.metrics["eval_noisy_mistakes"].count("was read as") == 3
    assert_same_bits(result, fit(task, train=train))

    killed = copy.copy(task)
    killed.faults = [Fault(0, first_cut, "evaluate", nth=10)]  # in the second set
    disturbed = fit(killed, (1, 2), {4: settled(2)}, train=train)
    assert len(events(disturbed, "death")) == 1
    assert_same_bits(disturbed, result)
