import subprocess
import sys
from dataclasses import replace

from elastic.protocol.membership import (
    Assignment,
    Member,
    Plan,
    Replica,
    WorkerStatus,
    is_stranded,
    lifecycle_state,
)
from elastic.protocol.states import LifecycleState

REPLICA = Replica(5, (Member(0, "node", "127.0.0.1", 1),))
PLAN = Plan(3, (REPLICA,), holders=frozenset(), lineage=3, train=True)
BOOTED = WorkerStatus(0, port=1)
BUILT = replace(BOOTED, built=REPLICA.id)
HOLDING = replace(BUILT, holds=PLAN.generation)
IN_REPLICA = Assignment(1, REPLICA)
IN_PLAN = Assignment(2, REPLICA, PLAN)


def test_a_new_worker_passes_through_every_state_in_order():
    moments = [
        (Assignment(), None),
        (Assignment(), WorkerStatus(0)),
        (Assignment(), BOOTED),
        (IN_REPLICA, BOOTED),
        (IN_REPLICA, BUILT),
        (IN_PLAN, BUILT),
        (IN_PLAN, HOLDING),
    ]
    assert [lifecycle_state(*moment, PLAN) for moment in moments] == list(LifecycleState)


def test_the_end_of_a_generation_or_a_replica_takes_a_worker_back():
    without_it = replace(PLAN, generation=4, replicas=())
    assert lifecycle_state(IN_PLAN, HOLDING, without_it) is LifecycleState.READY
    assert lifecycle_state(Assignment(3), HOLDING, PLAN) is LifecycleState.UNASSIGNED
    assert is_stranded(Assignment(3), HOLDING)
    assert not is_stranded(Assignment(3), BOOTED)
    assert not is_stranded(IN_PLAN, HOLDING)


def test_the_protocol_and_the_coordinator_import_only_the_standard_library():
    program = """
import importlib, pkgutil, sys
before = set(sys.modules)
for package in map(importlib.import_module, ["elastic.protocol", "elastic.membership"]):
    for module in pkgutil.iter_modules(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "elastic\n"
