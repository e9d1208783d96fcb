"""What must hold in every simulated history, judged by what the workers really have."""

import re

from tests.membership.simulated_process import STEPS, require

_LOST = ("eviction", "death")


def agree(one, other):
    return one[: len(other)] == other[: len(one)]


class Promises:
    def __init__(self, world):
        self.world, self.setting = world, world.setting
        self.workers, self.folder, self.verdicts = world.workers, world.folder, world.verdicts
        self.plans, self.last = {}, None
        self.finals = {}
        """By lineage: the longest chain that a vote has made final."""
        self.excuses = set()
        self.end, self.could_save, self.has_failed = None, 0, False
        self.events = []
        """Those that have been in a journal."""
        self.may_go_back = False
        """Until the next lineage, the states in memory do not count."""
        self.is_protected = False
        """The history's only loss is one that copies in memory must make up for."""

    @property
    def final(self):
        return self.finals[self.last.lineage] if self.last else ()

    # What the workers have

    def note_final(self, lineage, chain):
        require(agree(chain, self.finals[lineage]), "a final step was redone in its lineage")
        self.finals[lineage] = max(chain, self.finals[lineage], key=len)

    def best_replica(self, record, plan):
        """The last final step of the plan's replicas that are whole, as far as the coordinator has
        let them live."""
        assignments = record.snapshot.assignments
        steps = [0]
        for replica, workers in zip(plan.replicas, self.workers.by_replica(plan), strict=True):
            is_kept = all(
                w.id in assignments and assignments[w.id].is_in(replica.id) for w in replica.members
            )
            if is_kept and all(p.alive and p.sound and p.status.holds is not None for p in workers):
                steps.append(min(p.outbox.final for p in workers))
        return max(steps)

    def best_shards(self, processes):
        """The last final step that these workers have shards for, or -1, and whether it is the tip.

        That takes a survivor of the last plan, a periodic copy, or one that the plan began from.
        """
        last, final = self.last, self.final
        members = {replica.id for replica in last.replicas}

        def is_current(copy):
            each = copy.description
            is_member = each.replica in members
            return is_member and (each.replica in last.holders or each.holds == last.generation)

        live = filter(None, (self.world.copies.parting_copy(p) for p in processes if p.replica))
        copies = [*filter(is_current, live), *(c for p in processes for c in p.store.values())]
        best = (-1, False)
        for one in (copy for copy in copies if agree(copy.chain, final)):
            is_tip = is_current(one)
            state = one.description.state
            is_periodic = (one.description.replica, one.outbox.lineage) == (None, last.lineage)
            if is_tip or is_periodic or (last.recovery and last.recovery.state == state):
                positions = {
                    each.position
                    for each in (copy.description for copy in copies)
                    if each.state == state or (one.verdict and each.held == state)
                }
                if len(positions) == self.setting.size:
                    best = max(best, (min(len(one.chain), len(final)), is_tip))
        return best

    def note_only_loss(self, victim, with_node):
        replica = victim.replica
        siblings = [self.workers.processes[each.id] for each in replica.members] if replica else []
        spans = len({process.status.node for process in siblings}) > 1
        has_trained = victim.running and all(process.status.proven for process in siblings)
        self.is_protected = self.setting.memory_every and has_trained and (spans or not with_node)

    # What the coordinators do. Their journal has it by the time of each call.

    def follow(self, host):
        record = host.journal.record
        state = record.snapshot.state
        new = record.events[max(0, len(self.events) - record.first_event) :]
        self.events += new
        self.may_go_back |= state.distrusts_after is not None or state.failed_recoveries > 1
        if self.setting.mood == "drains":
            require(not state.failures, "a drain counted as a failure")
        self.verdicts.follow(state, new)
        if host is self.world.host and state.failure and not self.has_failed:
            self.note_failure(state)
        if record.end and not self.end:
            self.end = record.end
            if state.plan:
                self.could_save = max(self.could_save, self.best_replica(record, state.plan))

    def check_spawn(self, host, avoid_nodes):
        self.follow(host)
        self.verdicts.check_spawn(avoid_nodes)

    def check_dismissal(self, host, number):
        """Judged by the workers that the coordinator believes to be alive."""
        self.follow(host)
        processes, record = self.workers.processes, host.journal.record
        why = "".join(e.message for e in self.events if e.worker == number and e.kind in _LOST)
        if "went silent" in why and not self.end:
            self.world.silence.check_eviction(record, processes[number])
        if self.end or self.may_go_back or not self.last or number not in processes:
            return
        said, status = processes[number].said.get(host), processes[number].status
        is_known = said and (said.holds, said.copies) == (status.holds, status.copies)
        if self.setting.size == 1 or not (processes[number].alive and is_known):
            return
        rest = [processes[each] for each in record.snapshot.assignments if each in processes]
        before, after = self.best_shards([*rest, processes[number]])[0], self.best_shards(rest)[0]
        saved = len(self.folder.saved)
        if not why:
            require(max(after, saved) >= before, "steps were dismissed with a worker")
        elif silence := re.search(r"did not answer for (.*) s", why):
            is_early = float(silence[1]) < self.world.rules.hang_timeout_s
            is_needed = after < 0 and before > saved
            require(not (is_early and is_needed), "the last copy of a shard got no time to wake")

    def check_plan(self, host, plan):
        self.follow(host)
        earlier = self.last
        if plan.lineage == plan.generation:
            start = self.start_of(plan)
            if earlier and not self.may_go_back:
                self.check_rollback(host.journal.record, plan, len(start))
            self.finals[plan.lineage], self.may_go_back = start, False
        self.verdicts.check_plan(plan)
        self.plans[plan.generation] = self.last = plan

    def start_of(self, plan):
        if not plan.recovery:
            return self.folder.restore(plan.checkpoint)
        return self.world.copies.chains[plan.recovery.state]

    def check_rollback(self, record, plan, step):
        best = self.best_replica(record, self.last)
        require(best <= len(self.folder.saved), "steps were lost while a replica had them")
        best, is_tip = self.best_shards(self.workers.living())
        has_rested = not self.last.train and step >= best  # its members may have been let go
        require(has_rested or not is_tip, "a lineage ended though each position had a survivor")
        require(step >= best, "steps were lost while copies had them")
        had_to_read = step > best or has_rested
        require(plan.recovery or had_to_read, "storage was read though copies would do")
        if self.is_protected:
            self.world.seen["protected loss"] += 1
            lost = len(self.final) - step
            require(lost <= self.setting.memory_every, "more steps repeat than copies allow")
            require(plan.recovery or best >= 0, "one loss has left too few copies")

    def note_ending(self, host, end):
        """A stop, or a wait for workers, saves the shards if there are workers for a replica."""
        self.follow(host)
        if not self.last or self.may_go_back or (end.error and not end.starved):
            return
        statuses = host.journal.record.snapshot.statuses
        booted = [p for p in self.workers.living() if p.id in statuses and statuses[p.id].port]
        if len(booted) >= self.setting.size and not any(p.is_stuck for p in booted):
            self.could_save = self.best_shards(booted)[0]

    def note_failure(self, state):
        """A joiner's error may end the run if no veteran is left, and no other copy or try."""
        self.has_failed = True
        if not self.setting.is_harmful or not state.plan:
            return
        replicas = zip(state.plan.replicas, self.workers.by_replica(state.plan), strict=True)
        held = [
            (replica.id, any(p.status.error for p in workers))
            for replica, workers in replicas
            if all(p.alive and not p.killed and p.status.holds is not None for p in workers)
        ]
        has_veteran = any(number in state.veterans for number, _ in held)
        has_try = state.failures < self.setting.max_failures
        sound = [process for process in self.workers.living() if not process.status.error]
        step = max((len(process.chain) for process in self.workers.living()), default=0)
        has_copy = not all(raised for _, raised in held) or self.best_shards(sound)[0] >= step
        if held and not has_veteran and not (has_try and has_copy):
            self.excuses.add("TaskError")

    # The end

    def judge(self):
        end, saved, events, seen = self.end, self.folder.saved, self.folder.events, self.world.seen
        seen.update(event.kind for event in events)
        seen[end.error or "no error"] += 1
        require("bug of ours" not in end.message, end.message)
        require(len(set(events)) == len(events), "an event is there twice")
        if "storage" not in self.excuses:
            require(len(saved) >= self.could_save, "the run ended without saving its last step")
        if self.setting.mood in ("harmless", "drains"):
            rollbacks = [event.message for event in self.events if event.kind == "rollback"]
            require(all(": 0 steps repeat" in each for each in rollbacks), "steps were repeated")
            require(len(saved) >= len(self.final), "the run ended without saving its last step")
        self.verdicts.judge(end)
        if end.error:
            require(self.may_fail(), f"the run failed: {end.message}")
            seen["saved, then failed"] += (
                bool(saved) and self.folder.newest.generation not in self.plans
            )
        elif "stop" not in self.excuses:
            require(len(saved) == STEPS, "the run ended early")
        if not end.error and saved:
            require(self.folder.rows[len(saved)]["chain"] == saved, "the history is another's")
            require(all(at in self.folder.rows for at in range(1, len(saved))), "it has a hole")
            if (driver := self.world.driver).end:
                require(driver.cursor.step >= len(saved), "the driver missed the last rows")

    def may_fail(self):
        end, is_harmful = self.end, self.setting.is_harmful
        if end.starved and self.setting.nodes:
            state = self.world.record.snapshot.state
            nodes = self.workers.nodes - len(state.drained_nodes | self.workers.dead_nodes)
            tie = state.dispute.replicas * self.setting.size if state.dispute else 0
            return nodes * self.setting.per_node < max(self.setting.least, tie)
        is_hopeless = self.world.seen["outvoted"] or "task" in self.world.numbers.defects
        gave_up = "Giving up" in end.message and (is_harmful or is_hopeless)
        lost = end.error == "CheckpointError" and self.excuses & {"storage", "stop"}
        was_harmed = is_harmful or self.world.seen["conviction"]
        return gave_up or (lost and was_harmed) or end.error in self.excuses
