"""A user's script on an embedded Ray, with its Task in __main__. It prints what it finds."""

import contextlib
import json
import os
import signal
import sys
import threading

import psutil
import ray
import torch

from elastic import Callback, ElasticTrainer, Task
from elastic.driver import signals

signals.ECHO_S = 60  # under load, the second SIGTERM below may come late

WATCHED = (
    "HOME",
    "RAY_USAGE_STATS_ENABLED",
    "RAY_USAGE_STATS_REPORT_URL",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER",
)
USERS = {name: os.environ[name] for name in WATCHED}


class Line(Task):
    def setup(self, device):
        assert {name: os.environ[name] for name in WATCHED} == USERS
        assert not sys.flags.hash_randomization

    def model(self):
        return torch.nn.Linear(1, 1)

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.01)

    def dataset(self):
        return torch.ones(4, 1)

    def loss(self, model, batch):
        return model(batch).square().mean()


def say(**facts):
    print(json.dumps(facts), flush=True)


def of_each(processes, ask):
    """Ray's short-lived helpers may end between the listing and the question."""
    answers = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            answers += ask(process)
    return answers


def children():
    return of_each(psutil.Process().children(True), lambda c: [c] * (c.status() != "zombie"))


class Interrupt(Callback):
    def __init__(self, number):
        self.number = number

    def on_step(self, record):
        if number := self.number:
            self.number, everyone = None, [psutil.Process(), *children()]
            heads = of_each(
                children(), lambda c: [c.environ()] * ("dashboard.py" in str(c.cmdline()))
            )
            sockets = of_each(everyone, psutil.Process.net_connections)
            say(
                first_step=record["step"],
                # After a SIGKILL, Ray's two agents try for a minute to report it before they end.
                pids=of_each(children(), lambda c: [c.pid] * ("Agent" not in str(c.cmdline()))),
                head={name: heads[0][name] for name in WATCHED},
                head_skips_probes=os.path.exists(f"{heads[0]['HOME']}/ray_bootstrap_config.yaml"),
                listening=sorted({c.laddr.ip for c in sockets if c.status == "LISTEN"}),
                runtime_env=dict(ray.get_runtime_context().runtime_env),
                own={name: os.environ[name] for name in WATCHED},
            )
            os.kill(os.getpid(), number)
            if number == signal.SIGTERM:
                os.killpg(os.getpid(), number)  # as `timeout` does
                of_each(everyone, lambda process: [process.terminate()])  # as Slurm and systemd do


def fit(number):
    train = {"steps": 10**9, "global_batch_size": 4, "micro_batch_size": 2}
    ElasticTrainer(Line(), {"run": {"name": "run"}, "train": train}, [Interrupt(number)]).fit()


def interrupt_the_start():
    # Any child would not do: some releases of Ray run a shell command as they are imported.
    while not of_each(children(), lambda c: [c] * (c.name() == "gcs_server")):
        threading.Event().wait(0.01)
    os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        if name == "start":
            threading.Thread(target=interrupt_the_start).start()
        try:
            fit(getattr(signal, name, None))
        except KeyboardInterrupt:
            say(interrupted=name, left=[c.name() for c in psutil.wait_procs(children(), 60)[1]])
