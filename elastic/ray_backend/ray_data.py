"""A Ray Data Dataset, run once in preserved order into a memory-mapped table."""

import contextlib
import os
import queue
import shutil
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import ray

from elastic.errors import TaskError
from elastic.tables import cache
from elastic.tables.spool import BatchSpool, common_schema
from elastic.tables.table import Table, write_table
from elastic.util.private_names import if_still_there

STALL_TIMEOUT_S = 600.0


def convert(dataset: Any, source: str, run_id: str | None) -> Table:
    # Nothing about a Dataset tells whether another one holds the same rows, so a conversion is
    # good for one run only.
    def fill(folder: str, scratch: str) -> None:
        spool = BatchSpool(scratch)
        schema = pa.schema([])
        for block in _blocks(dataset, source):
            if block.num_rows:
                schema = common_schema(schema, block.schema, f"The blocks of {source}")
                for batch in block.to_batches():
                    spool.add(batch)
        write_table(folder, schema, spool.batches_as(schema))

    slot = ["ray.data", run_id or uuid.uuid4().hex, source]
    with cache.entry(slot, version=None, fill=fill, temporary=True) as folder:
        table = Table(folder)
        if run_id is None:
            # Nobody else can find it. The mapping keeps the rows until this process ends.
            shutil.rmtree(os.path.dirname(folder), ignore_errors=True)
        return table


def _blocks(dataset: Any, source: str) -> Iterator[pa.Table]:
    """The blocks come through a thread, so that a pipeline that cannot run is not waited for."""
    results: queue.Queue[Any] = queue.Queue(maxsize=2)
    abandoned = threading.Event()
    last_progress = time.monotonic()

    def progress() -> None:
        nonlocal last_progress
        last_progress = time.monotonic()

    def hand_over(result: Any) -> bool:
        while not abandoned.is_set():
            with contextlib.suppress(queue.Full):
                results.put(result, timeout=0.2)
                return True
        return False

    def run() -> None:
        try:
            for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
                if not hand_over(block):
                    return
            hand_over(None)
        except BaseException as error:
            hand_over(error)

    context = dataset.context
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    with without_cpu_reservations(progress), contextlib.ExitStack() as stack:
        stack.callback(abandoned.set)
        threading.Thread(target=run, name="elastic-ray-data", daemon=True).start()
        while time.monotonic() - last_progress < STALL_TIMEOUT_S:
            try:
                result = results.get(timeout=0.2)
            except queue.Empty:
                continue
            if result is None:
                return
            if isinstance(result, BaseException):
                raise result
            yield result
            progress()
    raise TaskError(
        f"The Ray Data Dataset of {source} started no task and gave no block for "
        f"{STALL_TIMEOUT_S:g} s. It may wait for resources that the workers hold (free now: "
        f"{ray.available_resources()}). Run it before training with write_parquet(folder), and "
        "return elastic.data.read_table(folder)."
    )


@contextlib.contextmanager
def without_cpu_reservations(on_submit: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Tasks and actors that this process starts meanwhile ask Ray for no CPU.

    The workers may hold every CPU, and an actor does not lend its own while it waits. Ray Data has
    no setting that reaches all its tasks (shuffles, file sampling), hence the private method. It
    still counts a CPU for each task itself, which bounds how many run at once.
    """

    def wrap(submit: Any) -> Any:
        def without_cpus(self: Any, *args: Any, **options: Any) -> Any:
            on_submit()
            return submit(self, *args, **{**options, "num_cpus": 0})

        return without_cpus

    loss = "Ray Data needs CPUs that no worker holds: leave some free."
    # Every Task's dataset is opened in this block, and one without Ray Data loses nothing.
    in_use = "ray.data" in sys.modules
    guard = if_still_there("ray", loss) if in_use else contextlib.suppress(AttributeError)
    with contextlib.ExitStack() as stack:
        with guard:
            kinds: list[Any] = [ray.remote_function.RemoteFunction, ray.actor.ActorClass]
            for kind in kinds:
                stack.callback(setattr, kind, "_remote", kind._remote)
                kind._remote = wrap(kind._remote)
        yield
