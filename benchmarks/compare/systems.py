"""How each system is started, given a second worker, and kept going."""

import json
import secrets
import socket
import subprocess
import sys

from benchmarks.compare import network, torchft_venv
from benchmarks.compare.processes import Processes
from benchmarks.compare.programs import join
from benchmarks.compare.trial import Trial

PROGRAMS = "benchmarks.compare.programs"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]


class System:
    """A system under test. By default it is one root process, which starts any others itself."""

    program: str
    warms_spares = False
    """Whether a spare is a worker that has built its model."""

    def __init__(self, trial: Trial, processes: Processes) -> None:
        self.trial = trial
        self.processes = processes
        self.essential: list[subprocess.Popen[bytes]] = []
        """The root processes. The trial is over when one of them fails, or all have ended."""
        self.network = network.Network(trial, processes) if network.is_needed(trial) else None

    def start(self) -> None:
        self.launch([sys.executable, *self.arguments()])

    def add_worker(self) -> None:
        self.trial.path(join.REQUEST).touch()

    def after_kill(self, pid: int) -> None:
        """Do for the system what it leaves to a cluster's scheduler."""

    def silence(self, node: int) -> None:
        assert self.network
        self.network.silence(node)

    def arguments(self) -> list[str]:
        return ["-m", f"{PROGRAMS}.{self.program}", self.trial.folder]

    def launch(self, command: list[str], node: int = network.HUB, **environment: str) -> None:
        prefix = self.network.inside(node) if self.network else []
        if self.trial.nodes:
            # Through `env`, since the trial's own variables, which say loopback, come last.
            addresses = [
                f"GLOO_SOCKET_IFNAME={network.DEVICE}",
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1",
            ]
            prefix += ["env", *addresses]
        self.essential.append(self.processes.start([*prefix, *command], **environment))


class Elastic(System):
    program = "run_elastic"
    warms_spares = True

    def start(self) -> None:
        environment = {}
        if self.network and self.trial.nodes:
            prefixes = [self.network.inside(node) for node in range(self.trial.workers + 1)]
            environment = {
                network.PREFIXES: json.dumps(prefixes),
                "RAY_AUTH_TOKEN": secrets.token_hex(32),
                "RAY_worker_niceness": "0",
            }
        self.launch([sys.executable, *self.arguments()], network.HUB, **environment)


class Plain(System):
    program = "run_plain"


class MemoryCopy(System):
    program = "run_copy"


class Ddp(System):
    program = "run_ddp"

    def start(self) -> None:
        size = f"--nproc-per-node={self.trial.workers}"
        self.launch([*TORCHRUN, "--standalone", size, *self.arguments()])


class RayTrain(System):
    program = "run_ray_train"

    def start(self) -> None:
        impatient = {
            "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
            "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(self.trial.timeout_s),
            "TORCH_PROCESS_GROUP_SHUTDOWN_TIMEOUT_S": "1",
        }
        # Frequent polls speed up a recovery, but take time from the steps of a quiet run.
        environment = impatient if self.trial.faults else {}
        self.launch([sys.executable, *self.arguments()], network.HUB, **environment)


class TorchrunElastic(System):
    """An agent for each worker, as on two nodes. The first one hosts the rendezvous."""

    program = "run_ddp"

    def start(self) -> None:
        self._port = _free_port()
        for _ in range(1 if self.trial.late_join else self.trial.workers):
            self.add_worker()

    def add_worker(self) -> None:
        slot = len(self.essential)
        timeouts = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=4"
        options = [
            f"--nnodes=1:{self.trial.workers}",
            "--nproc-per-node=1",
            "--max-restarts=100",
            "--monitor-interval=0.1",
            "--rdzv-backend=c10d",
            "--rdzv-id=compare",
            f"--rdzv-endpoint=127.0.0.1:{self._port}",
            f"--rdzv-conf=is_host={int(slot == 0)},{timeouts}",
        ]
        self.launch(
            [*TORCHRUN, *options, *self.arguments()],
            COMPARE_SLOT=str(slot),
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",  # restarts fail without it
        )


class Torchft(System):
    program = "run_torchft"
    warms_spares = True

    def start(self) -> None:
        trial = self.trial
        self._address = f"{network.address(trial, network.HUB)}:{_free_port()}"
        self._replicas: list[subprocess.Popen[bytes]] = []
        """By slot."""
        self._spares: list[int] = []
        least = (trial.workers + 1) // 2 if trial.faults else trial.workers
        options = [
            f"--bind={self._address}",
            f"--min_replicas={least}",
        ]
        if trial.tuned:
            options += [
                # Of many, only a dead worker's neighbours notice at once. The quorum must wait for
                # the others' collective to time out, or the group splits.
                f"--join_timeout_ms={100 if trial.workers == 2 else 10_000}",
                "--quorum_tick_ms=10",
                # On a slowed link a heartbeat queues behind the tensors.
                f"--heartbeat_timeout_ms={5000 if trial.link_mbit else 300}",
            ]
        self.launch([str(torchft_venv.LIGHTHOUSE), *options], RUST_LOG="warn")
        for _ in range(1 if trial.late_join else trial.workers):
            self.add_worker()
        for _ in range(trial.spares):
            self._add_spare()

    def add_worker(self) -> None:
        self._add_spare()
        self._call(self._spares.pop())

    def after_kill(self, pid: int) -> None:
        slot = [replica.pid for replica in self._replicas].index(pid)
        self.essential.remove(self._replicas[slot])
        join.call_of(self.trial, slot).unlink()
        self._spares.append(slot)
        self._call(self._spares.pop(0))
        self._replicas[slot] = self._replica(slot)

    def silence(self, node: int) -> None:
        super().silence(node)
        self.essential.remove(self._replicas[node - 1])

    def _add_spare(self) -> None:
        slot = len(self._replicas)
        self._replicas.append(self._replica(slot))
        self._spares.append(slot)

    def _call(self, slot: int) -> None:
        join.call_of(self.trial, slot).touch()

    def _replica(self, slot: int) -> subprocess.Popen[bytes]:
        self.launch(
            [str(torchft_venv.PYTHON), *self.arguments()],
            node=slot + 1 if self.trial.nodes else network.HUB,
            COMPARE_SLOT=str(slot),
            TORCHFT_LIGHTHOUSE=f"http://{self._address}",
            RUST_LOG="warn",
        )
        return self.essential[-1]


SYSTEMS: dict[str, type[System]] = {
    "elastic": Elastic,
    "plain": Plain,
    "ddp": Ddp,
    "torchrun-elastic": TorchrunElastic,
    "ray-train": RayTrain,
    "torchft": Torchft,
    "memory-copy": MemoryCopy,
}


def obstacle(trial: Trial) -> str | None:
    """Why this trial cannot run here, if it cannot."""
    if trial.gpu and trial.pass_s:
        return "a sleep stands for the GPU here"
    if network.is_needed(trial) and (reason := network.obstacle(trial)):
        return reason
    return torchft_venv.obstacle() if trial.system == "torchft" else None


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
