"""A plain one-process PyTorch loop over the same global batches, and comparisons with it."""

import copy
from dataclasses import dataclass, replace

import torch

from elastic import Loss, Progress
from elastic.comm.shards import as_bytes
from elastic.config import load_config
from elastic.data.sampler import Sampler
from elastic.task import set_progress
from elastic.util.seeds import seed_all


@dataclass
class Reference:
    model: torch.nn.Module
    optimizers: list
    losses: list
    norms: list

    def step(self, loss):
        """One unclipped update, for a test that makes its own batches."""
        self.model.zero_grad()
        loss.backward()
        self.losses.append(loss.item())
        gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
        self.norms.append(torch.nn.utils.get_total_norm(gradients).item())
        for optimizer in self.optimizers:
            optimizer.step()


class Baseline:
    """The numbers of a `Result`, for tests to share: each reader gets a copy of its own."""

    def __init__(self, result):
        self._weights = copy.deepcopy(result.state_dict())
        self._history = result.history

    @property
    def history(self):
        return self._history  # an Arrow table cannot change

    @property
    def metrics(self):
        return self._history.to_pylist()[-1]

    def state_dict(self):
        return copy.deepcopy(self._weights)


def plain_loop(task, config, accumulate=False, keep_modes=False):
    """Each global batch in one pass. With `accumulate`, micro-batch by micro-batch under the
    trainer's seeds, for Tasks that draw random numbers or branch on their data."""
    task, config = copy.deepcopy(task), load_config(config)
    train, seed = config.train, config.run.seed

    def seeded(method, *arguments):
        seed_all(seed, method)
        return getattr(task, method)(*arguments)

    task.faults = ()
    seeded("setup", torch.device("cpu"))
    dataset = seeded("dataset")
    sampler = Sampler(
        len(dataset),
        train.global_batch_size,
        train.micro_batch_size if accumulate else train.global_batch_size,
        shuffle_seed=seed if train.shuffle else None,
        drop_last=train.drop_last,
    )
    steps = train.steps or train.epochs * sampler.steps_per_epoch
    set_progress(task, Progress(0, 0, steps, True))
    model = seeded("model")
    if not keep_modes:
        model.train()
    made = seeded("optimizer", model)
    optimizers = made if isinstance(made, list) else [made]
    schedulers = [seeded("scheduler", optimizer) for optimizer in optimizers]
    modal = [optimizer for optimizer in optimizers if hasattr(optimizer, "eval")]
    for optimizer in modal:
        optimizer.train()
    reference = Reference(model, optimizers, [], [])
    for step in range(1, steps + 1):
        set_progress(task, Progress(step, sampler.epoch(step), steps, True))
        weights, totals, sums = 0, {}, {}  # totals by optimizer, or under None for all of them
        for index in range(sampler.micro_batches(step)):
            seed_all(seed, "load", step, index)
            samples = [dataset[i] for i in sampler.samples(step, index)]
            batch = task.collate(samples)
            seed_all(seed, "loss", step, index)
            loss = task.loss(model, batch)
            loss = loss if isinstance(loss, Loss) else Loss(loss)
            if weight := float(len(samples) if loss.weight is None else loss.weight):
                weights += weight
                is_list = isinstance(loss.value, list)
                for key, value in enumerate(loss.value) if is_list else [(None, loss.value)]:
                    if value is not None:
                        totals[key] = totals.get(key, 0) + weight * value
            for name, value in (loss.sums or {}).items():
                sums[name] = sums.get(name, 0) + torch.as_tensor(value).detach()
        model.zero_grad()
        for key, total in totals.items():
            groups = [] if key is None else optimizers[key].param_groups
            inputs = [parameter for group in groups for parameter in group["params"]]
            (total / weights).backward(inputs=inputs or None, retain_graph=len(totals) > 1)
        reference.losses.append((sum(totals.values()) / weights).item())
        reference.norms.append(_clip(model, train))
        seed_all(seed, "update", step)
        moving = [key for key in range(len(optimizers)) if key in totals or None in totals]
        for stepped in filter(
            None, [each[key] for each in (optimizers, schedulers) for key in moving]
        ):
            stepped.step()
        set_progress(task, replace(task.progress, sums=sums))
        with torch.no_grad():
            task.after_update(model)
    for optimizer in modal:
        optimizer.eval()
    return reference


def _clip(model, train):
    gradients = [p.grad.to_dense() for p in model.parameters() if p.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients, train.clip_norm_type)
    if train.clip_norm:
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), train.clip_norm, norm)
    if train.clip_value:
        torch.nn.utils.clip_grad_value_(model.parameters(), train.clip_value)
    return norm.item()


def assert_matches(result, reference, tolerance=2e-5):
    """Weights, losses and gradient norms, to rounding."""
    close = {"rtol": 10 * tolerance, "atol": tolerance}
    torch.testing.assert_close(result.state_dict(), dict(reference.model.state_dict()), **close)
    torch.testing.assert_close(result.history["loss"].to_pylist(), reference.losses, **close)
    torch.testing.assert_close(result.history["grad_norm"].to_pylist(), reference.norms, **close)


def bits(result):
    """Every bit of the weights, and of the history's numbers."""
    weights = {
        key: as_bytes(value).numpy().tobytes() if isinstance(value, torch.Tensor) else value
        for key, value in result.state_dict().items()
    }
    incidental = {"workers", "time", "verified"}.intersection(result.history.column_names)
    return weights, repr(result.history.drop_columns(list(incidental)).to_pylist())


def assert_same_bits(result, other):
    (weights, history), (other_weights, other_history) = bits(result), bits(other)
    assert weights.keys() == other_weights.keys()
    assert [key for key in weights if weights[key] != other_weights[key]] == []
    assert history.split("}, ") == other_history.split("}, ")
