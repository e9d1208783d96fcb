"""`elastic.clip_grad_norm_` in anybody's loop."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from elastic import clip_grad_norm_
from elastic.comm.mesh import Mesh
from elastic.step.clip import chunk_norm, chunk_norms, read_norm, scale_and_clamp
from tests.support.ranks import on_ranks

ORDERS = [1.0, 2.0, 3.0, math.inf]


def mixed_parameters(mesh, rank):
    """(parameter, its whole gradient) in every layout."""
    torch.manual_seed(0)
    row, column = mesh["tensor"], mesh["shard"]
    pairs = []

    def add(shape, where=None, placements=None, gradient=None):
        whole = torch.randn(shape)
        spread = distribute_tensor(whole.clone(), where, placements) if where else whole.clone()
        parameter = nn.Parameter(torch.zeros_like(spread))
        parameter.grad = gradient(whole) if gradient else spread
        pairs.append((parameter, whole))
        return parameter

    add((7,))
    add((4, 3), row, [Replicate()])
    add((5, 3), column, [Shard(0)])  # uneven
    add((1, 3), row, [Shard(0)])  # empty on one rank
    add((4, 6), mesh, [Shard(0), Shard(1)])
    add((3, 2), mesh, [Replicate(), Shard(0)])
    share = 0.25 + 0.5 * (rank % 2)
    add((6,), row, [Replicate()], lambda whole: DTensor.from_local(whole * share, row, [Partial()]))
    # Ranks without a gradient: one's part of a sum is nothing, another's shard is zero.
    partial = add(
        (6,), row, [Replicate()], lambda w: DTensor.from_local(w.clone(), row, [Partial()])
    )
    sharded = add((4,), row, [Shard(0)])
    pairs[-1][1][2:] = 0
    if rank % 2:
        partial.grad = sharded.grad = None
    layer = fully_shard(parallelize_module(nn.Linear(3, 6), row, ColwiseParallel()), mesh=column)
    assert not layer.weight.placements[0].is_shard()  # strided
    layer.weight.grad = layer.weight.detach().clone()
    return [*pairs, (layer.weight, layer.weight.grad.full_tensor())]


def test_each_element_counts_once_on_any_mix_of_meshes():
    def work(rank, rendezvous):
        mesh = Mesh(rendezvous, rank, 2, 2, torch.device("cpu"))
        mesh.connect()
        norms = []
        for order in ORDERS:
            pairs = mixed_parameters(mesh.device_mesh, rank)
            expected = torch.cat([whole.flatten() for _, whole in pairs]).norm(order)
            norms.append(clip_grad_norm_((p for p, _ in pairs), 0.5, order).item())
            assert norms[-1] == pytest.approx(expected.item(), rel=1e-6)
            for parameter, whole in pairs[:7] + pairs[9:]:
                gradient = parameter.grad
                gradient = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
                torch.testing.assert_close(gradient, whole * 0.5 / expected)
        pairs = mixed_parameters(mesh.device_mesh, rank)
        if rank == 3:
            pairs[4][0].grad.to_local()[0, 0] = math.nan
        assert clip_grad_norm_([p for p, _ in pairs], 1.0, math.inf).isnan()
        return norms

    first, *others = on_ranks(4, work)
    assert others == [first] * 3


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("max_norm", [0.1, 1e6])
def test_it_is_a_drop_in_for_torchs(order, max_norm):
    models = [nn.Linear(300, 256) for _ in range(2)]
    for model in models:
        torch.manual_seed(0)
        model.weight.grad = torch.randn(256, 300)
    ours = clip_grad_norm_(models[0].parameters(), max_norm, order)
    theirs = nn.utils.clip_grad_norm_(models[1].parameters(), max_norm, order)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    torch.testing.assert_close(models[0].weight.grad, models[1].weight.grad, rtol=1e-4, atol=0)


def test_a_norm_that_is_not_finite_can_raise():
    parameter = nn.Parameter(torch.zeros(2))
    assert clip_grad_norm_(parameter, 1.0) == 0
    parameter.grad = torch.tensor([1.0, math.inf])
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(parameter, 1.0, error_if_nonfinite=True)


def test_large_finite_gradients_are_no_overflow():
    chunk = torch.full((256,), 1e30)
    assert read_norm(chunk_norm(chunk, 2), chunk, 2) == pytest.approx(16e30)


@pytest.mark.parametrize("order", [1.0, 2.0, 3.5, float("inf")])
def test_batched_work_on_chunks_has_the_bits_of_work_on_each(order):
    kinds = [(256 * 99, torch.float32), (512, torch.float64), (256, torch.complex64), (7, None)]
    chunks = [torch.randn(length, dtype=dtype) for length, dtype in [*kinds, (0, None)]]
    assert chunk_norms(chunks, order) == [chunk_norm(chunk, order) for chunk in chunks]
    real = [chunk for chunk in chunks if not chunk.is_complex()]
    expected = [(chunk * 0.3).clamp(-0.7, 0.7) for chunk in real]
    scale_and_clamp(real, 0.3, 0.7)
    assert all(map(torch.equal, real, expected))
