"""Committed buffers in one process: what is noticed, what is copied, and what is sent."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from elastic.comm.shards import as_bytes
from elastic.state.buffers import LARGE, QUIET_STEPS, Buffers
from elastic.state.patches import BLOCK, Rewrite
from elastic.state.readback import Readback, unpack

CPU = torch.device("cpu")
ROWS = 301
"""Of 1,000 bytes, so that rows straddle blocks, and the last block is not whole."""


@pytest.fixture(autouse=True)
def _watching_small_banks(monkeypatch):
    monkeypatch.setattr("elastic.state.buffers.WATCHED", LARGE)


def holder(bank=None):
    model = nn.Module()
    values = torch.randn(ROWS, 250, generator=torch.Generator().manual_seed(0))
    model.register_buffer("bank", values if bank is None else bank)
    return model


def step(buffers, write=lambda: None, peers=()):
    """One micro-batch and its commit. Returns the bytes that a peer is sent."""
    write()
    draft = buffers.copy()
    buffers.restore()
    readback = Readback(draft.to_read(), CPU)
    changes = draft.changes(readback)
    patches = draft.patches(readback)
    assert [patch.nbytes for patch in patches] == [len(data) for data in patches.values()]
    for peer in peers:
        peer.apply(changes, [(patch, data.clone()) for patch, data in patches.items()])
    buffers.apply(changes, patches.items())
    return sum(map(len, patches.values())) + sum(len(data) for _, data in changes.values())


def watched(model):
    buffers = Buffers(model)
    for _ in range(QUIET_STEPS):
        step(buffers)
    buffers.restore()
    return buffers


class LargeOperations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        if not func.is_view and any(each.nbytes >= LARGE for each in tensors):
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def test_a_buffer_that_is_only_read_costs_nothing():
    model = holder()
    address = model.bank.data_ptr()
    buffers = watched(model)
    with LargeOperations() as seen:
        sent = step(buffers, lambda: model.bank @ torch.ones(250))
        buffers.commit()
    assert (sent, seen.names) == (0, ["mv"])
    assert model.bank.data_ptr() == address


def test_four_written_rows_cost_one_comparison_one_copy_and_their_blocks():
    model = holder()
    buffers = watched(model)
    with LargeOperations() as seen:
        sent = step(buffers, lambda: model.bank[8:12].add_(1))
    cheap = {"index", "index_copy_", "_lazy_clone"}
    assert [name for name in seen.names if name not in cheap] == ["ne", "_foreach_copy_"]
    assert 4000 < sent < 3 * BLOCK


WRITES = {
    "rows": lambda m: m.bank[5:9].add_(1),
    "the last element": lambda m: m.bank[-1, -1].add_(1),
    "all": lambda m: m.bank.mul_(2),
    "NaN": lambda m: m.bank[7].fill_(torch.nan),
    "through data": lambda m: m.bank.data[3].zero_(),
    "through numpy": lambda m: m.bank.numpy()[3].fill(2),
    "through DLPack": lambda m: torch.from_dlpack(m.bank)[3].fill_(2),
    "by BatchNorm": lambda m: F.batch_norm(torch.eye(250), m.bank[0], m.bank[1], training=True),
    "assigned": lambda m: setattr(m, "bank", m.bank.roll(1, 0)),
    "data assigned": lambda m: setattr(m.bank, "data", m.bank + 1),
    "from a graph": lambda m: m.bank[2].copy_(torch.ones(250, requires_grad=True) * 2),
    "grown": lambda m: setattr(m, "bank", torch.cat([m.bank, m.bank[:1]])),
    "shrunk": lambda m: setattr(m, "bank", m.bank[:2]),
    "transposed": lambda m: m.bank.t_(),
    "another dtype": lambda m: setattr(m, "bank", m.bank.view(torch.int32)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_every_kind_of_write_is_undone_and_then_committed_everywhere(write):
    plain, model, peer = holder(), holder(), holder()
    buffers, peers = watched(model), [watched(peer)]

    def assert_as_plain():
        for each in (model, peer):
            assert (each.bank.dtype, each.bank.stride()) == (plain.bank.dtype, plain.bank.stride())
            assert torch.equal(as_bytes(each.bank), as_bytes(plain.bank))

    write(model)
    buffers.restore()
    assert_as_plain()
    for _ in range(2):
        write(plain)
        step(buffers, lambda: write(model), peers)
        assert_as_plain()


def test_a_write_between_steps_is_committed():
    model = holder()
    buffers = watched(model)
    model.bank.data[0] = 7
    buffers.commit()
    model.bank.zero_()
    buffers.restore()
    assert model.bank[0].eq(7).all()


def test_an_optimizer_s_write_is_committed_however_old_the_worker_is():
    model = holder(torch.zeros(ROWS, 250))
    buffers = Buffers(model)
    for steps in range(1, QUIET_STEPS + 3):
        buffers.restore()
        model.bank.add_(1)
        buffers.apply({})
        buffers.commit()
        assert model.bank.eq(steps).all()


@pytest.mark.parametrize(("in_loss", "in_optimizer"), [("count", "bank"), ("bank", "count")])
def test_a_step_that_changes_one_buffer_puts_the_others_back(in_loss, in_optimizer):
    model = holder(torch.zeros(ROWS, 250))
    model.register_buffer("count", torch.zeros(2))
    buffers = watched(model)
    getattr(model, in_loss)[0] += 1
    draft = buffers.copy()
    buffers.restore()
    getattr(model, in_optimizer).add_(1)
    readback = Readback(draft.to_read(), CPU)
    buffers.apply(draft.changes(readback), draft.patches(readback).items())
    assert getattr(model, in_loss).any()
    assert not getattr(model, in_optimizer).any()


def test_a_buffer_that_shares_memory_with_numpy_is_never_trusted():
    model = holder()
    array = model.bank.numpy()
    assert step(watched(model), lambda: array[0].fill(1))
    array = np.zeros((ROWS, 250))
    assert step(watched(holder(torch.from_numpy(array))), lambda: array[0].fill(1))


def test_zeros_that_only_change_their_sign_are_no_change():
    model = holder(torch.zeros(ROWS, 250))
    buffers = watched(model)
    assert step(buffers, lambda: model.bank[0].neg_()) == step(buffers, model.bank.neg_) == 0


class NotOnCpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu = False


@pytest.mark.parametrize("rows", [0, 4, ROWS])
def test_a_gpu_makes_the_same_patch_later(rows):
    kept = holder().bank
    live = kept.clone()
    live[:rows] += 1
    rewrites = [Rewrite(0, live, kept), Rewrite(0, live.as_subclass(NotOnCpu), kept)]
    live.zero_()
    at_once, later = (each.patch(Readback([], CPU)) for each in rewrites)
    assert (at_once is None) == (later is None) == (rows == 0)
    if rows:
        assert at_once[0] == later[0]
        assert torch.equal(at_once[1], later[1])


def test_tensors_of_any_dtype_cross_as_one():
    class Accelerator:
        type = "other"

        def __eq__(self, other):
            return other == CPU

    tensors = [
        torch.tensor([True, False, True]),
        torch.tensor(1.5, dtype=torch.float64),
        torch.arange(3.0).bfloat16(),
        torch.empty(0, 2),
        torch.arange(6).view(2, 3).t(),
        torch.tensor([1 + 2j], dtype=torch.complex128),
    ]
    readback = Readback([*tensors, 2.0, None], Accelerator())
    copies = [readback.of(each) for each in tensors]
    assert not any(copy is each for copy, each in zip(copies, tensors, strict=True))
    packed = [(each.dtype, each.shape, bytes(as_bytes(each).tolist())) for each in copies]
    torch.testing.assert_close(unpack(packed, CPU), tensors, rtol=0, atol=0)
