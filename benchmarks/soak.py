"""Inject seeded random faults into a real run; check that its bits hold and that nothing leaks.

    python -m benchmarks.soak --seeds 0 1 2 3 4

Even seeds use shared memory between the workers, odd ones Gloo alone.
`--without-ray` hosts the workers in forked processes, which start at once, and loses the
coordinator's state without a process to kill. It gets through the faults several times faster.
"""

import argparse
import contextlib
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from elastic import ConfigError, ElasticTrainer
from elastic.ray_backend.connect import embedded_ray
from tests.support.faults import members, until
from tests.support.local import LocalTrainer
from tests.support.reference import bits
from tests.support.tasks import Noisy

MOST = 3
SILENCE_S = 3.0
KINDS = {"kill": 5, "pause": 3, "freeze": 1, "resize": 6, "coordinator": 3, "drain": 1}
ALLOWED_GROWTH = {"descriptors": 12, "threads": 12, "MiB": 40}


class Paced(Noisy):
    """Big enough for a kill to land half-way through a message, and slow enough to be hit."""

    width = 700
    pace_s = 0.004

    def loss(self, model: Any, batch: Any) -> Any:
        time.sleep(self.pace_s)
        return super().loss(model, batch)


class Chaos:
    """Injects the faults, and samples the resources of the driver and the oldest worker.

    That worker is spared until the last tenth of the faults, so that a leak has time to show.
    """

    def __init__(self, trainer: ElasticTrainer, seed: int, faults: int) -> None:
        self.trainer = trainer
        self.random = random.Random(seed)
        self.faults = faults
        self.usage: dict[str, list[dict[str, float]]] = {"driver": [], "oldest worker": []}
        self.done: Counter[str] = Counter()

    def run(self) -> None:
        self.progress()
        self.veteran: int | None = members(self.trainer)[0].pid
        while self.done.total() < self.faults:
            if self.done.total() > 0.9 * self.faults:
                self.veteran = None
            count = self.random.choice([1, 1, 1, 2, 3])
            for kind in self.random.choices(list(KINDS), list(KINDS.values()), k=count):
                self.done[kind] += bool(getattr(self, kind)())
                time.sleep(self.random.choice([0, 0.002, 0.02]))
            time.sleep(self.random.uniform(0, 0.3))
            if self.random.random() < 0.8:
                self.progress()
                self.measure()

    def progress(self) -> None:
        step = self.trainer.status().step
        until(lambda: self.trainer.status().step not in range(step, step + 2), "progress", 180)
        if self.random.random() < 0.6:
            until(
                lambda: len(members(self.trainer)) == self.trainer.status().target_workers,
                "joins",
                180,
            )

    def measure(self) -> None:
        for name, pid in (
            (("driver", None), ("oldest worker", self.veteran)) if self.veteran else ()
        ):
            process = psutil.Process(pid)
            figures = (process.num_fds(), process.num_threads(), process.memory_info().rss / 2**20)
            self.usage[name].append(dict(zip(ALLOWED_GROWTH, figures, strict=True)))

    def victim(self) -> Any:
        workers = [w for w in self.trainer.status().workers if w.pid and w.pid != self.veteran]
        return self.random.choice(workers) if workers else None

    def strike(self, number: int, wake_after_s: float = 0) -> bool:
        if victim := self.victim():
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(victim.pid)
                process.send_signal(number)
                if wake_after_s:
                    threading.Timer(wake_after_s, wake, [process]).start()
                return True
        return False

    def kill(self) -> bool:
        return self.strike(signal.SIGKILL)

    def pause(self) -> bool:
        return self.strike(signal.SIGSTOP, self.random.uniform(0.05, SILENCE_S / 3))

    def freeze(self) -> bool:
        return self.strike(signal.SIGSTOP, self.random.uniform(0.9, 1.5) * SILENCE_S)

    def resize(self) -> bool:
        now = self.trainer.status().target_workers
        self.trainer.scale(self.random.choice([n for n in (1, 2, MOST, MOST) if n != now]))
        return True

    def drain(self) -> bool:
        with contextlib.suppress(ConfigError):  # it may have just died
            return bool((victim := self.victim()) and self.trainer.drain(victim.id))
        return False

    def coordinator(self) -> bool:
        if isinstance(self.trainer, LocalTrainer):
            self.trainer.cluster.coordinator_dies = True
            return True
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "".join(process.cmdline()).startswith("ray::ElasticCoordinator"):
                    process.kill()
                    return True
        return False


def wake(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()


def growth(samples: list[dict[str, float]]) -> dict[str, float]:
    """Each resource's growth from the second quarter of the samples to the last, after warm-up."""
    quarter = max(1, len(samples) // 4)
    early = samples[quarter : 2 * quarter]
    late = samples[-quarter:]
    return {
        name: round(
            statistics.median(s[name] for s in late) - statistics.median(s[name] for s in early), 1
        )
        for name in ALLOWED_GROWTH
    }


def soak(seed: int, faults: int, host: type[ElasticTrainer], folder: str) -> bool:
    train = {"steps": 10**9, "global_batch_size": 20, "micro_batch_size": 2, "clip_norm": 1.0}
    config: dict[str, Any] = {"run": {"storage_path": folder, "seed": seed}, "train": train}
    stressed = {
        "scaling": {"max_workers": MOST, "spares": 1, "shared_memory": seed % 2 == 0},
        "checkpoint": {"every_steps": 40},
        "faults": {
            "silence_timeout_s": SILENCE_S,
            "hang_timeout_s": 30,
            "startup_timeout_s": 60,
            "max_failures": 30,
        },
    }
    trainer = host(Paced(eval_dataset=lambda: None), config | stressed)
    chaos = Chaos(trainer, seed, faults)
    began = time.monotonic()

    def disturb() -> None:
        until(lambda: trainer._session)
        try:
            chaos.run()
        finally:
            trainer.stop()

    with ThreadPoolExecutor(1) as thread:
        disturbing = thread.submit(disturb)
        result = trainer.fit()
        disturbing.result()
    train["steps"] = len(result.history)
    same = bits(result) == bits(host(Paced(eval_dataset=lambda: None, pace_s=0), config).fit())
    grown = {name: growth(samples) for name, samples in chaos.usage.items()}
    flat = all(
        each[name] <= limit for each in grown.values() for name, limit in ALLOWED_GROWTH.items()
    )
    kinds = ("regroup", "eviction", "rollback", "drift")
    seen = Counter(event.kind for event in result.events if event.kind in kinds)
    print(
        f"seed {seed}: {'clean' if same and flat else 'FAILED'}. Same bits: {same}, after "
        f"{train['steps']} steps and {time.monotonic() - began:.0f} s.\n"
        f"  faults {dict(chaos.done)}\n  events {dict(seen)}\n  growth {grown}",
        flush=True,
    )
    return same and flat


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--without-ray", action="store_true")
    options = parser.parse_args()
    host = LocalTrainer if options.without_ray else ElasticTrainer
    cluster = contextlib.nullcontext() if options.without_ray else embedded_ray(MOST + 3)
    with cluster, tempfile.TemporaryDirectory() as folder:
        clean = [soak(seed, options.faults, host, folder) for seed in options.seeds]
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
