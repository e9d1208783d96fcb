"""A mesh in half precision: what crosses the links, what stays alive, and what still runs."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F

from elastic import Loss, Task
from elastic.comm.shards import local
from elastic.step import precision, sharding
from elastic.step.gather_precision import WeightCasts
from elastic.util import torch_versions
from tests.support.reference import assert_matches, plain_loop
from tests.support.tasks import Regression, Tokens

TRAIN = {"steps": 3, "global_batch_size": 8, "micro_batch_size": 2, "precision": "bf16"}
SHARDED = {"shard": 2}
WIDTH = 256
DEFAULT_POLICY = MixedPrecisionPolicy()


class Plain(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)


class Compiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = Plain(), Plain()

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Experts(nn.Module):
    """Bare matrices, as in a mixture of experts."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(2, WIDTH, WIDTH) / WIDTH)

    def forward(self, x):
        return x @ self.weights[0].T + F.linear(x, self.weights.unbind()[1])


class Attention(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(WIDTH, 4, WIDTH, dropout=0.0)


class Measured(Regression):
    """Reports the bytes that autograd holds after the forward pass, and those that were sent."""

    block, frozen, plan = Plain, False, None

    def setup(self, device):
        self.sent = sent = set()
        gather, all_to_all = torch_versions.all_gather, dist.all_to_all_single
        sharding.all_gather = lambda *a: (sent.add(("gather", a[0].dtype)), gather(*a))
        dist.all_to_all_single = lambda *a, **k: (
            sent.add(("reduce", a[0].dtype)),
            all_to_all(*a, **k),
        )

    def model(self):
        blocks = nn.Sequential(*(self.block() for _ in range(4))).requires_grad_(not self.frozen)
        self.whole = 2 * sum(parameter.numel() for parameter in blocks.parameters())
        return nn.Sequential(nn.Conv1d(8, WIDTH, 1), nn.Flatten(), blocks)

    def parallelize(self, model, mesh):
        for block in model[2] if self.plan else ():
            fully_shard(block, mesh=mesh["shard"], mp_policy=self.plan)
        return model

    def loss(self, model, batch):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            value = model(batch[0][..., None]).float().square().mean()
        storages = [local(tensor).untyped_storage() for tensor in saved]
        alive = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        expected = {("gather", torch.bfloat16), ("reduce", torch.float32)}
        return Loss(value, metrics={"alive": alive / self.whole, "narrow": self.sent == expected})


@pytest.mark.parametrize(
    "changes",
    [{}, {"frozen": True}, {"block": Experts}, {"block": Attention}, {"plan": DEFAULT_POLICY}],
    ids=["linear", "frozen", "bare-matrices", "attention", "own-plan"],
)
def test_no_whole_copy_of_the_model_is_alive_after_the_forward_pass(fit, changes):
    metrics = fit(Measured(**changes), 2, train=TRAIN, mesh=SHARDED).metrics
    assert metrics["alive"] < 0.1
    assert metrics["narrow"] == 1


def test_a_policy_of_the_tasks_own_stands(fit):
    task = Measured(plan=MixedPrecisionPolicy(reduce_dtype=torch.float32))
    assert fit(task, 2, train=TRAIN, mesh=SHARDED).metrics["narrow"] == 0


class Picky(nn.Module):
    """All that works under autocast, and breaks on half-precision parameters or inputs."""

    def __init__(self):
        super().__init__()
        self.norms = nn.Sequential(nn.BatchNorm1d(8), nn.LayerNorm(8), nn.GroupNorm(2, 8))
        self.router, self.table, self.slope = nn.Linear(8, 8), nn.Embedding(2, 8), nn.PReLU()
        self.spectrum = nn.Parameter(torch.randn(5, 2) / 4)
        self.memory = nn.GRU(8, 8)
        self.several = nn.ParameterList(torch.eye(8) for _ in range(2))
        self.teacher = nn.Linear(8, 8).requires_grad_(False)
        self.tied = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))

    def forward(self, x, fine):
        assert fine.dtype == torch.float32
        with torch.autocast("cpu", enabled=False):
            x = self.router(self.norms(x.float())) + self.memory(x.float())[0]
            x = F.linear(x.to(next(self.parameters()).dtype), *self.router.parameters())
        with torch.inference_mode():
            hint = self.teacher(x)
        x = (x @ self.several[1:][0]).float() + hint.clone()
        x = x.index_put((torch.tensor([0]),), self.table(torch.tensor([1])))
        x = torch.fft.irfft(torch.fft.rfft(x) * torch.view_as_complex(self.spectrum))
        return self.tied(self.slope(x).float().lerp(self.router.weight[0], 0.1))


class PickyNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Picky(), Picky()]), nn.Linear(8, 1)

    def forward(self, x):
        fine = x
        x = self.blocks[0](x, fine)
        x = torch.utils.checkpoint.checkpoint(self.blocks[1], x, fine, use_reentrant=False)
        return self.head(x)


class Gentle(Regression):
    optimizer_name, lr = "SGD", 0.002

    def setup(self, device):
        precision.INITIAL_SCALE = 64.0


@pytest.fixture(autouse=True)
def own_scale(monkeypatch):
    monkeypatch.setattr(precision, "INITIAL_SCALE", precision.INITIAL_SCALE)


@pytest.mark.parametrize("kind", ["bf16", "fp16"])
def test_code_that_was_written_for_autocast_still_runs(fit, kind):
    class Fussy(Gentle):
        rows = 64

        def model(self):
            return PickyNet()

    train = TRAIN | {"precision": kind, "global_batch_size": 16, "micro_batch_size": 8}
    sharded, whole = fit(Fussy(), 2, train=train, mesh=SHARDED), fit(Fussy(), train=train)
    assert not any(sharded.history["skipped"].to_pylist())
    torch.testing.assert_close(sharded.state_dict(), whole.state_dict(), rtol=0.02, atol=0.01)
    for column in ("loss", "grad_norm"):
        expected = whole.history[column].to_pylist()
        assert sharded.history[column].to_pylist() == pytest.approx(expected, rel=0.02)


class Sidelined(nn.Linear):
    """It masks a weight, changes an output in place, and lets a second one out by the side."""

    def __init__(self):
        super().__init__(8, 8)
        self.aside, self.masked = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)

    def forward(self, x):
        self.masked.weight.data *= torch.eye(8)  # as PixelCNN does
        y = super().forward(x[None]).relu_()[0] + 3 * self.masked(x)
        self.extra = self.aside(y)
        return y


def with_side_losses(model, x):
    return model(x).float().square().mean() + sum(b.extra.float().square().mean() for b in model)


def with_a_gradient_penalty(model, x):
    y = model(x := x.requires_grad_()).float()
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y.square().mean() + slope.square().mean()


@pytest.mark.parametrize("loss", [with_side_losses, with_a_gradient_penalty])
def test_a_freed_cast_is_back_whichever_way_backward_reaches_it(fit, loss):
    class Roundabout(Gentle):
        eval_dataset = Task.eval_dataset

        def model(self):
            return nn.Sequential(Sidelined(), Sidelined())

        def loss(self, model, batch):
            return loss(model, batch[0])

    sharded, whole = fit(Roundabout(), 2, train=TRAIN, mesh=SHARDED), fit(Roundabout(), train=TRAIN)
    expected = whole.history["grad_norm"].to_pylist()
    assert sharded.history["grad_norm"].to_pylist() == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_no_copy_is_alive_in_a_compiled_model_either(fit):
    train = TRAIN | {"compile": True}
    assert fit(Measured(block=Compiled), 2, train=train, mesh=SHARDED).metrics["alive"] < 0.1


@pytest.mark.slow
def test_the_compiler_makes_no_graphs_of_our_own_code(fit):
    class Counting(Tokens):
        def loss(self, model, batch):
            value = super().loss(model, batch).value
            code = WeightCasts.__torch_function__.__code__
            graphs = torch._dynamo.eval_frame._debug_get_cache_entry_list(code)
            return Loss(value, metrics={"graphs": len(graphs)})

    assert fit(Counting(), 2, train=TRAIN | {"compile": True}, mesh=SHARDED).metrics["graphs"] == 0


def test_tensor_parallel_ties_and_a_thaw_match_a_plain_loop(fit, configure):
    class Thawing(Tokens):
        optimizer_name, lr = "SGD", 0.002

        def model(self):
            model = super().model()
            model.blocks[1].requires_grad_(False)
            return model

        def after_update(self, model):
            model.requires_grad_(True)

    result = fit(Thawing(), 4, train=TRAIN, mesh={"shard": 2, "tensor": 2})
    assert_matches(result, plain_loop(Thawing(), configure(train=TRAIN)), 3e-3)


def test_parameters_that_autocast_leaves_alone_keep_their_precision(fit, configure):
    class Double(Gentle):
        def model(self):
            return super().model().double()

        def loss(self, model, batch):
            return F.mse_loss(model(batch[0].double()), batch[1].double())

    result = fit(Double(), 2, train=TRAIN, mesh=SHARDED)
    assert_matches(result, plain_loop(Double(), configure(train=TRAIN)), 1e-9)
