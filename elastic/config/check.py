"""The range of each setting, and the rules between settings."""

import ipaddress
import math
import re
from dataclasses import dataclass
from operator import attrgetter

from elastic.config.schema import Config
from elastic.config.tree import Places
from elastic.errors import ConfigError


@dataclass(frozen=True)
class Range:
    low: float
    high: float = 2**63 - 1
    above: bool = False
    """`low` itself is not allowed."""

    def holds(self, value: float) -> bool:
        return (value > self.low if self.above else value >= self.low) and value <= self.high

    def __str__(self) -> str:
        low = f"{'above' if self.above else 'at least'} {self.low:,}"
        return f"{low} and at most {self.high:,}" if self.high < 2**62 else low


_COUNT, _POSITIVE = Range(1), Range(0, above=True)
# Longer waits overflow the timeouts of locks and sockets.
_TIMEOUT = Range(0, 1_000_000, above=True)

RANGES = {
    "run.seed": Range(0),
    "train.steps": _COUNT,
    "train.epochs": _COUNT,
    "train.global_batch_size": _COUNT,
    "train.micro_batch_size": _COUNT,
    "train.clip_norm": Range(0, math.inf, above=True),
    "train.clip_norm_type": Range(1, math.inf),
    "train.clip_value": Range(0, math.inf, above=True),
    "train.eval_every_steps": _COUNT,
    "train.loader_workers": Range(0, 256),
    "train.max_skipped_steps": _COUNT,
    "scaling.min_workers": Range(1, 100_000),
    "scaling.max_workers": Range(1, 100_000),
    "scaling.spares": Range(0, 100_000),
    "scaling.cpus_per_worker": Range(0),
    "scaling.gpus_per_worker": Range(0.01, 1),
    "scaling.min_efficiency": Range(0, 1),
    "mesh.shard": Range(1, 100_000),
    "mesh.tensor": Range(1, 100_000),
    "checkpoint.every_steps": _COUNT,
    "checkpoint.every_s": _POSITIVE,
    "checkpoint.keep": _COUNT,
    "faults.silence_timeout_s": _TIMEOUT,
    "faults.hang_timeout_s": _TIMEOUT,
    "faults.startup_timeout_s": _TIMEOUT,
    "faults.max_failures": Range(0),
    "faults.audit_every_steps": _COUNT,
    "control.port": Range(0, 65_535),
}
_NOT_BLANK = [
    "run.name",
    "run.storage_path",
    "run.init_from",
    "control.host",
    "control.tls_cert",
    "control.tls_key",
]


class _Broken(Exception):
    """The key to blame, and what is wrong with it."""


def check(config: Config, places: Places) -> None:
    try:
        for rule in (_ranges, _name, _length, _batches, _workers, _resources, _control):
            rule(config)
    except _Broken as broken:
        raise _error(places, *broken.args) from None


def _error(places: Places, key: str, problem: str) -> ConfigError:
    return places.error(tuple(key.split(".")), f"{key} {problem}")


def _ranges(config: Config) -> None:
    for key, allowed in RANGES.items():
        value = attrgetter(key)(config)
        if value is not None and not allowed.holds(value):
            bound = " and below 2**63" if value >= 2**63 and allowed.high >= 2**62 else ""
            raise _Broken(key, f"must be {allowed}{bound}, not {value}.")
    for key in _NOT_BLANK:
        value = attrgetter(key)(config)
        if value is not None and (not value.strip() or re.search(r"[\x00-\x1f\x7f]", value)):
            raise _Broken(key, "is blank or holds a control character. Mend it, or leave it out.")


def _name(config: Config) -> None:
    name = config.run.name
    if name is None:
        return
    unsafe = re.search(r"[/\\?#%\ud800-\udfff]|^[.\s]|\s$", name)
    if unsafe or len(name.encode()) > 200:
        raise _Broken(
            "run.name",
            f"must be one folder's name, not {name[:80]!r}: up to 200 bytes, without / \\ ? # %, "
            "a leading dot or spaces at its ends. Parent folders go in run.storage_path.",
        )


def _length(config: Config) -> None:
    if config.train.steps is None and config.train.epochs is None:
        raise _Broken("train", "needs a length: give train.steps or train.epochs.")
    if config.train.steps is not None and config.train.epochs is not None:
        raise _Broken(
            "train.steps", "and train.epochs are both given. Remove one, or set it to null."
        )


def _batches(config: Config) -> None:
    size, micro = config.train.global_batch_size, config.train.micro_batch_size
    if micro > size:
        raise _Broken(
            "train.micro_batch_size",
            f"({micro}) is larger than train.global_batch_size ({size}). A step's batch is cut "
            f"into micro-batches, so use {size} or less.",
        )
    count, shard = -(-size // micro), config.mesh.shard
    if count % shard:
        fits = " or ".join(str(n * micro) for n in _multiples_near(count, shard))
        even = f", or a train.micro_batch_size of {size // shard}" if size % shard == 0 else ""
        raise _Broken(
            "train.global_batch_size",
            f"({size}) makes {count} micro-batches of up to {micro}, which mesh.shard ({shard}) "
            f"workers cannot share equally. Use {fits}{even}.",
        )


def _workers(config: Config) -> None:
    mesh = config.mesh
    for key in ("scaling.min_workers", "scaling.max_workers"):
        workers = attrgetter(key)(config)
        if workers is not None and workers % mesh.size:
            fits = " or ".join(map(str, _multiples_near(workers, mesh.size)))
            raise _Broken(
                key,
                f"({workers}) is not a whole number of replicas, each of {mesh.size} workers "
                f"(mesh.shard {mesh.shard} x mesh.tensor {mesh.tensor}). Use {fits}.",
            )
    if config.max_workers < config.min_workers:
        raise _Broken(
            "scaling.max_workers",
            f"({config.max_workers}) is below scaling.min_workers ({config.min_workers}). "
            "Raise the one or lower the other.",
        )


def _multiples_near(number: int, factor: int) -> list[int]:
    below = number // factor * factor
    return [below, below + factor] if below else [factor]


def _resources(config: Config) -> None:
    own_keys = {"CPU": "scaling.cpus_per_worker", "GPU": "scaling.use_gpu and gpus_per_worker"}
    for name, amount in config.scaling.resources_per_worker.items():
        key = f"scaling.resources_per_worker.{name}"
        if name.upper() in own_keys:
            raise _Broken(key, f"is not a custom resource. Use {own_keys[name.upper()]}.")
        if name == "object_store_memory":
            raise _Broken(key, "cannot be reserved in Ray. For a worker's own bytes, use `memory`.")
        if not _POSITIVE.holds(amount):
            raise _Broken(key, f"must be finite and above 0, not {amount}.")


def _control(config: Config) -> None:
    control = config.control
    if (control.tls_cert is None) != (control.tls_key is None):
        raise _Broken("control.tls_cert", "and control.tls_key go together. Give both or neither.")
    if control.enabled and control.tls_cert is None and not _is_loopback(control.host):
        raise _Broken(
            "control.host",
            f"({control.host}) can be reached from other machines, so it needs TLS. Give "
            "control.tls_cert and control.tls_key, or use 127.0.0.1.",
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
