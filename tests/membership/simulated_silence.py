"""Nodes whose packets are all dropped, the pings that find them, and what is promised of those."""

from elastic.protocol.pings import PingResult
from tests.membership.simulated_process import require

RAY_NOTICES_S = 20


class Silence:
    def __init__(self, world):
        self.world, self.workers = world, world.workers
        self.until = {}
        """When each node that has gone silent comes back."""
        self.unanswered = set()
        """The nodes that have really been out of reach for the whole of a ping."""
        self.deaf = set()
        """The one side, if any, whose pings are all lost."""

    def begin(self, node):
        world = self.world
        seconds = world.random.choice([0.5, 2, 4, 9, RAY_NOTICES_S])
        self.until[node] = max(self.until.get(node, 0), world.now + seconds)
        for process in self.workers.processes.values():
            if process.status.node == node:
                process.frozen_until = max(process.frozen_until, self.until[node])
        if seconds == RAY_NOTICES_S:
            world.after(seconds - 0.1, self.workers.lose_node, node)

    def nodes(self):
        return {node for node, until in self.until.items() if until > self.world.now}

    def ping(self, ping, side, report):
        """A worker's address is the name of its node."""
        world, node = self.world, ping.address
        wait_s = max(0.01, self.until.get(node, 0) - world.now)
        is_away = wait_s > ping.timeout_s or node in self.workers.dead_nodes
        self.unanswered |= {node} if is_away else set()
        answered = not (is_away or side in self.deaf)
        world.seen["ping answered"] += answered
        world.after(
            wait_s if answered else ping.timeout_s, report, PingResult(ping.number, side, answered)
        )

    def witness(self, process, ping):
        def note(process, result):
            process.notes.append(result)
            self.workers.answer(process)

        self.ping(ping, process.status.node, lambda r: self.workers.later(0, note, process, r))

    def check_eviction(self, record, process):
        """Judged by the workers that the coordinator believes to be alive."""
        node, processes = process.status.node, self.workers.processes
        promises = self.world.promises
        self.world.seen["silent node"] += 1
        require(node in self.unanswered, "a node that could be reached was taken for silent")
        if promises.last and not promises.may_go_back:
            known = [processes[each] for each in record.snapshot.assignments if each in processes]
            gone = [p for p in self.workers.living() if p.status.node == node and p not in known]
            before, after = promises.best_shards(known + gone), promises.best_shards(known)
            require(after[0] >= before[0], "steps were lost in haste, with a silent node")
