"""Part 3: aborts, and faults on the device."""

import threading
import time
from dataclasses import replace

import psutil
import pytest
import torch

from elastic import TaskError
from elastic.comm.gather import gather
from elastic.comm.gloo import GlooGroup
from elastic.comm.group import GroupBroken
from elastic.step.reduce.overlap import OverlapThread
from tests.support.devices import nccl_group
from tests.support.faults import Fault, events, freeze, settled, until
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Noisy, Tokens

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]


def test_a_frozen_peer_with_200_buckets_posted_frees_the_survivor(record_property):
    def work(rank, rendezvous):
        control = GlooGroup(rendezvous, "control", rank, 2)
        control.connect()
        group, device = nccl_group(rendezvous, rank, 2)
        group.connect()
        group.link([1 - rank], [1 - rank])
        peer = psutil.Process(gather(control, psutil.Process().pid)[1])
        if rank == 1:
            freeze()
        until(lambda: peer.status() == psutil.STATUS_STOPPED)
        overlap, (out, into) = OverlapThread(device), torch.ones(2, 4 << 20, device=device)

        out.add_(into).sum().item()  # loading a kernel would wait for the stuck one

        def bucket():
            for _ in range(2):  # to the owners, and back
                group.exchange([(1, out)], [(1, into)])
                for _ in range(8):
                    out.add_(into)

        aborted_at = time.monotonic() + 3
        threading.Timer(3, group.abort).start()
        with pytest.raises(GroupBroken, match="aborted"):
            for _ in range(200):
                overlap.submit(bucket)
            overlap.finish()
            group.confirm()
        group.close()
        overlap.discard()
        return out.fill_(2)[:5].sum().item(), time.monotonic() - aborted_at

    ((total, seconds),) = on_ranks(2, work, absent=[1], timeout_s=80)
    record_property("freed after", f"{seconds:.2f} s")
    assert total == 10
    assert 0 <= seconds < 10


@pytest.mark.timeout(180)
def test_30_rebuilds_leave_memory_and_threads_flat(record_property):
    def work(rank, rendezvous):
        control, marks = GlooGroup(rendezvous, "control", rank, 2), []
        control.connect()
        for generation in range(30):
            group, device = nccl_group(replace(rendezvous, prefix=str(generation)), rank, 2)
            group.connect()
            group.link([1 - rank], [1 - rank])
            out, into = torch.full((2, 1 << 20), float(generation + rank), device=device)
            group.exchange([(1 - rank, out)], [(1 - rank, into)])
            group.confirm()
            assert into[-1].item() == generation + 1 - rank
            gather(control, None)
            group.close()
            del group
            if generation in (4, 29):
                time.sleep(1)  # the backend's threads end on their own
                gather(control, None)
                free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
                marks.append((-free / 2**20, psutil.Process().num_threads()))
                gather(control, None)
        return [last - first for first, last in zip(*marks, strict=True)]

    mib, threads = map(max, zip(*on_ranks(2, work, timeout_s=170), strict=True))
    record_property("growth over 25 rebuilds", f"{mib:.0f} MiB on the GPU, {threads} threads")
    assert mib <= 64
    assert threads <= 2


@pytest.mark.parametrize("shard", [1, 2], ids=["peer", "sibling"])
def test_a_frozen_worker_is_evicted_alone_and_the_bits_stay(fit, shard):
    task = Noisy(faults=[Fault(1, 3, "compute", freeze)])
    sections = {"train": GATED | {"precision": "bf16"}, "mesh": {"shard": shard}}
    script, faults = {2: settled(2 * shard)}, {"silence_timeout_s": 8}
    result = fit(task, (shard, 2 * shard), script, faults=faults, **sections)
    assert [event.worker for event in events(result, "eviction")] == [1]
    assert_same_bits(result, fit(Noisy(), shard, **sections))


@pytest.mark.parametrize("shard", [1, 2], ids=["replicas", "mesh"])
def test_a_label_out_of_range_is_the_tasks_error(fit, tmp_path, shard):
    class Mislabelled(Tokens):
        def loss(self, model, batch):
            labels = batch[1].where(batch[1] < 0, batch[1] + 99 * (self.progress.step == 3))
            return super().loss(model, (batch[0], labels))

    with pytest.raises(TaskError, match=r"an index out of range|Target \d+ is out of bounds"):
        fit(Mislabelled(), 2, train=GATED, mesh={"shard": shard})
    log = next(tmp_path.glob("*/events.jsonl")).read_text()
    assert "evicted" not in log
    assert "died" not in log
