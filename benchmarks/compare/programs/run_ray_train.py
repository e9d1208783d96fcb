"""The driver of a Ray Train run."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray.train
from ray.cluster_utils import Cluster
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from benchmarks.compare.journal import Writer
from benchmarks.compare.programs import join
from benchmarks.compare.programs.replica import Replica
from benchmarks.compare.trial import THREADS, Trial
from elastic.ray_backend.connect import embedded_ray


def train(config: dict[str, str]) -> None:
    trial = Trial.load(config["folder"])
    context = ray.train.get_context()
    rank = context.get_world_rank()
    workers = context.get_world_size()
    replica = Replica(trial, get_device())
    done = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            done = replica.restore(f"{folder}/state.pt")
    replica.wrap_in_ddp()
    for step in range(done + 1, trial.steps + 1):
        replica.train_step(step, rank, workers)
        # report() waits for the controller's poll, so it is called only with a checkpoint.
        if replica.checkpoint_due(step):
            ray.train.report(
                {},
                save(replica, step) if rank == 0 else None,
                checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
            )


def save(replica: Replica, step: int) -> ray.train.Checkpoint:
    """Save straight into the run's storage, which spares Ray Train a copy."""
    folder = tempfile.mkdtemp(dir=replica.trial.path("run"))
    replica.save(str(Path(folder, "state.pt")), step)
    return ray.train.Checkpoint.from_directory(folder)


@contextmanager
def growing_cluster(trial: Trial) -> Iterator[None]:
    """Ray Train grows only when its cluster does, so each worker gets a node of its own."""
    cluster = Cluster(shutdown_at_exit=False)  # exit hooks cannot be set from a side thread
    devices = iter(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(","))

    def add_node() -> None:
        if trial.gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = next(devices)
        cluster.add_node(
            num_cpus=THREADS, num_gpus=int(trial.gpu), resources={"TPU": 0}, include_dashboard=False
        )

    try:
        add_node()
        cluster.connect()
        join.on_request(trial, add_node)
        yield
    finally:
        ray.shutdown()
        cluster.shutdown()


def main(trial: Trial) -> None:
    cpus = (trial.workers + trial.spares) * THREADS
    with growing_cluster(trial) if trial.late_join else embedded_ray(cpus):
        Writer(trial).note("fit")
        TorchTrainer(
            train,
            train_loop_config={"folder": trial.folder},
            torch_config=TorchConfig(timeout_s=trial.collective_timeout_s),
            scaling_config=ray.train.ScalingConfig(
                num_workers=(1, trial.workers) if trial.faults else trial.workers,
                use_gpu=trial.gpu,
                resources_per_worker={"CPU": THREADS, **({"GPU": 1} if trial.gpu else {})},
                elastic_resize_monitor_interval_s=1,
            ),
            run_config=ray.train.RunConfig(
                name="run",
                storage_path=trial.folder,
                failure_config=ray.train.FailureConfig(max_failures=100 if trial.faults else 0),
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
            ),
        ).fit()


if __name__ == "__main__":
    main(Trial.load(sys.argv[1]))
