"""Drivers in processes of their own, for which this process's embedded Ray is a lasting cluster."""

import contextlib
import json
import os
from pathlib import Path

import psutil
import ray

from elastic import Callback, ElasticTrainer
from elastic.ray_backend import connect
from elastic.ray_backend.internals import forget_token
from elastic.ray_backend.launches import NAMESPACE
from tests.support.local import FORKS


def cluster_variables():
    """What another process needs to reach this one's Ray."""
    address = ray.get_runtime_context().gcs_address
    return {
        "RAY_ADDRESS": address,
        "RAY_AUTH_MODE": "token",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        **connect._token_environment(),
    }


def actors(kind="Elastic"):
    def title(process):
        with contextlib.suppress(psutil.Error):
            return " ".join(process.cmdline())
        return ""

    return [p for p in psutil.Process().children(True) if title(p).startswith(f"ray::{kind}")]


def leftovers():
    """The actors, running or pending, and the keys that runs have left in Ray."""
    keys = ray.experimental.internal_kv._internal_kv_list("", namespace=NAMESPACE)
    return [*actors(), *ray.util.list_named_actors(all_namespaces=True), *keys]


class Log(Callback):
    """Appends each step and each event's kind to a file, which outlives its driver."""

    def __init__(self, path):
        self.path = Path(path)

    def on_step(self, record):
        self.write(record["step"])

    def on_event(self, event):
        self.write(event.kind)

    def write(self, entry):
        with open(self.path, "a") as file:
            file.write(json.dumps(entry) + "\n")

    def read(self):
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return [json.loads(line) for line in lines]

    def steps(self):
        return [entry for entry in self.read() if isinstance(entry, int)]


def _drive(variables, task, config, log):
    os.environ.update(variables)
    ray._raylet.Config.initialize("")  # Ray 2.52 has read RAY_AUTH_MODE at import
    forget_token()
    try:
        ElasticTrainer(task, config, [log]).fit()
    except Exception as error:
        log.write(f"{type(error).__name__}: {error}")
        raise SystemExit(1) from None


def start_driver(task, config, log):
    """Returns its process, which is forked from a warm server. It logs the error that ends it."""
    process = FORKS.Process(
        target=_drive, args=(os.environ | cluster_variables(), task, config, log)
    )
    process.start()
    return process
