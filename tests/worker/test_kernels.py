"""Deterministic kernels, and what a device's faults are blamed on."""

import warnings

import pytest
import torch
from torch.nn import functional as F

from elastic import ClusterError, Loss, TaskError
from tests.support.faults import Fault, events, me, settled
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, GATED_MESH, Regression, Tokens

aten = torch.ops.aten
SEEN = []


def note_mode(*arguments, results, **_):
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    SEEN.append(torch.are_deterministic_algorithms_enabled() and not lenient)
    return (torch.zeros_like(arguments[1]),) * results


class Attends(Regression):
    """Stands in for the GPU's kernels, which are deterministic only if they see strict mode."""

    def setup(self, device):
        self.library = torch.library.Library("aten", "IMPL")
        for kind, results in (("flash", 3), ("efficient", 4)):
            name = f"_scaled_dot_product_{kind}_attention_backward"
            self.library.impl(name, lambda *a, n=results, **k: note_mode(*a, results=n), "CPU")

    def loss(self, model, batch):
        x = torch.ones(1, 1, 2, 8)
        SEEN.clear()
        aten._scaled_dot_product_flash_attention_backward(*[x] * 8, 2, 2, 0.0, True, x, x)
        aten._scaled_dot_product_efficient_attention_backward(*[x] * 9, 0.0, [True] * 4)
        metrics = {"strict": sum(SEEN), "cudnn": torch.backends.cuda.cudnn_sdp_enabled()}
        return Loss(super().loss(model, batch), metrics=metrics)


@pytest.mark.parametrize(("wanted", "strict", "cudnn"), [(True, 2, 0), (False, 0, 1)])
def test_attention_gets_strict_kernels(fit, wanted, strict, cudnn):
    metrics = fit(Attends(), train={"steps": 1, "deterministic_kernels": wanted}).metrics
    assert (metrics["strict"], metrics["cudnn"]) == (strict, cudnn)


class Lacking(Regression):
    def model(self):
        warnings.simplefilter("ignore")  # as many scripts do
        return super().model()

    def loss(self, model, batch):
        if self.progress.step >= 3:
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        if not self.progress.training:
            F.max_unpool1d(torch.ones(1, 1, 1), torch.zeros(1, 1, 1, dtype=torch.long), 2)
        return super().loss(model, batch)


def test_an_operation_without_one_is_named_once_and_training_goes_on(fit, undisturbed):
    task = Lacking(faults=[Fault(1, 5, "reduce")])
    result = fit(task, (1, 2), {2: settled(2), 8: settled(2)}, train=GATED)
    named = [event.message.split()[6].rstrip(",") for event in events(result, "warning")]
    assert sorted(named) == ["max_unpooling2d_forward_out", "put_"]
    assert_same_bits(result, undisturbed(Regression(), train=GATED))


ASSERT = "CUDA error: device-side assert triggered"


class Asserts(Tokens):
    said = ASSERT

    def loss(self, model, batch):
        def sticky():
            raise RuntimeError(ASSERT)

        if self.progress.step == 2 and me() % 2 == 0:
            torch.cuda.is_initialized, torch.cuda.current_stream = lambda: True, sticky
            raise RuntimeError(self.said)
        return super().loss(model, batch)


@pytest.mark.parametrize(
    ("said", "shard"),
    [
        (ASSERT, 1),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling cublasSgemm", 1),
        ("NCCL error in: ProcessGroupNCCL.cpp:3690, unhandled cuda error", 2),
    ],
    ids=["plain", "in-cublas", "in-nccl"],
)
def test_a_device_side_assert_is_the_tasks_and_costs_no_worker(fit, tmp_path, said, shard):
    with pytest.raises(TaskError, match="nearly always an index out of range"):
        fit(Asserts(said=said), 2, train=GATED, mesh={"shard": shard})
    assert "evicted" not in next(tmp_path.glob("*/events.jsonl")).read_text()


def test_a_context_that_a_dead_siblings_garbage_broke_costs_only_that_process(fit, undisturbed):
    class Poisoned(Tokens):
        def model(self):
            from elastic.comm.mesh import Mesh

            def close(mesh):
                raise RuntimeError(ASSERT)

            if me() == 0:
                Mesh.close = close
            return super().model()

    sections = {"train": GATED_MESH, "mesh": {"shard": 2}}
    result = fit(Poisoned(faults=[Fault(1, 3, "compute")]), 2, **sections)
    assert [event.worker for event in events(result, "eviction")] == [0]
    assert_same_bits(result, undisturbed(Tokens(), 2, **sections))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that finds no GPU")
def test_a_gpu_that_torch_cannot_use_is_named(fit):
    with pytest.raises(ClusterError, match=r"cannot use one there.*scaling.use_gpu"):
        fit(Regression(), cluster={"gpus": 1})
