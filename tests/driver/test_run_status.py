import pytest

from elastic.coordinator.run_status import worker_infos
from elastic.protocol.membership import (
    Assignment,
    CoordinatorSnapshot,
    CoordinatorState,
    Member,
    Plan,
    Replica,
    WorkerStatus,
)


@pytest.mark.parametrize(("holds", "state"), [(1, "starting"), (None, "starting"), (3, "training")])
def test_a_spare_that_comes_back_trains_only_once_it_has_the_current_state(holds, state):
    replicas = tuple(Replica(n, (Member(n, "node", "127.0.0.1", 1),)) for n in (0, 1))
    plan = Plan(3, replicas, holders=frozenset([0]), lineage=1, train=True)
    snapshot = CoordinatorSnapshot(
        CoordinatorState(2, plan=plan),
        {n: Assignment(1, replicas[n], plan) for n in (0, 1)},
        {
            0: WorkerStatus(0, port=1, built=0, holds=1),
            1: WorkerStatus(1, port=1, built=1, holds=holds),
        },
    )
    assert [worker.state for worker in worker_infos(snapshot)] == ["training", state]
