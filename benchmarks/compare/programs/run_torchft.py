"""A torchft replica group of one worker. It runs in torchft's own environment."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
from torchft.checkpointing.pg_transport import PGTransport

from benchmarks.compare.programs.replica import Replica, pick_device
from benchmarks.compare.trial import Trial

HOST = "127.0.0.1"


def flatten_gradients(replica: Replica) -> torch.Tensor:
    parameters = list(replica.model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    flat = torch.zeros(sum(sizes), device=replica.device)
    for parameter, part in zip(parameters, flat.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    return flat


def main(trial: Trial, slot: int) -> None:
    replica = Replica(trial, pick_device(trial, slot))
    timeout = timedelta(seconds=3 if trial.faults else 60)
    store = dist.TCPStore(HOST, 0, is_master=True, wait_for_workers=False)
    group = (torchft.ProcessGroupNCCL if trial.gpu else torchft.ProcessGroupGloo)(timeout=timeout)
    manager = torchft.Manager(
        pg=group,
        load_state_dict=replica.load,
        state_dict=replica.state,
        min_replica_size=1,
        use_async_quorum=False,
        init_sync=False,
        timeout=timeout,
        rank=0,
        world_size=1,
        store_addr=HOST,
        store_port=store.port,
        hostname=HOST,
        replica_id=f"replica{slot}",
        checkpoint_transport=PGTransport(group, timeout, replica.device),
    )
    # One allreduce of a flat buffer: torchft's DDP wrapper searches the graph for unused
    # parameters in every step and waits for each bucket, so it overlaps nothing.
    gradient = flatten_gradients(replica)
    while manager.current_step() < trial.steps:
        manager.start_quorum()
        step = manager.current_step() + 1
        rank = manager.participating_rank()
        workers = manager.num_participants()
        gradient.zero_()
        replica.backward(step, rank, workers)
        manager.allreduce(gradient).wait()
        if manager.should_commit():
            replica.update()
            replica.record(step, rank, workers)
    manager.shutdown(wait=False)


if __name__ == "__main__":
    main(Trial.load(sys.argv[1]), int(os.environ["COMPARE_SLOT"]))
