"""A torchft replica group of one worker. It runs in torchft's own environment."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
from torchft.checkpointing.pg_transport import PGTransport

from benchmarks.compare import network
from benchmarks.compare.programs import join
from benchmarks.compare.programs.replica import Replica, pick_device
from benchmarks.compare.trial import Trial


def flatten_gradients(replica: Replica) -> torch.Tensor:
    parameters = list(replica.model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    flat = torch.zeros(sum(sizes), device=replica.device)
    for parameter, part in zip(parameters, flat.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    return flat


def main(trial: Trial, slot: int) -> None:
    replica = Replica(trial, pick_device(trial, slot))
    # One allreduce of a flat buffer: torchft's DDP wrapper searches the graph for unused
    # parameters in every step and waits for each bucket, so it overlaps nothing.
    gradient = flatten_gradients(replica)
    join.stand_by(trial, slot)
    host = network.address(trial, slot + 1)
    timeout = timedelta(seconds=trial.collective_timeout_s)
    store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    group = (torchft.ProcessGroupNCCL if trial.gpu else torchft.ProcessGroupGloo)(timeout=timeout)
    manager = torchft.Manager(
        pg=group,
        load_state_dict=replica.load,
        state_dict=replica.state,
        min_replica_size=1,
        use_async_quorum=trial.async_quorum,
        init_sync=False,
        timeout=timeout,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        hostname=host,
        replica_id=f"replica{slot}",
        checkpoint_transport=PGTransport(group, timeout, replica.device),
    )
    rank = 0
    workers = 1
    while manager.current_step() < trial.steps:
        manager.start_quorum()
        if not trial.async_quorum:
            rank = manager.participating_rank()
            workers = manager.num_participants()
        gradient.zero_()
        replica.backward(manager.current_step() + 1, rank, workers)
        manager.allreduce(gradient).wait()
        if manager.should_commit():
            if trial.async_quorum:
                # Asking before the compute would wait for the quorum, so a step is split as the
                # last one's group was.
                rank = group.parent.rank()
                workers = group.size()
            replica.update()
            replica.record(manager.current_step(), rank, workers)
    manager.shutdown(wait=False)


if __name__ == "__main__":
    main(Trial.load(sys.argv[1]), int(os.environ["COMPARE_SLOT"]))
