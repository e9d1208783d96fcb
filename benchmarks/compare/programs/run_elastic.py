"""The driver of an elastic run."""

import sys
from typing import Any

import torch
from torch import nn

from benchmarks.compare import network, workloads
from benchmarks.compare.journal import Writer
from benchmarks.compare.programs import join
from benchmarks.compare.programs.ray_nodes import ray_on_nodes
from benchmarks.compare.trial import CLIP_NORM, THREADS, Trial
from elastic import Callback, ElasticTrainer, Event, Task
from elastic.ray_backend.connect import embedded_ray


class Workload(Task):
    def __init__(self, trial: Trial) -> None:
        self.trial = trial

    def model(self) -> nn.Module:
        return workloads.build_model(self.trial)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return workloads.build_optimizer(model)

    def dataset(self) -> workloads.Samples:
        return workloads.Samples(self.trial)

    def loss(self, model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        if self.trial.note_passes and not self.progress.rehearsal:
            workloads.note_pass(self.trial, self.progress.step)
        return model(*batch)


class Recorder(Callback):
    def __init__(self, trial: Trial, journal: Writer) -> None:
        self._trial = trial
        self._journal = journal
        self._shrink = trial.late_join

    def on_step(self, record: dict[str, Any]) -> None:
        self._journal.step(record["step"], record["time"], record["workers"])
        if self._shrink:
            self._shrink = False
            self.trainer.scale(1)
            join.on_request(self._trial, lambda: self.trainer.scale(self._trial.workers))

    def on_event(self, event: Event) -> None:
        self._journal.note(event.kind, step=event.step, seconds=event.seconds)
        print(f"{event.time:.3f} {event.kind} at step {event.step}: {event.message}", flush=True)


def configuration(trial: Trial) -> dict[str, dict[str, Any]]:
    config: dict[str, dict[str, Any]] = {
        "run": {"name": "run", "storage_path": trial.folder},
        "train": {
            "steps": trial.steps,
            "global_batch_size": trial.global_batch,
            "micro_batch_size": trial.micro_batch,
            "clip_norm": CLIP_NORM,
            "shuffle": False,
            "deterministic": trial.deterministic,
        },
        "scaling": {
            "min_workers": 1 if trial.faults else trial.workers,
            "max_workers": trial.workers,
            "spares": trial.spares,
            "cpus_per_worker": THREADS,
            "use_gpu": trial.gpu,
            "shared_memory": not network.is_needed(
                trial
            ),  # its links stand for those between nodes
        },
        "checkpoint": {"every_steps": trial.checkpoint_every},
    }
    for dotted, value in trial.settings.items():
        section, _, key = dotted.partition(".")
        config.setdefault(section, {})[key] = value
    return config


def main(trial: Trial) -> None:
    journal = Writer(trial)
    config = configuration(trial)
    cpus = (trial.workers + config["scaling"]["spares"]) * THREADS
    with ray_on_nodes(trial) if trial.nodes else embedded_ray(cpus):
        journal.note("fit")
        result = ElasticTrainer(Workload(trial), config, callbacks=[Recorder(trial, journal)]).fit()
        journal.note("final", **workloads.summary(result.state_dict()))


if __name__ == "__main__":
    main(Trial.load(sys.argv[1]))
