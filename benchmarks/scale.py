"""The coordinator's time for a change of membership, and a step's traffic, at 8 to 1,024 workers.

    python -m benchmarks.scale

It drives the real state machine, reduction routes and vote encoding, with no processes. Nodes
have 8 workers, each worker has 2 micro-batches, and the gradient is 40 buckets of 25 MiB.
"""

import math
import pickle
import time
from dataclasses import replace

from elastic.comm.gather import FRAME
from elastic.membership.coordinator import Coordinator
from elastic.protocol import membership as m
from elastic.step.loss_stats import LossStats
from elastic.step.reduce.routes import hops
from elastic.step.reduce.shares import cut_tree
from elastic.step.vote import Ballot, BoundaryRequest

PER_NODE = 8
BUCKETS = 40
BUCKET = (25 << 20) // 4


def change_of_membership(workers: int) -> tuple[float, int]:
    """Seconds of deciding from a death to the next plan, and one assignment's bytes."""
    rules = m.Rules(
        replica_size=1,
        min_workers=1,
        spares=0,
        silence_timeout_s=15,
        hang_timeout_s=600,
        startup_timeout_s=900,
        max_failures=5,
    )
    coordinator = Coordinator(rules, m.CoordinatorSnapshot(m.CoordinatorState(workers)), 0)
    coordinator.decide(0, [])
    statuses = [
        m.WorkerStatus(n, f"{n // PER_NODE:056x}", "10.0.0.1", 1, phase="idle")
        for n in range(workers)
    ]
    coordinator.decide(0, list(statuses))
    statuses = [replace(s, built=s.worker, holds=1, assignment=9) for s in statuses]
    coordinator.decide(0, list(statuses))
    aborted: list[m.Input] = [replace(status, left=1, broken="aborted") for status in statuses[1:]]
    began = time.perf_counter()
    coordinator.decide(0, [m.Died(0, "killed")])
    commands = coordinator.decide(0, aborted)
    seconds = time.perf_counter() - began
    assignments = [command.assignment for command in commands if isinstance(command, m.Tell)]
    assert len(assignments) == workers - 1
    assert all(assignment.plan and assignment.plan.generation == 2 for assignment in assignments)
    return seconds, len(pickle.dumps(assignments[0]))


def reduction(workers: int) -> tuple[int, float, float]:
    """The busiest sampled worker's messages, and gradients sent in all and off its node."""
    nodes = tuple(str(n // PER_NODE) for n in range(workers))
    shares = cut_tree(2 * workers, (1.0,) * workers)
    worst = (0, 0.0, 0.0)
    for rank in {0, 1, workers // 2, workers - 1}:
        sent = []
        for hop in hops(rank, nodes, shares.rounds[-1], shares.leaves, BUCKET):
            sent += [link for link in hop.to_owners for _ in link.subtrees] + list(hop.from_holders)
        sizes = [(k.stop - k.start, nodes[k.peer] != nodes[rank]) for k in sent if k.peer != rank]
        away = sum(size for size, crosses in sizes if crosses)
        worst = max(worst, (len(sizes) * BUCKETS, sum(s for s, _ in sizes) / BUCKET, away / BUCKET))
    return worst


def vote(workers: int) -> tuple[int, int]:
    """The rounds of a vote, and the bytes that one worker sends in it."""
    losses = {index: LossStats(8.0, 1.5, {}) for index in range(2)}
    ballot = Ballot.blank(BoundaryRequest())._replace(losses=losses, used=2**300 - 1, norms=[1.0])
    size = len(pickle.dumps([ballot]))
    rounds = math.ceil(math.log2(workers))
    return rounds, sum(max(FRAME, min(2**r, workers - 2**r) * size) for r in range(rounds))


if __name__ == "__main__":
    print(
        "| Workers | Deciding | One assignment | Reduction: messages | gradients sent "
        "| off the node | Vote: rounds | sent |"
    )
    print("|---" * 8 + "|")
    for size in (8, 32, 128, 512, 1024):
        seconds, assignment = min(change_of_membership(size) for _ in range(5))
        messages, sent, away = reduction(size)
        rounds, ballots = vote(size)
        print(
            f"| {size:,} | {seconds * 1000:.1f} ms | {assignment / 1024:.0f} KiB "
            f"| {messages:,} | {sent:.2f} | {away:.2f} | {rounds} | {ballots / 1024:.0f} KiB |"
        )
