"""Our side of NCCL, against stubs that behave as it does when a peer goes silent."""

import ast
import os
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from elastic import ClusterError
from elastic.comm import mesh, nccl
from elastic.comm.generation import ReplicaBroken
from elastic.comm.group import GroupBroken
from elastic.comm.store import Rendezvous
from elastic.state import transfer
from tests.support import stub_nccl
from tests.support.devices import as_on_a_gpu
from tests.support.faults import Fault, events, me, settled, until
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Noisy, Tokens

CPU = torch.device("cpu")
NCCL_ERROR = (
    "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:93, unhandled system error "
    "(run with NCCL_DEBUG=INFO for details), NCCL version 2.28.9\n"
    "ncclSystemError: System call (e.g. socket, malloc) or external library call failed.\n"
    "Last error:\nError while creating shared memory segment /dev/shm/nccl-x (size 9637888)"
)
CAUSE = "Error while creating shared memory segment"


class Stuck(stub_nccl.Backend, stub_nccl.IdleStream):
    """A backend and its stream. No kernel ends before the abort, and a full queue blocks."""

    def __init__(self, room):
        self.room, self.queued, self.calls_after_abort = room, 0, []
        self.aborted = threading.Event()

    def __call__(self, *_):
        return self

    def send(self, tensors, peer, tag):
        self._note("send")
        self.queued += 1
        if self.queued > self.room:
            self.aborted.wait(60)

    def _end_coalescing(self):
        self._note("_end_coalescing")
        return stub_nccl.DONE

    def _note(self, call):
        if self.aborted.is_set():
            self.calls_after_abort.append(call)

    def record_event(self):
        return self

    def query(self):
        return not self.queued or self.aborted.is_set()

    def synchronize(self):
        until(self.query)

    def abort(self):
        self.aborted.set()


@pytest.fixture
def install(monkeypatch):
    monkeypatch.setattr(Rendezvous, "store", lambda *_: None)
    return partial(stub_nccl.install, patch=partial(monkeypatch.setattr, raising=False))


@pytest.fixture
def connected(install):
    def connected(backend):
        install(backend, backend)
        room, backend.room = backend.room, 99
        backend.query = lambda: True
        backend.synchronize = lambda: None
        group = nccl.NcclGroup(Rendezvous("", 0, "", 1, 1), 0, 2, CPU)
        group.connect()
        del backend.query, backend.synchronize
        backend.room, backend.queued = room, 0
        return group

    return connected


def started(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


@pytest.mark.parametrize("room", [100, 3], ids=["few-in-flight", "blocked-in-a-batch"])
def test_an_abort_gets_through_whatever_is_in_flight(connected, room):
    backend, outcome = Stuck(room), []
    group = connected(backend)

    def post():
        try:
            for _ in range(200):
                group.exchange([(1, torch.ones(1))] * 2, [])
        except GroupBroken as error:
            outcome.append(str(error))

    poster, most = started(post), min(room + 1, 2 * 8)
    until(lambda: backend.queued >= most)
    aborter = started(group.abort)
    for thread in (aborter, poster):
        thread.join(10)
    assert backend.aborted.is_set()
    until(lambda: not group._calling.locked())
    assert outcome == ["the group was aborted"]
    assert (backend.queued, backend.calls_after_abort) == (most, [])


@pytest.mark.timeout(20)
def test_an_error_in_the_background_ends_the_wait_with_nccls_words(connected, monkeypatch):
    group = connected(backend := Stuck(100))
    monkeypatch.setattr(nccl, "last_error", lambda: CAUSE, raising=False)
    group.exchange([(1, torch.ones(1))], [])
    backend.error = "COMM_ERROR"
    with pytest.raises(GroupBroken, match=CAUSE):
        group.confirm()


def test_ranks_that_share_a_gpu_pose_as_different_hosts():
    def work(rank, rendezvous):
        nccl.configure(5)
        alone = os.environ.get("NCCL_HOSTID")
        nccl.configure(5, shares_gpu=True)
        return alone, os.environ["NCCL_HOSTID"], os.environ["NCCL_NET"]

    alone, hosts, nets = zip(*on_ranks(2, work), strict=True)
    assert (alone, len(set(hosts)), nets) == ((None, None), 2, ("Socket", "Socket"))


class Watched(stub_nccl.OverGloo):
    """Refuses a link that is first used in mid-step, and a batch of too many messages."""

    log, fails = None, False

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options)
        self.rank, self.size, self.links = rank, size, set()

    def allreduce(self, tensors):
        assert not tensors[0].numel(), "a collective connects links of its own"
        return super().allreduce(tensors)

    def _end_coalescing(self):
        if self.fails and me() == 0:
            raise RuntimeError(NCCL_ERROR)
        used = {(call, peer) for call, _, peer in self.batch}
        if all(tensor.nbytes == 4 and not tensor.any() for _, (tensor,), _ in self.batch):
            self.links |= used
        assert used <= self.links, "a link was first used without a probe"
        with open(self.log, "a") as file:
            peers = sorted({peer for _, peer in self.links})
            print(repr((self.size, self.rank, peers, len(self.batch))), file=file)
        return super()._end_coalescing()


class OnStub(Noisy):
    log, fails = os.devnull, False

    def setup(self, device):
        super().setup(device)
        Watched.log, Watched.fails = self.log, self.fails
        stub_nccl.install(Watched)
        transfer._CHUNK = 512
        as_on_a_gpu(partial(nccl.NcclGroup, device=CPU))


def test_a_run_links_only_its_routes_and_moves_state_in_bounded_batches(fit, tmp_path):
    log, two_nodes = tmp_path / "batches", {"node_of": lambda worker: f"node-{worker // 2}"}
    result = fit(OnStub(log=log, width=120), 4, cluster=two_nodes, train=GATED)
    assert len(events(result, "regroup")) == 1
    assert_same_bits(result, fit(Noisy(width=120), train=GATED))
    batches = [ast.literal_eval(line) for line in Path(log).read_text().splitlines()]
    # Rank 0 gave all others the state. Beyond that, ranks 1 and 2 have no route in common.
    links = {rank: peers for _, rank, peers, _ in batches}
    assert links == {0: [1, 2, 3], 1: [0, 3], 2: [0, 3], 3: [0, 1, 2]}
    assert 32 < max(messages for *_, messages in batches) <= 64


def test_a_kill_and_a_join_on_the_stub_keep_the_bits(fit, undisturbed):
    task = OnStub(faults=[Fault(1, 3, "reduce")])
    result = fit(task, (1, 3), {2: settled(3), 6: settled(3)}, train=GATED)
    assert [event.worker for event in events(result, "death")] == [1]
    assert_same_bits(result, undisturbed(Noisy(), train=GATED))


def test_nccls_own_cause_reaches_the_events_and_the_error(fit, tmp_path):
    with pytest.raises(ClusterError, match="Giving up"):
        fit(OnStub(fails=True), 2, faults={"max_failures": 1})
    (log,) = tmp_path.glob("*/events.jsonl")
    assert (
        sum(CAUSE in line and "NCCL failed" in line for line in log.read_text().splitlines()) == 1
    )


def test_so_does_the_cause_of_a_meshs_failure(fit):
    class Failing(Tokens):
        def loss(self, model, batch):
            raise dist.DistBackendError(NCCL_ERROR)

    sections = {"mesh": {"shard": 2}, "faults": {"max_failures": 0}, "train": GATED}
    with pytest.raises(ClusterError, match=f"lost touch.*{CAUSE}"):
        fit(Failing(), 2, **sections)


def test_a_mesh_asks_for_blocking_communicators_and_an_abort_ends_the_wait(install, monkeypatch):
    install(stub_nccl.Backend)
    asked, release = [], threading.Event()

    def init_process_group(backend, pg_options, **_):
        asked.append((backend, pg_options.config.blocking))
        release.wait(20)
        raise RuntimeError("timed out")

    monkeypatch.setattr(dist, "init_process_group", init_process_group)
    own = mesh.Mesh(Rendezvous("", 0, "", 1, 1), 0, 2, 1, torch.device("cuda", 0))
    own.siblings.connect = own._shard_ranks.connect = lambda: None
    started(lambda: (until(lambda: asked), own.abort()))
    with pytest.raises(ReplicaBroken, match="aborted"):
        own.connect()
    assert (asked, own.half_formed) == ([("nccl", 1)], True)
    release.set()


def test_a_mesh_aborts_each_communicator_once(install):
    install(stub_nccl.Backend)
    own, aborts = mesh.Mesh(Rendezvous("", 0, "", 1, 1), 0, 2, 1, torch.device("cuda", 0)), []
    own._backends = [stub_nccl.Backend(None, 0, 2, None) for _ in range(3)]
    for number, backend in enumerate(own._backends):
        backend.abort = partial(aborts.append, number)
    for thread in [started(own.abort) for _ in range(4)]:
        thread.join()
    assert sorted(aborts) == [0, 1, 2]


def test_the_warm_up_enters_each_kind_of_collective_in_two_sizes():
    def work(rank, rendezvous):
        own = mesh.Mesh(rendezvous, rank, 2, 1, CPU)
        own.connect()
        before = own.collectives()
        for name in ("shard", "tensor"):
            mesh._warm_up(own.device_mesh.get_group(name), CPU)
        return own.collectives() - before

    assert on_ranks(2, work) == [6, 6]
