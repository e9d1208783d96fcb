"""Running a function on several processes that can form groups."""

import traceback

from ray import cloudpickle

from elastic.comm.store import Rendezvous, bind_backends, host_store
from tests.support.local import FORKS


def _main(payload, rank, rendezvous, pipe):
    bind_backends("127.0.0.1")
    try:
        pipe.send((cloudpickle.loads(payload)(rank, rendezvous), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))
    pipe.recv()  # stay until all are done: leaving would cut the others off


def on_ranks(size, function, absent=(), timeout_s=120):
    """Each rank's `function(rank, rendezvous)`. Ranks in `absent` are not expected to return."""
    store = host_store("127.0.0.1")
    rendezvous = Rendezvous("127.0.0.1", store.port, "test", connect_s=900, wait_s=900)
    pipes = [FORKS.Pipe() for _ in range(size)]
    processes = [
        FORKS.Process(target=_main, args=(cloudpickle.dumps(function), rank, rendezvous, theirs))
        for rank, (_, theirs) in enumerate(pipes)
    ]
    try:
        for process, (_, theirs) in zip(processes, pipes, strict=True):
            process.start()
            theirs.close()
        results = []
        for rank, (ours, _) in enumerate(pipes):
            if rank not in absent:
                assert ours.poll(timeout_s), f"rank {rank} is stuck"
                result, failure = ours.recv()
                assert failure is None, failure
                results.append(result)
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()
