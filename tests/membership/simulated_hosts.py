"""What surrounds the simulator's real Supervisor: its process, and its driver."""

from concurrent.futures import Future
from dataclasses import dataclass
from types import SimpleNamespace

from elastic.coordinator.supervisor import Supervisor
from elastic.membership.journal import Journal, Superseded
from elastic.protocol import driver as d
from elastic.protocol import inbox as i
from tests.membership.simulated_folder import Writer
from tests.membership.simulated_process import require


class Killed(BaseException):
    """Ends a coordinator in the middle of whatever it is doing."""


class Host:
    """One coordinator's process: the backend, the store and the inbox of a real Supervisor."""

    node, embedded = "head", False

    def __init__(self, world):
        self.world, self.store = world, self
        self.alive, self.doomed, self.inbox, self.calls = True, False, [], []
        self.last_round, self.is_due = world.now, False
        self.journal = Journal(self, world.launch.first_record)
        self.writer = Writer(self)
        inbox = SimpleNamespace(put=self.post)
        self.supervisor = Supervisor(world.launch, self.journal, self, self.writer, inbox, None)
        self.supervisor._closing = SimpleNamespace(begin_alone=lambda status: None)
        self.post(i.Opened())

    def may_die(self):
        if self.doomed and self.world.random.random() < 0.25:
            raise Killed

    def post(self, message):
        self.inbox.append(message)
        if self.alive and not self.is_due:
            self.is_due = True
            self.world.after(0.01, self.round)

    def call(self, request, then):
        answer = Future()
        answer.add_done_callback(
            lambda done: self.world.after(0, then, None if done.exception() else done.result())
        )
        if self.alive:
            self.calls = [*(call for call in self.calls if not call.done()), answer]
            self.post(i.Call(request, answer))
        else:
            answer.set_exception(d.CoordinatorAway())

    def tick(self):
        if self.alive:
            if self.world.now - self.last_round > 0.4:
                self.round()
            self.world.after(0.5, self.tick)

    def round(self):
        messages, self.inbox, self.is_due = self.inbox, [], False
        elapsed_s, self.last_round = self.world.now - self.last_round, self.world.now
        self.attempt(self.supervisor.round, messages, elapsed_s)

    def attempt(self, work, *arguments):
        try:
            if self.alive:
                work(*arguments)
                self.world.promises.follow(self)
        except (Killed, Superseded) as end:
            self.world.seen["fenced"] += isinstance(end, Superseded)
            self.die()

    def die(self):
        self.alive = False
        for call in (call for call in self.calls if not call.done()):
            call.set_exception(d.CoordinatorAway())
        self.world.note_death(self)

    # The store

    def get(self, key):
        return self.world.store.get(key)

    def put(self, key, value, overwrite=True):
        self.may_die()
        is_new = self.world.store.put(key, value, overwrite)
        self.may_die()
        return is_new

    def keys(self, prefix):
        return self.world.store.keys(prefix)

    def delete(self, key):
        self.world.store.delete(key)

    # The backend

    def start(self, spec, post, workers):
        existing = self.world.workers.existing()
        for stray in existing - set(workers):
            self.world.workers.kill(stray)
        return existing & set(workers)

    def spawn(self, workers, avoid_nodes):
        for number in workers:
            self.may_die()
            self.world.promises.check_spawn(self, avoid_nodes)
            self.world.workers.spawn(number, avoid_nodes)

    def poll(self, worker, receipt):
        self.may_die()
        self.world.workers.poll(self, worker, receipt)

    def tell(self, worker, message):
        self.may_die()
        self.world.send(self, worker, message)

    def ping(self, ping):
        self.may_die()
        self.world.silence.ping(ping, self.node, self.post)

    def kill(self, worker):
        self.may_die()
        self.world.note_kill(self, worker)

    def shortage(self):
        return ""

    def locate(self, status):
        pass

    def show(self, status):
        pass


DEAD = set()
"""The numbers of the drivers that have died, in the history under way."""


@dataclass(frozen=True)
class ProcessId:
    pid: int
    is_visible: bool
    host: str = "laptop"

    def is_running(self):
        return self.pid not in DEAD if self.is_visible else None


class Driver:
    """Fetches, and checks what its callbacks would see."""

    def __init__(self, world, number):
        self.world = world
        process = ProcessId(number, is_visible=world.random.random() < 0.5)
        self.identity = d.Driver(str(number), process, has_callbacks=False, gates=())
        self.cursor, self.steering, self.count = d.Cursor(), (), 0
        self.events, self.end, self.is_attached = [], None, not number

    @property
    def alive(self):
        return self.identity.process.pid not in DEAD

    @property
    def report(self):
        return d.Report(self.identity.id, self.cursor, self.steering)

    def steer(self, request):
        self.count += 1
        self.steering += ((self.count, request),)
        if self.is_attached:
            self.world.host.call(self.report, lambda _: None)

    def call(self):
        if self.alive and self.end is None:
            request = d.Fetch(self.report, self.cursor) if self.is_attached else None
            self.world.host.call(request or d.Attach(self.identity), self.answered)

    def answered(self, answer):
        if not self.alive:
            return
        if isinstance(answer, d.Welcome):
            require(answer.cursor.step <= self.world.shown, "a new driver would miss rows")
            self.cursor, self.is_attached = answer.cursor, True
            self.world.seen["attach"] += 1
        elif isinstance(answer, d.Update):
            self.steering = tuple(each for each in self.steering if each[0] > answer.steered)
            for item in answer.items:
                self.take(item)
            self.end = answer.end
        self.world.after(0.3 if isinstance(answer, d.Update) else 1, self.call)

    def take(self, item):
        if isinstance(item.content, dict):
            require(item.content["step"] == self.cursor.step + 1, "a row was missed or repeated")
            self.world.shown = max(self.world.shown, item.cursor.step)
        else:
            require(item.cursor.events == self.cursor.events + 1, "an event was missed or repeated")
            self.events.append(item.content)
        self.cursor = item.cursor
