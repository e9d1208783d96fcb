"""Part 2: two to four workers. The contract of tests/comm/test_groups.py runs with it."""

import subprocess
import sys

import pytest
import torch

from benchmarks import gpu as benchmark
from elastic import ElasticTrainer
from elastic.recipes import TextGPT
from tests.support.devices import CUDA
from tests.support.dying import dying
from tests.support.faults import Fault, Script, events, settled
from tests.support.flipping import flipping
from tests.support.reference import assert_matches, assert_same_bits, plain_loop
from tests.support.tasks import GATED, Noisy, Tokens

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]


@pytest.mark.timeout(180)
def test_the_demo():
    command = [sys.executable, "-m", "elastic", "demo", *([] if CUDA else ["--cpu"])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("kill -9") >= 2
    assert ("over NCCL" in done.stdout) == CUDA


def test_a_kill_among_four_in_fp16_with_an_offloaded_optimizer_keeps_the_bits(fit):
    train = GATED | {"precision": "fp16", "offload_optimizer": True}
    task = Noisy(faults=[Fault(0, 7, "reduce")])
    result = fit(task, (1, 4), {2: settled(4), 10: settled(4)}, train=train)
    assert not events(result, "rollback")
    assert_same_bits(result, fit(Noisy(), train=train))


def test_sums_in_host_memory_and_early_rounds_keep_the_bits_across_a_kill(fit):
    train = GATED | {"global_batch_size": 86}
    task = Noisy(faults=[Fault(1, 4, "compute", nth=3)])
    result = fit(task, (1, 3), {2: settled(3), 6: settled(3)}, train=train)
    assert not events(result, "rollback")
    assert_same_bits(result, fit(Noisy(), train=train))


def test_nccls_own_allreduce_matches_a_plain_loop(fit, configure):
    task, train = Tokens(optimizer_name="SGD"), GATED | {"deterministic": False}
    assert_matches(fit(task, 2, train=train), plain_loop(task, configure(train=train)), 1e-3)


@pytest.mark.parametrize("mesh", [{"shard": 2}, {"tensor": 2}], ids=["shard", "tensor"])
def test_a_mesh_is_rebuilt_after_a_kill(fit, configure, mesh):
    task = Tokens(optimizer_name="SGD", faults=[Fault(1, 3, "compute")])
    result = fit(task, (2, 4), {2: settled(4), 6: settled(4)}, train=GATED, mesh=mesh)
    assert not events(result, "rollback")
    assert not events(result, "eviction")
    assert_matches(result, plain_loop(task, configure(train=GATED)), 1e-3)


def test_a_lone_replica_goes_on_from_its_copies_in_memory(fit):
    sections = {"train": GATED, "mesh": {"shard": 2}}
    task = Tokens(faults=[Fault(1, 7, "compute")])
    result = fit(task, 2, checkpoint={"memory_every_steps": 3}, **sections)
    assert ["step 6 in memory" in event.message for event in events(result, "rollback")] == [True]
    assert_same_bits(result, fit(Tokens(), 2, **sections))


def test_a_worker_that_flips_a_bit_is_the_only_one_to_go(fit):
    task = flipping(Noisy, lambda worker, node: worker == 1, since=5)()
    result = fit(task, 3, train=GATED, faults={"verify_every_steps": 1})
    assert [event.worker for event in events(result, "eviction")] == [1]
    assert_same_bits(result, fit(Noisy(), train=GATED))


@pytest.mark.timeout(150)
def test_textgpt_on_ray_keeps_its_bits_through_a_kill_and_a_join(
    ray_cluster, configure, fit, scaling, text, record_property
):
    task = TextGPT(text, width=256 if CUDA else 32, context=512, max_eval_samples=4)
    train = GATED | {"steps": 10, "global_batch_size": 8, "precision": "bf16", "clip_norm": 1.0}
    config = configure((1, 3), train=train, scaling=scaling(3))
    script = Script({2: settled(3), 6: settled(3)})
    result = ElasticTrainer(dying(task, 0, after=4), config, [script]).fit()
    assert result.history["workers"].to_pylist()[3:7] == [3, 2, 2, 3]
    assert_same_bits(result, fit(task, train=train))
    stalls = {event.step: f"{event.seconds:.2f} s" for event in events(result, "stall")}
    record_property("stall at the kill", stalls[4])
    record_property("stall at the join", stalls[6])


@pytest.mark.timeout(150)
def test_figures_of_two_shards_against_one_worker(ray_cluster, tmp_path, record_property):
    whole, sharded = (benchmark.trainer(tmp_path, CUDA, True, shard) for shard in (1, 2))
    record_property("to one worker", sharded.against(whole))
    if torch.cuda.device_count() < 2:
        record_property("note", "the shards share a device, so their time means nothing")
    assert min(*whole, *sharded) > 0
