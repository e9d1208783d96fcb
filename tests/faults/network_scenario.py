"""Run by test_network.py, as process 1 of a network namespace that has no route out."""

import os
import secrets
import subprocess
import sys
from pathlib import Path

import ray

from elastic import ElasticTrainer
from elastic.ray_backend.connect import quiet_environment
from tests.support.faults import Script, events, members, settled, until
from tests.support.local import LocalTrainer
from tests.support.reference import assert_same_bits
from tests.support.tasks import Noisy

HEAD, NODES = "10.77.0.1", {f"10.77.0.{n}": f"node{n}" for n in (2, 3, 4)}
RAY = str(Path(sys.executable).with_name("ray"))
SMALL = ["--object-store-memory=100000000", '--resources={"TPU": 0}', "--disable-usage-stats"]


def sh(command, inside=None):
    subprocess.run(
        (["ip", "netns", "exec", inside] if inside else []) + command.split(), check=True
    )


def wire_up():
    sh("mount -t tmpfs tmpfs /run")  # keeps the namespaces' names to this test
    for command in (
        "link set lo up",
        "link add hub type bridge",
        f"addr add {HEAD}/24 dev hub",
        "link set hub up",
    ):
        sh(f"ip {command}")
    for address, name in NODES.items():
        sh(f"ip netns add {name}")
        sh(f"ip link add {name} master hub up type veth peer name eth0 netns {name}")
        for command in ("link set lo up", f"addr add {address}/24 dev eth0", "link set eth0 up"):
            sh(f"ip {command}", name)


def start_node(address):
    """In a process namespace of its own, so that one kill ends the whole node."""
    own = [
        "ip",
        "netns",
        "exec",
        NODES[address],
        "unshare",
        "--pid",
        "--mount-proc",
        "--kill-child",
    ]
    join = [RAY, "start", "--block", f"--address={HEAD}:6379", f"--node-ip-address={address}"]
    return subprocess.Popen([*own, *join, "--num-cpus=1", *SMALL], stdout=subprocess.DEVNULL)


def cut(address, others):
    sh("nft add table inet cut", NODES[address])
    for hook, side in (("input", "saddr"), ("output", "daddr")):
        sh(
            f"nft add chain inet cut {hook} {{ type filter hook {hook} priority 0 ; }}",
            NODES[address],
        )
        for other in others:
            sh(f"nft add rule inet cut {hook} ip {side} {other} drop", NODES[address])


def heal(address):
    sh("nft delete table inet cut", NODES[address])


def main(folder):
    wire_up()
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    os.environ.update(quiet_environment(folder), RAY_AUTH_TOKEN=secrets.token_hex(32))
    # Real addresses, each given outright, so that Ray never looks for its own.
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1", RAY_worker_niceness="0")
    head = [RAY, "start", "--head", f"--node-ip-address={HEAD}", "--include-dashboard=false"]
    subprocess.run([*head, "--num-cpus=0", *SMALL], check=True, stdout=subprocess.DEVNULL)
    ray.init(address=f"{HEAD}:6379", _node_ip_address=HEAD)
    nodes = {}
    for address in NODES:  # in turn: they share a disk, and would race for one socket's name
        nodes[address] = start_node(address)
        until(lambda: ray.cluster_resources().get("CPU") == len(nodes), "the node")
    victims = []

    def cut_between_two(trainer):
        older, _, younger = members(trainer)
        victims.append(younger)
        cut(younger.address, [older.address])

    def partition(trainer):
        victims.append(victim := members(trainer)[0])
        cut(victim.address, [HEAD, *(set(NODES) - {victim.address})])

    def lose_node(trainer):
        victims.append(victim := members(trainer)[0])
        nodes[victim.address].kill()

    def mend(trainer):
        heal(victims[-1].address)

    script = Script(
        {
            2: [settled(3), cut_between_two],
            4: [mend, settled(3), partition],
            6: [mend, settled(3), lose_node],
        }
    )
    config = {
        "run": {"storage_path": str(folder)},
        "train": {
            "steps": 10,
            "global_batch_size": 20,
            "micro_batch_size": 2,
            "eval_every_steps": 2,
        },
        "faults": {"silence_timeout_s": 6},
    }
    result = ElasticTrainer(Noisy(), config | {"scaling": {"max_workers": 3}}, [script]).fit()
    print(*(f"{event.kind}: {event.message}" for event in result.events), sep="\n")
    lost = [event for event in result.events if event.kind in ("eviction", "death")]
    assert [event.worker for event in lost] == [victim.id for victim in victims]
    assert "cannot reach each other" in lost[0].message
    assert script.steps == list(range(1, 11))
    assert not events(result, "rollback")
    assert_same_bits(result, LocalTrainer(Noisy(), config).fit())
    print("same bits")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
