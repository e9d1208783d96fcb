"""The demo's two runs of a small GPT: one with workers killed, and one undisturbed."""

import contextlib
import hashlib
import os
import signal
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from elastic import Callback, ClusterError, ElasticTrainer, Result
from elastic.recipes import TextGPT
from elastic.report.progress import ProgressDisplay
from elastic.report.text import count, duration

WORKERS = 3
STEPS = 200
_EVAL_EVERY = 50
_STEPS_BETWEEN_KILLS = 10
_PATIENCE_S = 120


class Saboteur(Callback):
    """Once all workers train, kills the oldest again and again until one is left."""

    def __init__(self) -> None:
        self.kills = 0
        self.steps_seen = 0
        self.was_alone = False
        self.regrew = False
        self._next_kill: int | None = None

    def on_step(self, record: dict[str, Any]) -> None:
        self.steps_seen += 1
        step = record["step"]
        workers = record["workers"]
        if self._next_kill is None and workers == WORKERS:
            self._next_kill = step + 2 * _STEPS_BETWEEN_KILLS
        self.was_alone |= self.kills > 0 and workers == 1
        self.regrew |= self.was_alone and workers == WORKERS
        if self._next_kill and step >= self._next_kill and not self.was_alone:
            self._kill_oldest()
        elif step == STEPS - _EVAL_EVERY or (step == _EVAL_EVERY and not self._next_kill):
            self._let_newcomers_catch_up()

    def _kill_oldest(self) -> None:
        status = self.trainer.status()
        members = [worker for worker in status.workers if worker.state == "training"]
        if len(members) > 1:
            oldest = min(members, key=lambda worker: worker.id)
            print(f"kill -9 {oldest.pid}  (worker {oldest.id})", flush=True)
            with contextlib.suppress(ProcessLookupError):
                os.kill(oldest.pid, signal.SIGKILL)
                self.kills += 1
            self._next_kill = status.step + _STEPS_BETWEEN_KILLS

    def _let_newcomers_catch_up(self) -> None:
        """Hold training at an evaluation until new workers have started.

        The run is so short that it could otherwise end while they import torch.
        """
        deadline = time.monotonic() + _PATIENCE_S
        while any(w.state in ("pending", "starting") for w in self.trainer.status().workers):
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"New workers have not started in {_PATIENCE_S} s. "
                    "Try the demo again when the machine is less busy."
                )
            time.sleep(0.05)


def demo(cpu: bool = False) -> bool:
    """Train twice, on a GPU if there is one, and return whether the weights are equal."""
    use_gpu = not cpu and torch.cuda.is_available() and torch.distributed.is_nccl_available()
    device = f"one {torch.cuda.get_device_name()}, over NCCL" if use_gpu else "the CPU"
    saboteur = Saboteur()
    # Not under TMPDIR, which can be too long a path for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="elastic-", dir="/tmp") as folder:
        # Use an embedded Ray, since the process ids that get killed must be this machine's.
        os.environ.pop("RAY_ADDRESS", None)
        os.environ.update(RAY_TMPDIR=folder, TORCHINDUCTOR_CACHE_DIR=folder)
        text = write_text(Path(folder))
        print(f"A small GPT learns {text.stat().st_size // 1000} kB of Python's documentation.")
        print(f"The workers share {device}.")
        print(f"\nRun 1: {WORKERS} workers, killed down to one, and replaced.", flush=True)
        disturbed = _train(text, "disturbed", WORKERS, use_gpu, [saboteur])
        print("\nRun 2: one worker, undisturbed.", flush=True)
        calm = _train(text, "undisturbed", 1, use_gpu, [])
        digests = [_sha256(result) for result in (disturbed, calm)]

    losses = disturbed.history["loss"].to_pylist()
    stalls = [duration(event.seconds or 0) for event in disturbed.events if event.kind == "stall"]
    print(f"\nRan on:      {device}")
    print(f"Loss:        {losses[0]:.4f} -> {losses[-1]:.4f} in {count(len(losses), 'step')}")
    print(f"Killed:      {count(saboteur.kills, 'worker')}")
    print(f"Stalls:      {', '.join(stalls) or 'none'}")
    print(f"Steps lost:  {saboteur.steps_seen - len(losses)}")
    print(f"SHA-256 of the weights\n  disturbed    {digests[0]}\n  undisturbed  {digests[1]}")
    if not saboteur.regrew:
        print(f"The run ended before it had gone down to one worker and back to {WORKERS}.")
    equal = digests[0] == digests[1]
    print("The weights are equal, bit for bit." if equal else "The weights DIFFER.")
    return equal


def write_text(folder: Path) -> Path:
    """Write Python's own documentation into `folder`, as real text that needs no download."""
    path = folder / "python-docs.txt"
    path.write_text("\n".join(topics[name] for name in sorted(topics)), encoding="utf-8")
    return path


def _train(text: Path, name: str, workers: int, use_gpu: bool, callbacks: list[Callback]) -> Result:
    config = {
        "run": {"name": name, "storage_path": str(text.parent)},
        "train": {
            "steps": STEPS,
            "global_batch_size": 16,
            "micro_batch_size": 4,
            "clip_norm": 1.0,
            "eval_every_steps": _EVAL_EVERY,
        },
        "scaling": {
            "max_workers": workers,
            "use_gpu": use_gpu,
            "gpus_per_worker": 1 / (WORKERS + 1),
        },
        "control": {"enabled": False},
    }
    with ProgressDisplay() as display:
        task = TextGPT(text, max_eval_samples=32)
        result = ElasticTrainer(task, config, callbacks=[display, *callbacks]).fit()
    return result


def _sha256(result: Result) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(result.state_dict().items()):
        digest.update(name.encode() + tensor.numpy().tobytes())
    return digest.hexdigest()
