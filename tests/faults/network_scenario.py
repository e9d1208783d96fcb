"""Run by test_network.py, as process 1 of a network namespace that has no route out."""

import sys
from pathlib import Path

from elastic import ElasticTrainer
from tests.support.faults import Script, events, members, settled
from tests.support.local import LocalTrainer
from tests.support.network import HEAD, Network
from tests.support.reference import assert_same_bits
from tests.support.tasks import Noisy


def main(folder):
    network = Network(folder, cpus=[1, 1, 1])
    victims = []

    def cut_between_two(trainer):
        older, _, younger = members(trainer)
        victims.append(younger)
        network.cut(younger.address, [older.address])

    def partition(trainer):
        victims.append(victim := members(trainer)[0])
        network.cut(victim.address, [HEAD, *(set(network.nodes) - {victim.address})])

    def lose_node(trainer):
        victims.append(victim := members(trainer)[0])
        network.nodes[victim.address].kill()

    def mend(trainer):
        network.heal(victims[-1].address)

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
