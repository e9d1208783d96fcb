"""Shard ranks that take different paths through the model."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from elastic import Loss, TaskError
from elastic.comm.shards import is_sharded
from tests.support.faults import Fault, events, settled
from tests.support.reference import assert_matches, assert_same_bits, plain_loop
from tests.support.tasks import Block, Regression, table

TRAIN = {"steps": 4, "global_batch_size": 12, "micro_batch_size": 2, "shuffle": False}
SHARDED = {"shard": 2}
slow = pytest.mark.slow


def alternating_experts(net, x, route):
    return net.blocks[route % 2](x)


def layer_drop(net, x, route):
    for block in net.blocks:
        x = block(x) if torch.rand(()) < 0.6 else x
    return x


def early_exit(net, x, route):
    for block in net.blocks[: route % 4]:
        x = block(x)
    return x


def repeats_in_any_order(net, x, route):
    for index in torch.randint(3, (1 + route % 4,)).tolist():
        x = net.blocks[index](x)
    return x


def an_unused_output(net, x, route):
    return [block(x) for block in net.blocks][route % 3]


def checkpointed(net, x, route, reentrant=False):
    for index in torch.randint(3, (route % 4,)).tolist():
        x = checkpoint(net.blocks[index], x, use_reentrant=reentrant)
    return x


def checkpointed_reentrantly(net, x, route):
    return checkpointed(net, x, route, reentrant=True)


class Mixture(nn.Module):
    """Each sample goes to one expert, and an expert without samples is not called."""

    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 3)
        self.experts = nn.ModuleList(Block(width) for _ in range(3))

    def forward(self, x):
        gate, choice = self.router(x).softmax(1).max(1)
        for index in choice.unique().tolist():
            (rows,) = torch.where(choice == index)
            x = x.index_add(0, rows, gate[rows, None] * self.experts[index](x[rows]))
        return x


class Net(nn.Module):
    def __init__(self, path, block):
        super().__init__()
        self.path = path
        self.stem = nn.Linear(8, 7)  # an odd width, so that the shards are padded
        self.blocks = nn.ModuleList(block(7) for _ in range(3))
        self.head = nn.Linear(7, 1)

    def forward(self, x, route):
        return self.head(self.path(self, self.stem(x), route))


class Routed(Regression):
    """A micro-batch's route is its number in the dataset."""

    path, block, plan = staticmethod(layer_drop), Block, None
    rows, lr = 30, 0.005  # step 3 has three micro-batches, so its last leaf has a stand-in

    def model(self):
        return Net(self.path, self.block)

    def parallelize(self, model, mesh):
        if self.plan:
            self.plan(model, mesh)
        return model

    def dataset(self):
        return TensorDataset(*table(self.rows).tensors, torch.arange(self.rows) // 2)

    def eval_dataset(self):
        return TensorDataset(*table(10, seed=1).tensors, torch.arange(10) // 2)

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0], int(batch[2][0])).float(), batch[1])


def assert_as_unsharded(fit, configure, task, shard=2, tensor=1):
    train = TRAIN | {"global_batch_size": 12 if shard < 4 else 16}
    result = fit(task, shard * tensor, train=train, mesh={"shard": shard, "tensor": tensor})
    assert_matches(result, plain_loop(task, configure(train=train), accumulate=True))
    return result


@pytest.mark.parametrize(
    "path",
    [
        alternating_experts,
        layer_drop,
        repeats_in_any_order,
        an_unused_output,
        checkpointed,
        pytest.param(checkpointed_reentrantly, marks=slow),
    ],
)
def test_any_path_through_the_blocks_gives_the_plain_loops_result(fit, configure, path):
    assert_as_unsharded(fit, configure, Routed(path=path))


def test_an_evaluation_that_ends_sooner_on_one_rank(fit, configure):
    task = Routed(path=early_exit)
    result = assert_as_unsharded(fit, configure, task, shard=3)
    assert result.metrics["eval_loss"] == pytest.approx(fit(task, train=TRAIN).metrics["eval_loss"])


def each_expert(model, mesh):
    for block in model.blocks:
        for module in (*block.experts, block):
            fully_shard(module, mesh=mesh["shard"])


@pytest.mark.parametrize("plan", [pytest.param(None, marks=slow), each_expert])
def test_mixtures_of_experts_inside_the_blocks(fit, configure, plan):
    assert_as_unsharded(fit, configure, Routed(block=Mixture, plan=plan))


def prefetching(model, mesh):
    blocks = [fully_shard(block, mesh=mesh["shard"]) for block in model.blocks]
    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[index + 1 :])
        block.set_modules_to_backward_prefetch(blocks[:index])


def staying_gathered(model, mesh):
    for block in model.blocks:
        fully_shard(block, mesh=mesh["shard"], reshard_after_forward=False)


def in_groups(model, mesh):
    for block in model.blocks:
        fully_shard([block.up, block.down], mesh=mesh["shard"])


@pytest.mark.parametrize(
    "plan",
    [prefetching, *(pytest.param(plan, marks=slow) for plan in (staying_gathered, in_groups))],
)
def test_the_tasks_own_plan(fit, configure, plan):
    assert_as_unsharded(fit, configure, Routed(plan=plan))


def tensor_parallel(model, mesh):
    from torch.distributed.tensor import parallel as tp

    for block in model.blocks:
        plan = {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
        tp.parallelize_module(block, mesh["tensor"], plan)


@slow
def test_with_tensor_parallel(fit, configure):
    class Even(Routed):
        def model(self):
            model = super().model()
            model.stem, model.head = nn.Linear(8, 8), nn.Linear(8, 1)
            model.blocks = nn.ModuleList(Block(8) for _ in range(3))
            return model

    assert_as_unsharded(fit, configure, Even(plan=tensor_parallel), tensor=2)


class Heads(Routed):
    """The model is only a list. One head is never trained, and the frozen bias stays."""

    def model(self):
        heads = nn.ModuleList(nn.Linear(8, 1) for _ in range(4))
        heads[0].bias.requires_grad_(False)
        return heads

    def loss(self, model, batch):
        route = int(batch[2][0])
        return Loss(F.mse_loss(model[route % 3](batch[0]), batch[1]), weight=route % 4)


class Chatty(Routed):
    """It calls the model once or twice, and then a collective of its own."""

    def loss(self, model, batch):
        value = sum(Routed.loss(self, model, batch) for _ in range(1 + self.progress.step % 2))
        if is_sharded(model.blocks[0].up.weight):
            dist.all_reduce(torch.ones(3))
        return value


class Lazy(Routed):
    """Micro-batches call the model a different number of times, some never."""

    def loss(self, model, batch):
        calls = int(batch[2][0]) % 3
        nothing = torch.zeros((), requires_grad=True)
        return sum((Routed.loss(self, model, batch) for _ in range(calls)), nothing)


@pytest.mark.parametrize("task", [Heads, Chatty, Lazy])
def test_control_flow_in_the_loss(fit, configure, task):
    assert_as_unsharded(fit, configure, task())


def own_policy(model, mesh):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
    for block in model.blocks:
        fully_shard(block, mesh=mesh["shard"], mp_policy=policy)


@pytest.mark.parametrize("plan", [None, pytest.param(own_policy, marks=slow)])
def test_in_half_precision(fit, configure, plan):
    task = Routed(plan=plan, optimizer_name="SGD", lr=0.001)
    result = fit(task, 2, train=TRAIN | {"precision": "bf16"}, mesh=SHARDED)
    assert_matches(result, plain_loop(task, configure(train=TRAIN), accumulate=True), 3e-3)


@slow
def test_a_compiled_model(fit, configure):
    task = Routed(path=early_exit)
    result = fit(task, 2, train=TRAIN | {"compile": True}, mesh=SHARDED)
    assert_matches(result, plain_loop(task, configure(train=TRAIN), accumulate=True))


@slow
@pytest.mark.parametrize("shard", [2, 3])
def test_a_kill_keeps_the_bits(fit, shard):
    sections = {"train": TRAIN | {"steps": 8, "eval_every_steps": 2}, "mesh": {"shard": shard}}
    changes = {"path": repeats_in_any_order, "plan": prefetching}
    task = Routed(faults=[Fault(1, 3, "compute")], **changes)
    result = fit(
        task, (shard, 2 * shard), {2: settled(2 * shard), 6: settled(2 * shard)}, **sections
    )
    assert_same_bits(result, fit(Routed(**changes), shard, **sections))
    assert not events(result, "rollback")


def test_blocks_that_a_sibling_cannot_help_with_are_named(fit):
    class Freezing(Routed):
        def loss(self, model, batch):
            model.blocks[1].norm.requires_grad_(bool(batch[2][0] % 2))
            return super().loss(model, batch)

    with pytest.raises(TaskError, match=r"of blocks\.1 while .* blocks\.0.*frozen.*fully_shard"):
        fit(Freezing(path=alternating_experts), 2, train=TRAIN, mesh=SHARDED)


@slow
def test_a_plan_that_gathers_among_fewer_ranks_needs_equal_paths(fit, configure):
    def plan(model, mesh):
        for block in model.blocks:
            fully_shard(block, mesh=mesh["shard"], reshard_after_forward=2)

    def every_block(net, x, route):
        return nn.Sequential(*net.blocks)(x)

    assert_as_unsharded(fit, configure, Routed(path=every_block, plan=plan), shard=4)
    with pytest.raises(TaskError, match=r"blocks\.1 while .* blocks\.0.*group of their own"):
        assert_as_unsharded(fit, configure, Routed(path=alternating_experts, plan=plan), shard=4)
