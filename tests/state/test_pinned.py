"""Host memory for a GPU's state, against a stub of the CUDA runtime."""

import gc
import threading
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from elastic.protocol.phases import PhaseTracker
from elastic.rundir.storage import Folder
from elastic.state.pinned import HostBlock
from elastic.state.saving import Saver
from elastic.state.snapshot import Piece, Snapshot


@pytest.fixture
def runtime(monkeypatch):
    runtime = SimpleNamespace(pinned={}, threads=[], go=threading.Event())
    runtime.go.set()

    def register(address, size, flags):
        assert runtime.go.wait(20)
        runtime.threads.append(threading.current_thread().name)
        runtime.pinned[address] = size
        return 0

    runtime.cudaHostRegister, runtime.cudaHostUnregister = register, runtime.pinned.pop
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", lambda code: None)
    yield runtime
    gc.collect()


def test_a_block_keeps_layouts_pins_no_more_than_it_holds_and_lives_with_its_tensors(runtime):
    likes = [torch.ones(2**18 + 1), torch.ones(3, 5).T, torch.ones(0, 2), torch.tensor(True)]
    block = HostBlock(likes)
    block.pin()
    for tensor, like in zip(block.tensors, likes, strict=True):
        assert (tensor.dtype, tensor.stride()) == (like.dtype, like.stride())
        tensor.copy_(like)
    assert all(map(torch.equal, block.tensors, likes))
    assert sum(runtime.pinned.values()) == 2**20 + 4 * 64
    last = block.tensors[1]
    del block, tensor
    assert runtime.pinned
    del last
    assert not runtime.pinned


def test_a_checkpoint_pins_once_in_the_background_and_no_step_waits(runtime, monkeypatch, tmp_path):
    stream = SimpleNamespace(device=0, wait_stream=lambda _: None, synchronize=lambda: None)
    for name in ("Stream", "current_stream", "set_device", "set_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: stream)
    saver, weight = Saver(torch.device("cuda")), torch.zeros(2**18 + 16)
    snapshot = Snapshot({}, {"model/w": Piece(weight, tuple(weight.shape), (0,), True, True)})
    mesh = SimpleNamespace(device=None, size=1, position=0)
    runtime.go.clear()
    for step in (1, 2):
        weight.fill_(step)
        saver.start(snapshot, {}, Folder.at(tmp_path / str(step)), mesh, lambda *_: None)
        saver.wait_for_copy(PhaseTracker())
        runtime.go.set()
        assert saver.wait(20)
        assert torch.equal(load_file(tmp_path / str(step) / "model.safetensors")["w"], weight)
    assert (runtime.threads, list(runtime.pinned.values())) == (["elastic-saver"], [weight.nbytes])
