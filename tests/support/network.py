"""A Ray cluster whose nodes are network namespaces on one bridge, so that packets can be dropped.

Use it as root, inside `FENCE`: a network with no route out, and a process namespace that ends all.
"""

import os
import secrets
import subprocess
import sys
from pathlib import Path

import psutil
import ray

from elastic.ray_backend.connect import quiet_environment
from tests.support.faults import until

FENCE = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
HEAD = "10.77.0.1"
_RAY = str(Path(sys.executable).with_name("ray"))
_SMALL = ["--object-store-memory=100000000", '--resources={"TPU": 0}', "--disable-usage-stats"]


def sh(command, inside=None):
    subprocess.run(
        (["ip", "netns", "exec", inside] if inside else []) + command.split(), check=True
    )


class Network:
    """Starts a head without CPUs, and a node for each of `cpus`. This process is their driver."""

    def __init__(self, folder, cpus):
        if any(
            entry.address not in ("127.0.0.1", "::1")
            for entries in psutil.net_if_addrs().values()
            for entry in entries
            if entry.netmask
        ):
            raise SystemExit(f"Run this behind `{' '.join(FENCE)}`: it rewires its network.")
        self.names = {f"10.77.0.{n}": f"node{n}" for n in range(2, 2 + len(cpus))}
        self.nodes = {}
        self._wire_up()
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        os.environ.update(quiet_environment(folder), RAY_AUTH_TOKEN=secrets.token_hex(32))
        # Real addresses, each given outright, so that Ray never looks for its own.
        os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1", RAY_worker_niceness="0")
        head = [_RAY, "start", "--head", f"--node-ip-address={HEAD}", "--include-dashboard=false"]
        # It blocks, so that all of Ray descends from this process.
        subprocess.Popen([*head, "--block", "--num-cpus=0", *_SMALL], stdout=subprocess.DEVNULL)
        until(lambda: any("raylet" in each.name() for each in psutil.Process().children(True)))
        ray.init(address=f"{HEAD}:6379", _node_ip_address=HEAD)
        # In turn: they share a disk, and would race for one socket's name.
        for address, count in zip(self.names, cpus, strict=True):
            self.nodes[address] = self._start_node(address, count)
            until(lambda: ray.cluster_resources().get("CPU") == sum(cpus[: len(self.nodes)]))

    def _wire_up(self):
        sh("mount -t tmpfs tmpfs /run")  # keeps the namespaces' names to this process
        for command in (
            "link set lo up",
            "link add hub type bridge",
            "link set hub address 02:00:00:00:00:01",  # else it changes with the bridge's ports
            f"addr add {HEAD}/24 dev hub",
            "link set hub up",
        ):
            sh(f"ip {command}")
        for address, name in self.names.items():
            sh(f"ip netns add {name}")
            sh(f"ip link add {name} master hub up type veth peer name eth0 netns {name}")
            for command in (
                "link set lo up",
                f"addr add {address}/24 dev eth0",
                "link set eth0 up",
            ):
                sh(f"ip {command}", name)

    def _start_node(self, address, cpus):
        """In a process namespace of its own, so that one kill ends the whole node."""
        own = f"ip netns exec {self.names[address]} unshare --pid --mount-proc --kill-child"
        join = [_RAY, "start", "--block", f"--address={HEAD}:6379", f"--node-ip-address={address}"]
        command = [*own.split(), *join, f"--num-cpus={cpus}", *_SMALL]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL)

    def silence(self, address):
        """Drop all the node's packets, both ways. Its link stays up, so nobody is told."""
        sh(f"ip link set {self.names[address]} nomaster")

    def restore(self, address):
        sh(f"ip link set {self.names[address]} master hub")

    def cut(self, address, others):
        """Drop the packets between the node and these addresses. It needs nftables."""
        name = self.names[address]
        sh("nft add table inet cut", name)
        for hook, side in (("input", "saddr"), ("output", "daddr")):
            sh(f"nft add chain inet cut {hook} {{ type filter hook {hook} priority 0 ; }}", name)
            for other in others:
                sh(f"nft add rule inet cut {hook} ip {side} {other} drop", name)

    def heal(self, address):
        sh("nft delete table inet cut", self.names[address])

    def workers(self, address):
        """The processes of the node's workers."""
        found = []
        for process in psutil.Process(self.nodes[address].pid).children(recursive=True):
            try:
                if "ElasticWorker" in "".join(process.cmdline()):
                    found.append(process)
            except psutil.NoSuchProcess:
                continue
        return found
