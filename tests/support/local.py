"""A cluster without Ray: real processes, groups and kills, forked from a warm server."""

import contextlib
import multiprocessing.forkserver
import os
import random
import signal
import tempfile
import threading
import time
from pathlib import Path
from queue import SimpleQueue

from elastic import ElasticTrainer
from elastic.driver.host import ThreadLink
from elastic.membership.journal import MemoryStore
from elastic.protocol.membership import Died, Drain, Unanswered
from elastic.protocol.pings import start_ping
from elastic.util.environment import environment
from elastic.worker.worker import Worker
from tests.support.faults import STRIKES, until

os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # else a fork could not use CUDA
_ROOT = str(Path(__file__).parents[2])
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.warm"])
JITTER_S = float(os.environ.get("TEST_JITTER_S", 0))
"""Delays each boot by up to this, and each message by a tenth of it, to bring out races."""
_DICE = random.SystemRandom()  # workers seed the module's own generator


def _dawdle(share):
    if JITTER_S:
        time.sleep(_DICE.random() ** 3 * share * JITTER_S)


def _host(number, spec, node, gpu, environment, polls, messages):
    os.environ.update(environment)
    _dawdle(1)
    worker = Worker(number, spec, node, "127.0.0.1", gpu)

    def listen():
        with contextlib.suppress(EOFError, OSError):
            while True:
                worker.tell(messages.recv())
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    with contextlib.suppress(EOFError, OSError):
        while True:
            polls.send(worker.poll(polls.recv()))
    os._exit(0)


class _Process:
    def __init__(self, cluster, number, node):
        (self.polls, polls), (self.messages, messages) = FORKS.Pipe(), FORKS.Pipe()
        gpu = cluster.free_gpus.pop() if cluster.use_gpu else None
        arguments = (number, cluster.spec, node, gpu, dict(os.environ), polls, messages)
        self.process, self.gpu = FORKS.Process(target=_host, args=arguments), gpu
        self.process.start()
        polls.close()
        messages.close()
        self.outgoing, self.has_died = SimpleQueue(), False
        self.posts = SimpleQueue()
        threading.Thread(target=self._read, args=(number, cluster), daemon=True).start()
        threading.Thread(target=self._write, daemon=True).start()

    def _read(self, number, cluster):
        with contextlib.suppress(EOFError, OSError):
            while True:
                heartbeat = self.polls.recv()
                _dawdle(0.1)
                self.posts.get()(heartbeat)  # to the coordinator that asked
        self.has_died = True
        died = Died(number, "its process was killed, or crashed")
        cluster.post(Unanswered(number) if number in cluster.unnoticed else died)
        self.outgoing.put(None)

    def _write(self):
        # On a thread, since a frozen worker's pipe fills up.
        while item := self.outgoing.get():
            _dawdle(0.1)
            with contextlib.suppress(OSError):
                item[0].send(item[1])
        self.polls.close()
        self.messages.close()


class LocalCluster:
    """The driver's host and the coordinator's backend. The coordinator runs on a thread.

    `capacity` is how many workers it runs at once; the rest are pending. `gpus` is how many
    CUDA devices it hands out."""

    embedded = False
    node = "head"
    hash_seed = 0
    """That of the server from which workers fork, whatever a run asks for."""

    def __init__(self, node_of=lambda worker: "node-0", capacity=64, gpus=0):
        self.node_of, self.capacity = node_of, capacity
        self.use_gpu, self.gpus = bool(gpus), gpus
        self.processes, self.pending, self.spared, self.unnoticed = {}, {}, set(), set()
        self.environment = {}
        self.avoided = []
        """The nodes that each request for workers has ruled out."""
        self.store = MemoryStore()
        self.coordinators = 0
        self.decisions = 0
        self.skipped_s = 0.0
        """How far the coordinator's clock is ahead of the supervisor's."""
        self._all, self._lock = [], threading.RLock()

    def launch(self, launch):
        self.spec = launch.spec
        # The server must find `tests` to be warm, also if a test has changed the directory.
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _ROOT]))
        with environment({"PYTHONHASHSEED": str(self.hash_seed), "PYTHONPATH": path}):
            multiprocessing.forkserver.ensure_running()
        self.free_gpus = list(range(self.gpus)) * int(1 / self.spec.config.scaling.gpus_per_worker)
        self.link = _Link(launch, self)
        return self.link

    def start(self, spec, post, workers):
        with self._lock:
            self.post = post
            self.coordinators += 1
            for stray in {*self.pending, *self.processes} - set(workers):
                self.kill(stray)
            for number, host in list(self.processes.items()):
                if host.has_died and number not in self.unnoticed:
                    self.kill(number)
            return {*self.pending, *self.processes}

    def kill_coordinator(self):
        """Returns once its successor has started."""
        count = self.coordinators
        self.link.owner.halt()
        until(lambda: self.coordinators > count, "a new coordinator")

    def spawn(self, workers, avoid_nodes):
        self.avoided.append(avoid_nodes)
        self.pending.update(dict.fromkeys(workers))
        self.resize(self.capacity)

    def resize(self, capacity):
        with self._lock:
            self.capacity = capacity
            while self.pending and len(self.processes) < capacity:
                number = min(self.pending)
                self.processes[number] = _Process(self, number, self.node_of(number))
                alive = [host for host in self._all if not host.polls.closed]
                self._all = [*alive, self.processes[number]]
                if receipt := self.pending.pop(number):
                    self.poll(number, receipt)

    def poll(self, worker, receipt):
        with self._lock:
            if worker in self.pending:
                self.pending[worker] = receipt
            else:
                self.processes[worker].posts.put(self.post)
                self.processes[worker].outgoing.put((self.processes[worker].polls, receipt))

    def tell(self, worker, message):
        if host := self.processes.get(worker):
            host.outgoing.put((host.messages, message))

    def ping(self, ping):
        start_ping(ping, self.node, self.post)

    def kill(self, worker):
        """A worker in `spared` lives on, as one beyond a partition would."""
        with self._lock:
            self.pending.pop(worker, None)
            if host := self.processes.pop(worker, None):
                if worker not in self.spared:
                    host.process.kill()
                self.free_gpus += [host.gpu] * self.use_gpu
            self.resize(self.capacity)

    def signal(self, worker, number=signal.SIGKILL):
        os.kill(self.processes[worker].process.pid, number)

    def drain_node(self, node):
        self.post(Drain(nodes=frozenset([node])))

    def locate(self, status):
        pass

    def shortage(self):
        return f"The cluster has room for {self.capacity}."

    def show(self, status):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.pending.clear()
        for host in self._all:
            host.process.kill()
            host.process.join()


class _Link(ThreadLink):
    def _watch(self, owner):
        cluster, coordinator = self._backend, owner.supervisor.decisions.coordinator
        decide = coordinator.decide

        def shifted(now, inputs):
            commands = decide(now + cluster.skipped_s, inputs)
            cluster.decisions += 1
            return commands

        coordinator.decide = shifted

    def _start(self):
        super()._start()
        self._watch(self.owner)


class LocalTrainer(ElasticTrainer):
    """`ElasticTrainer` on a `LocalCluster`, which is `self.cluster` once `fit()` runs."""

    def __init__(self, task, config, callbacks=(), **cluster):
        super().__init__(task, config, callbacks)
        self._options = cluster

    def fit(self):
        with tempfile.TemporaryDirectory() as self._strikes:
            result = super().fit()
            struck = {int(name) for name in os.listdir(self._strikes)}
        left = [f for i, f in enumerate(getattr(self.task, "faults", ())) if i not in struck]
        assert not left, f"these faults never struck: {left}"
        return result

    def _open_host(self, hash_seed):
        self.cluster = LocalCluster(**self._options)
        self.cluster.environment[STRIKES] = self._strikes
        return self.cluster
