"""The simulator's run folder and its writer, around the real CheckpointKeeper."""

from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from elastic.errors import CheckpointError
from elastic.protocol import inbox as i
from elastic.protocol import membership as m
from elastic.protocol.records import StepMark
from elastic.rundir import checkpoints
from elastic.rundir.keeper import CheckpointKeeper
from tests.membership.simulated_process import require

LEASE = SimpleNamespace(renew=lambda: None, note_saved=lambda _: None, guarded=lambda work: work())


@dataclass(frozen=True)
class Files:
    """As much of `elastic.rundir.storage.Folder` as manifests need, in memory."""

    contents: dict = field(default_factory=dict)
    parts: tuple = ()
    path = ""
    filesystem = SimpleNamespace(get_file_info=lambda selector: [])

    def __truediv__(self, name):
        return Files(self.contents, (*self.parts, name))

    def names(self):
        depth = len(self.parts)
        return sorted({path[depth] for path in self.contents if path[:depth] == self.parts})

    def exists(self, name):
        return name in self.names()

    def read(self, name):
        return self.contents[*self.parts, name]

    def write(self, name, data):
        self.contents[*self.parts, name] = data

    def delete(self, name):
        self.contents.pop((*self.parts, name), None)


@dataclass
class Folder:
    chains: dict
    """What the workers have written for each checkpoint, whole or not."""
    files: Files = field(default_factory=Files)
    rows: dict = field(default_factory=dict)
    events: list = field(default_factory=list)
    ever_saved: set = field(default_factory=set)
    """The steps of the whole checkpoints, with those that were pruned."""
    writer: object = None
    """The one that has the lease."""

    @property
    def checkpoints(self):
        """The whole ones, oldest first."""
        return {name: self.chains[name] for name in checkpoints.names(self.files / "checkpoints")}

    @property
    def newest(self):
        return max(self.checkpoints, default=None)

    @property
    def saved(self):
        return self.chains.get(self.newest, ())

    def restore(self, name):
        whole = {None: ()} | {str(each): chain for each, chain in self.checkpoints.items()}
        require(name in whole, "the checkpoint to restore is gone")
        return whole[name]


class Writer:
    """Does its jobs in order and late, and loses what it has not flushed with its process."""

    def __init__(self, host):
        self.host, self.world, self.folder = host, host.world, host.world.folder
        self.folder.writer = self
        self.table, self.events = dict(self.folder.rows), list(self.folder.events)
        self.mark, self.count, self.free_at = None, 0, 0.0
        self.keeper = CheckpointKeeper(self.folder.files, self.world.setting.keep, self._nothing)
        self.keeper.newest = host.journal.record.newest
        self.world.after(2, self.beat)

    def later(self, job):
        def run():
            if self.host.alive and self.folder.writer is self:
                job()

        self.host.may_die()
        self.free_at = max(self.free_at, self.world.now + self.world.delay())
        self.world.at(self.free_at, run)

    def beat(self):
        if self.host.alive and self.folder.writer is self:
            self.flush()
            self.world.after(2, self.beat)

    def flush(self):
        self.folder.rows, self.folder.events = dict(self.table), list(self.events)
        self.host.post(i.Stored(self.mark, self.count))

    def go_on_from(self, mark, rewind):
        def go_on():
            step = mark.step if rewind else max([mark.step, *self.table])
            self.table = {at: row for at, row in self.table.items() if at <= step}
            self.mark = StepMark(mark.lineage, step)

        self.later(go_on)

    def add_rows(self, rows):
        def add():
            for row in (row for row in rows if row["step"] > self.mark.step):
                before = self.table.get(row["step"] - 1, {"chain": ()})["chain"]
                require(row["chain"][:-1] == before, "the history has a hole, or two lineages")
                self.table[row["step"]] = row
                self.mark = StepMark(self.mark.lineage, row["step"])

        self.later(add)

    def add_events(self, events, count, may_repeat=False):
        def add():
            self.events += [event for event in events if not (may_repeat and event in self.events)]
            self.count = count

        self.later(add)

    def rows(self, after, last):
        return [self.folder.rows[at] for at in range(after + 1, last + 1) if at in self.folder.rows]

    def commit(self, parts, manifest, trusted):
        def commit():
            first = parts[0]
            if first.name != self.folder.newest and self.world.storage_fails(first):
                first = replace(first, failure="the disk is full")
            self.flush()
            failure, name = self.keeper.commit(LEASE, [first, *parts[1:]], {}, trusted)
            if name == first.name and not failure:
                row = self.table.get(name.step, {"chain": ()})
                require(row["chain"] == self.folder.chains[name], "a checkpoint is off the history")
                self.folder.ever_saved.add(name.step)
            self.host.post(i.CheckpointOutcome(parts[0], failure, name))

        self.later(commit)

    def find_newest(self, wanted):
        def find():
            try:
                if wanted.up_to is not None:
                    self.keeper.discard_after(LEASE, wanted.up_to, wanted.may_restart)
                    self.folder.ever_saved &= set(range(wanted.up_to + 1))
                    self.world.verdicts.check_discard(wanted.up_to)
                found = self.keeper.find()
            except CheckpointError as error:
                self.host.post(i.Fail(error))
            else:
                self.host.post(m.Restore(found and found[0]))

        self.later(find)

    def finish_after_commits(self, end):
        self.world.promises.note_ending(self.host, end)
        self.later(lambda: self.host.post(i.Finish(end)))

    def flush_soon(self):
        self.later(self.flush)

    def after_queue(self, work, argument):
        self.later(lambda: work(argument))

    def _nothing(self, *_):
        pass

    begin_span = renew_probe = sweep = fail_overdue = _nothing
