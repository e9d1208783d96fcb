"""Inject seeded random faults into a real run; check that its bits hold and that nothing leaks.

    python -m benchmarks.soak --seeds 0 1 2 3 4

The run's folder is in an S3 server on loopback, behind a proxy that throttles, delays and drops.
Its driver is a process of its own. Even seeds are detached, and use shared memory between the
workers. Odd ones use Gloo alone, and are resumed after each death of their driver.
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
from collections.abc import Callable
from typing import Any

import psutil

from elastic import ElasticError, ElasticTrainer, load_weights
from elastic.control.client import Client
from elastic.ray_backend.connect import embedded_ray
from elastic.rundir.history import read_events, read_history
from elastic.rundir.storage import Folder
from elastic.status import RunStatus
from tests.support.drivers import Log, actors, leftovers, start_driver
from tests.support.faults import until
from tests.support.s3 import Trouble, s3_bucket
from tests.support.tasks import Slow

MOST = 3
SILENCE_S = 4.0
PATIENCE_S = 240.0
KINDS = {"kill": 4, "pause": 4, "freeze": 1, "resize": 5, "drain": 1, "throttle": 0.3}
LATE_KINDS = KINDS | {"coordinator": 3, "driver": 1.5, "both": 0.7}
"""For the second half. In the first, leaks in the coordinator and one worker get time to show."""
ALLOWED_GROWTH = {"descriptors": 12, "threads": 12, "MiB": 40}
COMPARED = ["step", "loss", "grad_norm", "lr", "mae"]
TASK = Slow(width=300)
"""Big enough for a kill to land half-way through a message, and slow enough to be hit."""


class Chaos:
    """Injects the faults, and samples the resources of the coordinator and the oldest worker."""

    def __init__(self, config: dict[str, Any], trouble: Trouble, log: Log, faults: int) -> None:
        self.config = config
        self.trouble = trouble
        self.log = log
        self.faults = faults
        self.random = random.Random(config["run"]["seed"])
        self.run = Folder.at(trouble.direct) / config["run"]["name"]
        self.client = Client(self.run)
        self.usage: dict[str, list[dict[str, float]]] = {"coordinator": [], "oldest worker": []}
        self.done: Counter[str] = Counter()
        self.process = start_driver(TASK, config, log)
        self.veteran: int | None = None

    def disturb(self) -> None:
        self.progress()
        self.veteran = next(w.pid for w in self.status().workers if w.state == "training")
        while self.done.total() < self.faults:
            if self.done.total() >= self.faults / 2:
                self.veteran = None
            kinds = KINDS if self.veteran else LATE_KINDS
            count = self.random.choice([1, 1, 1, 2, 3])
            for kind in self.random.choices(list(kinds), list(kinds.values()), k=count):
                with contextlib.suppress(ElasticError, psutil.NoSuchProcess):  # it has just died
                    self.done[kind] += getattr(self, kind)() is not False
                time.sleep(self.random.choice([0, 0.002, 0.02]))
            time.sleep(self.random.uniform(0, 0.3))
            if self.random.random() < 0.8:
                self.progress()
                self.measure()
        self.progress()
        self.when(lambda _: max(self.log.steps()) >= self.status().step - 20, "the driver")
        self.when(lambda _: self.client.stop() or True, "the stop")
        self.process.join(PATIENCE_S)

    def when(self, condition: Callable[[RunStatus], object], what: str) -> RunStatus:
        def check() -> RunStatus | None:
            if self.process.exitcode == -signal.SIGKILL:
                self.process = start_driver(TASK, self.config, self.log)
            assert self.process.exitcode is None, f"the driver has ended: {self.log.read()[-1]}"
            with contextlib.suppress(ElasticError):
                status = self.client.status()
                return status if condition(status) else None
            return None

        return until(check, what, PATIENCE_S, every_s=0.15)

    def status(self) -> RunStatus:
        return self.when(lambda _: True, "the control service")

    def progress(self) -> None:
        step = self.status().step
        self.when(lambda s: s.state == "training" and not 0 <= s.step - step < 2, "progress")
        if self.random.random() < 0.4:
            self.when(
                lambda s: sum(w.state == "training" for w in s.workers) == s.target_workers, "joins"
            )

    def measure(self) -> None:
        if self.veteran:
            processes = [*actors("ElasticCoordinator"), psutil.Process(self.veteran)]
            for samples, process in zip(self.usage.values(), processes, strict=True):
                figures = (
                    process.num_fds(),
                    process.num_threads(),
                    process.memory_info().rss >> 20,
                )
                samples.append(dict(zip(ALLOWED_GROWTH, figures, strict=True)))

    def victim(self) -> Any:
        workers = [w for w in self.client.status().workers if w.pid and w.pid != self.veteran]
        return self.random.choice(workers) if workers else None

    def strike(self, number: int, wake_after_s: float = 0) -> bool:
        if victim := self.victim():
            process = psutil.Process(victim.pid)
            process.send_signal(number)
            if wake_after_s:
                threading.Timer(wake_after_s, wake, [process]).start()
        return bool(victim)

    # The faults. Each returns False if it found nothing to strike.

    def kill(self) -> bool:
        return self.strike(signal.SIGKILL)

    def pause(self) -> bool:
        return self.strike(signal.SIGSTOP, self.random.uniform(0.05, SILENCE_S / 3))

    def freeze(self) -> bool:
        return self.strike(signal.SIGSTOP, self.random.uniform(0.9, 1.5) * SILENCE_S)

    def resize(self) -> None:
        now = self.client.status().target_workers
        self.client.scale(self.random.choice([n for n in (1, 2, MOST, MOST) if n != now]))

    def drain(self) -> bool:
        return bool((victim := self.victim()) and self.client.drain(victim.id))

    def throttle(self) -> None:
        self.trouble.burst(10)

    def coordinator(self) -> bool:
        for process in (found := actors("ElasticCoordinator")):
            process.kill()
        return bool(found)

    def driver(self) -> bool:
        was_alive = self.process.exitcode is None
        self.process.kill()
        self.process.join()
        return was_alive

    def both(self) -> bool:
        return self.coordinator() & self.driver()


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


def soak(seed: int, faults: int, folder: str) -> bool:
    train = {"steps": 10**9, "global_batch_size": 20, "micro_batch_size": 2, "clip_norm": 1.0}
    trouble = Trouble(seed, throttle=0.03, drop=0.02, delay=0.05, by_key=False)
    began = time.monotonic()
    with s3_bucket(trouble) as bucket:
        is_even = seed % 2 == 0
        config = {
            "run": {
                "name": f"soak-{seed}",
                "storage_path": bucket,
                "seed": seed,
                "detached": is_even,
            },
            "train": train,
            "scaling": {"max_workers": MOST, "spares": 1, "shared_memory": is_even},
            "checkpoint": {"every_steps": 10},
            "faults": {"silence_timeout_s": SILENCE_S, "hang_timeout_s": 90, "max_failures": 10},
        }
        chaos = Chaos(config, trouble, Log(f"{folder}/log-{seed}"), faults)
        try:
            chaos.disturb()
            until(lambda: not leftovers(), "the run to leave nothing", 60)
        except BaseException:
            print(*read_events(chaos.run)[-40:], chaos.log.read()[-5:], sep="\n")
            raise
        finally:
            chaos.process.kill()
        history = read_history(chaos.run)
        events = read_events(chaos.run)
        weights = load_weights(trouble.direct.replace("?", f"/soak-{seed}?"))
    steps = history["step"][-1].as_py()
    calm = {"run": {"storage_path": folder, "seed": seed, "local": True}}
    expected = ElasticTrainer(
        Slow(width=TASK.width, pace_s=0), calm | {"train": train | {"steps": steps}}
    ).fit()
    grown = {name: growth(samples) for name, samples in chaos.usage.items()}
    checks = {
        "the driver ended well": chaos.process.exitcode == 0,
        "same bits": all(v.equal(weights[k]) for k, v in expected.state_dict().items()),
        "whole history": history.select(COMPARED) == expected.history.select(COMPARED),
        "no event twice": len(set(events)) == len(events),
        "no row missed": not is_even or set(chaos.log.steps()) >= set(range(1, steps + 1)),
        "no leak": all(
            g[name] <= most for g in grown.values() for name, most in ALLOWED_GROWTH.items()
        ),
    }
    failed = [name for name, passed in checks.items() if not passed]
    kinds = ("regroup", "eviction", "rollback", "drift", "coordinator", "resume", "warning")
    kinds += ("recovery", "dispute", "verdict")
    seen = Counter(event.kind for event in events if event.kind in kinds)
    print(
        f"seed {seed}: {f'FAILED {failed}' if failed else 'clean'}, after {steps} steps and "
        f"{time.monotonic() - began:.0f} s.\n  faults {dict(chaos.done)}\n"
        f"  storage {dict(trouble.faults)}\n  events {dict(seen)}\n  growth {grown}",
        *(f"  warning: {e.message[:200]}" for e in events if e.kind == "warning"),
        sep="\n",
        flush=True,
    )
    return not failed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--faults", type=int, default=200)
    options = parser.parse_args()
    with embedded_ray(MOST + 3), tempfile.TemporaryDirectory() as folder:
        clean = [soak(seed, options.faults, folder) for seed in options.seeds]
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
