"""Part 1: one worker."""

import pytest
import torch

from benchmarks import gpu as benchmark
from elastic import Loss
from elastic.recipes import TextGPT
from elastic.state.pinned import HostBlock
from elastic.step import precision
from tests.support.devices import CUDA
from tests.support.faults import events
from tests.support.hiding import Cooling
from tests.support.reference import assert_matches, assert_same_bits, plain_loop
from tests.support.tasks import GATED, Noisy, Regression

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]


class Scaled(Regression):
    """Under a loss scale at which no step overflows."""

    optimizer_name = "SGD"

    def setup(self, device):
        precision.INITIAL_SCALE = 256.0

    def loss(self, model, batch):
        return Loss(super().loss(model, batch), metrics={"on_gpu": batch[0].is_cuda})


@pytest.mark.parametrize("offload", [False, True], ids=["on-device", "offloaded"])
@pytest.mark.parametrize(("kind", "tolerance"), [("fp32", 1e-4), ("bf16", 2e-2), ("fp16", 3e-3)])
def test_each_precision_matches_a_plain_loop(fit, configure, monkeypatch, kind, tolerance, offload):
    monkeypatch.setattr(precision, "INITIAL_SCALE", precision.INITIAL_SCALE)
    train = {"steps": 4, "precision": kind, "clip_norm": 0.5, "offload_optimizer": offload}
    result = fit(Scaled(), train=train)
    assert result.metrics["on_gpu"] == CUDA
    assert_matches(result, plain_loop(Scaled(), configure(train=train)), tolerance)


@pytest.mark.parametrize("offload", [False, True], ids=["on-device", "offloaded"])
def test_a_resume_keeps_the_bits(fit, offload):
    train = GATED | {"precision": "bf16", "offload_optimizer": offload}
    for steps in (6, 12):  # all but a process's first checkpoint go through pinned memory
        sections = {"run": {"name": "resumed"}, "checkpoint": {"every_steps": 2}}
        result = fit(Noisy(), train=train | {"steps": steps}, **sections)
    assert [event.step for event in events(result, "resume")] == [6]
    assert_same_bits(result, fit(Noisy(), train=train))


def test_a_block_of_host_memory_is_pinned_and_takes_a_copy():
    source = torch.arange(1000.0, device="cuda" if CUDA else "cpu")
    block = HostBlock([source[:7], source])
    if CUDA:
        block.pin()
    assert [tensor.is_pinned() for tensor in block.tensors] == [CUDA, CUDA]
    assert block.tensors[1].copy_(source).tolist() == source.tolist()


@pytest.mark.parametrize("kind", ["fp32", "bf16"])  # memory-efficient attention, and flash
def test_textgpt_gives_the_same_bits_twice(fit, text, kind):
    task = TextGPT(text, width=256 if CUDA else 32, context=512, max_eval_samples=4)
    train = {"steps": 8 if CUDA else 2, "global_batch_size": 4, "micro_batch_size": 2}
    first, second = (fit(task, train=train | {"precision": kind}) for _ in range(2))
    assert events(first, "warning") == []
    assert_same_bits(first, second)


def test_an_operation_without_a_deterministic_kernel_is_named(fit):
    class Putting(Regression):
        def loss(self, model, batch):
            x = batch[0].clone()
            x.put_(torch.zeros(1, dtype=torch.long, device=x.device), x.new_ones(1))
            return super().loss(model, (x, batch[1]))

    (warning,) = events(fit(Putting()), "warning")
    assert "no deterministic kernel for put_" in warning.message


def test_hidden_state_is_named_and_rehearsals_change_no_bit(fit):
    (warning,) = events(fit(Cooling()), "warning")
    assert "Hidden state" in warning.message

    searched = fit(Noisy(), faults={"audit_every_steps": 1})
    assert events(searched, "warning") == []
    assert_same_bits(searched, fit(Noisy()))


@pytest.mark.timeout(120)
@pytest.mark.parametrize("strict", [True, False], ids=["strict", "lenient"])
def test_figures_against_a_plain_loop(ray_cluster, tmp_path, record_property, strict):
    ours = benchmark.trainer(tmp_path, CUDA, strict)
    plain = benchmark.plain_loop(tmp_path, CUDA, strict)
    record_property("to a plain loop", ours.against(plain))
    assert min(*ours, *plain) > 0
