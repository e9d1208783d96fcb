"""Whole runs on CUDA and NCCL."""

import pytest
import torch

from tests.support.faults import Fault, events, settled
from tests.support.reference import assert_matches, assert_same_bits, plain_loop
from tests.support.tasks import GATED, Noisy, Tokens

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices"),
]
TWO = {"gpus": 2, "capacity": 2}


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_kill_in_mid_reduction_keeps_the_bits(fit, precision, offload):
    train = GATED | {"precision": precision, "offload_optimizer": offload}
    task = Noisy(faults=[Fault(0, 3, "reduce")])
    result = fit(task, (1, 2), {2: settled(2), 6: settled(2)}, TWO, train=train)
    assert not events(result, "rollback")
    assert_same_bits(result, fit(Noisy(), 1, cluster=TWO, train=train))


@pytest.mark.parametrize("mesh", [{"shard": 2}, {"tensor": 2}], ids=str)
def test_a_mesh_is_rebuilt_after_a_kill(fit, configure, mesh):
    task = Tokens(optimizer_name="SGD", faults=[Fault(1, 3, "compute")])
    result = fit(task, 2, cluster=TWO, train=GATED, mesh=mesh)
    assert_matches(result, plain_loop(task, configure(train=GATED)), 1e-3)
