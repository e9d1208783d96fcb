"""A trial's own network: namespaces with no route out, which end with the trial.

The hub's loopback device can be slowed, to stand for one link that all workers share. Or each
worker has a node: a further namespace on the hub's bridge, which can be made to go silent.
"""

import os
import re
import subprocess
import time
from pathlib import Path

from benchmarks.compare.processes import Processes
from benchmarks.compare.trial import Trial

HUB = 0
"""Where drivers, Ray's head and the lighthouse run. The workers' nodes count from 1."""
DEVICE = "eth0"
PREFIXES = "COMPARE_NODES"
"""The variable that tells a driver `Network.inside` for the hub and each node, as JSON."""
_IS_ROOT = os.geteuid() == 0
_UNSHARE = ["unshare", *([] if _IS_ROOT else ["--map-root-user"]), "--net"]
_SHELL = 'PATH="$PATH:/usr/sbin:/sbin"; set -e; '


def is_needed(trial: Trial) -> bool:
    return trial.nodes or trial.link_mbit is not None


def address(trial: Trial, node: int) -> str:
    return f"10.77.0.{node + 1}" if trial.nodes else "127.0.0.1"


class Network:
    def __init__(self, trial: Trial, processes: Processes) -> None:
        self._trial = trial
        self._processes = processes
        self._holders = [self._hold(_UNSHARE)]
        """By node: the process that keeps its namespace."""
        self._run(HUB, "ip link set lo up", *_shaping(trial))
        if trial.nodes:
            self._add_nodes()

    def inside(self, node: int) -> list[str]:
        """A prefix that runs a command on this node."""
        as_root = [] if _IS_ROOT else ["--user", "--preserve-credentials"]
        return ["nsenter", f"--target={self._holders[node]}", *as_root, "--net"]

    def silence(self, node: int) -> None:
        """Drop all that the node sends or is sent. Its own device stays up, and nobody is told."""
        self._run(HUB, f"ip link set node{node} nomaster")

    def bytes_carried(self) -> int:
        """What the slowed link has carried so far."""
        devices = Path(f"/proc/{self._holders[HUB]}/net/dev").read_text()
        return int(re.findall(r"\blo:\s*(\d+)", devices)[0])

    def _add_nodes(self) -> None:
        everyone = range(self._trial.workers + 1)
        self._run(HUB, f"ip link add {DEVICE} type bridge")
        for node in everyone[1:]:
            self._holders.append(self._hold([*self.inside(HUB), "unshare", "--net"]))
            peer = f"peer name {DEVICE} netns {self._holders[node]}"
            self._run(HUB, f"ip link add node{node} master {DEVICE} up type veth {peer}")
        for node in everyone:
            # Fixed neighbours: a failed ARP lookup would tell the sender that the host is gone.
            neighbours = [
                f"ip neigh add {address(self._trial, other)} lladdr {_mac(other)} dev {DEVICE}"
                for other in everyone
                if other != node
            ]
            self._run(
                node,
                "ip link set lo up",
                f"ip link set {DEVICE} address {_mac(node)} up",
                f"ip addr add {address(self._trial, node)}/24 dev {DEVICE}",
                *neighbours,
            )

    def _hold(self, unshare: list[str]) -> int:
        holder = self._processes.start([*unshare, "sleep", "3600"])
        # Until it is `sleep`, it may still be in the caller's namespace, which must not change.
        while Path(f"/proc/{holder.pid}/comm").read_text() != "sleep\n":
            if holder.poll() is not None:
                raise subprocess.CalledProcessError(holder.returncode, unshare)
            time.sleep(0.005)
        return holder.pid

    def _run(self, node: int, *commands: str) -> None:
        script = _SHELL + "; ".join(commands)
        subprocess.run([*self.inside(node), "sh", "-c", script], check=True, timeout=30)


def obstacle(trial: Trial) -> str | None:
    """Why this machine cannot make the trial's network, if it cannot."""
    devices = ["ip link add hub type bridge", "ip link add one type veth peer name other"]
    commands = ["nsenter --version", *_shaping(trial), *(devices if trial.nodes else [])]
    try:
        probe = subprocess.run(
            [*_UNSHARE, "sh", "-c", _SHELL + "; ".join(commands)],
            capture_output=True,
            text=True,
            timeout=10,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"no network of its own: {error}"
    return f"no network of its own: {probe.stderr.strip()}" if probe.returncode else None


def _shaping(trial: Trial) -> list[str]:
    """Both directions share the rate."""
    if trial.link_mbit is None:
        return []
    return [f"tc qdisc add dev lo root tbf rate {trial.link_mbit}mbit burst 512kb latency 200ms"]


def _mac(node: int) -> str:
    return f"02:00:00:00:00:{node + 1:02x}"
