"""Python's `logging` in a worker. It goes to stderr, which Ray passes on to the driver."""

import contextlib
import logging
import site
from collections.abc import Iterator, Mapping

from elastic.protocol.states import Phase
from elastic.task import Task
from elastic.util.credentials import without_credentials
from elastic.worker.mailbox import Mailbox

logger = logging.getLogger("elastic.worker")


def log_phases(mailbox: Mailbox) -> None:
    """Write a debug line at each change of phase."""
    last: Phase = "boot"

    def log(phase: Phase) -> None:
        nonlocal last
        if phase != last:
            logger.debug("%s -> %s, after step %d", last, phase, mailbox.step)
        last = phase

    mailbox.phases.listen(log)


@contextlib.contextmanager
def showing_task_logs(task: Task, worker: int, levels: Mapping[str, int]) -> Iterator[None]:
    """Wraps `Task.setup`. From its start, the Task's own info lines show, as its prints do.

    `levels` are those that the driver has set, by logger. A Task that configures logging itself,
    at import or in `setup`, keeps its own handlers.
    """
    root = logging.getLogger()
    if not root.handlers:
        root.setLevel(levels.get(root.name, logging.INFO))
    for name in levels.keys() - {root.name}:
        logging.getLogger(name).setLevel(levels[name])
    handler = logging.StreamHandler()
    handler.setFormatter(
        _Formatter(f"%(asctime)s %(levelname)s worker {worker} %(name)s: %(message)s")
    )
    handler.addFilter(_QuietLibraries(task))
    # A handler on the root would turn the Task's own call of basicConfig into a no-op.
    usual = logging.lastResort
    logging.lastResort = handler
    try:
        yield
    finally:
        logging.lastResort = usual
        logging.basicConfig(handlers=[handler])


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return without_credentials(super().format(record))


class _QuietLibraries(logging.Filter):
    """Drops installed libraries' lines below a warning, unless their logger has its own level."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self._installed = (*site.getsitepackages(), site.getusersitepackages())
        self._own = {kind.__module__.partition(".")[0] for kind in type(task).__mro__}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING or not record.pathname.startswith(self._installed):
            return True
        source = logging.getLogger(record.name)
        while source.parent and not source.level:
            source = source.parent
        from_own_package = not self._own.isdisjoint(record.pathname.split("/"))
        return from_own_package or source.parent is not None
