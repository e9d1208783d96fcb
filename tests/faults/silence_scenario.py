"""Run by test_network.py, as process 1 of a network namespace that has no route out."""

import sys
import time
from collections import Counter
from pathlib import Path

import ray

from elastic import ElasticTrainer
from tests.support.faults import Script, events, members, settled, until
from tests.support.local import LocalTrainer
from tests.support.network import HEAD, Network
from tests.support.reference import assert_same_bits
from tests.support.tasks import Noisy

WORKERS = 3
OUTAGE_S = 5
"""Twice what it takes to find a silent node."""


def main(folder):
    network = Network(folder, cpus=[2, 2])
    victims = []

    def crowded(trainer):
        """The address of the node with two workers, and that of the node with one."""
        return [
            address for address, _ in Counter(w.address for w in members(trainer)).most_common()
        ]

    def stop_a_nodes_workers(trainer):
        processes = network.workers(crowded(trainer)[0])
        assert len(processes) == 2
        for process in processes:
            process.suspend()
        time.sleep(OUTAGE_S)
        for process in processes:
            process.resume()

    def cut_the_coordinator_from_a_node(trainer):
        network.cut(address := crowded(trainer)[0], [HEAD])
        time.sleep(OUTAGE_S)
        network.heal(address)

    def silence_every_copy(trainer):
        for address in network.nodes:
            network.silence(address)
        time.sleep(OUTAGE_S)
        for address in network.nodes:
            network.restore(address)

    def silence_two_workers(trainer):
        address = crowded(trainer)[0]
        victims.extend(w for w in members(trainer) if w.address == address)
        network.silence(address)

    def come_back(trainer):
        settled(2)(trainer)  # a replacement has taken the other node's room
        network.restore(victims[0].address)
        settled(WORKERS)(trainer)
        until(lambda: ray.available_resources().get("CPU") == 1, "the evicted workers' end")

    script = Script(
        {
            2: [settled(WORKERS), stop_a_nodes_workers],
            4: cut_the_coordinator_from_a_node,
            6: silence_every_copy,
            8: silence_two_workers,
            10: come_back,
        }
    )
    config = {
        "run": {"storage_path": str(folder)},
        "train": {
            "steps": 12,
            "global_batch_size": 20,
            "micro_batch_size": 2,
            "eval_every_steps": 2,
        },
        "faults": {"silence_timeout_s": 300, "node_timeout_s": 1},
    }
    result = ElasticTrainer(Noisy(), config | {"scaling": {"max_workers": WORKERS}}, [script]).fit()
    print(*(f"{event.kind}: {event.message}" for event in result.events), sep="\n")
    lost = [event for event in result.events if event.kind in ("eviction", "death")]
    assert sorted(event.worker for event in lost) == sorted(victim.id for victim in victims)
    assert all("its node went silent" in event.message for event in lost)
    assert script.steps == list(range(1, 13))
    assert not events(result, "rollback")
    assert_same_bits(result, LocalTrainer(Noisy(), config).fit())
    print("same bits")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
