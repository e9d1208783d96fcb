"""Python's `logging` in a worker. It goes to stderr, which Ray passes on to the driver."""

import logging
import site
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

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


def show_task_logs(task: Task, worker: int, levels: Mapping[str, int]) -> Callable[[], None]:
    """Make the Task's own info lines show, as its prints do.

    `levels` are those that the driver has set, by logger. Handlers that the Task sets up, at any
    time, take the place of ours. Returns a function that puts `logging` back.
    """
    undo = ExitStack()
    root = logging.getLogger()
    if not root.handlers:
        undo.callback(root.setLevel, root.level)
        root.setLevel(levels.get(root.name, logging.INFO))
    for name in levels.keys() - {root.name}:
        logging.getLogger(name).setLevel(levels[name])
    handler = logging.StreamHandler()
    layout = f"%(asctime)s %(levelname)s worker {worker} %(name)s: %(message)s"
    handler.setFormatter(_Formatter(layout))
    handler.addFilter(_QuietLibraries(task))
    undo.callback(root.removeHandler, handler)
    for name in ("lastResort", "basicConfig"):
        undo.callback(setattr, logging, name, getattr(logging, name))
    # On the root logger, the handler would turn the Task's own basicConfig into a no-op.
    logging.lastResort = handler
    # `logging.info` and its kin call basicConfig without arguments, to get a plain handler.
    configure = logging.basicConfig
    logging.basicConfig = lambda **options: configure(**(options or {"handlers": [handler]}))
    return undo.close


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
        home = next((home for home in self._installed if record.pathname.startswith(home)), None)
        if record.levelno >= logging.WARNING or home is None:
            return True
        package = Path(record.pathname.removeprefix(home).split("/")[1]).stem
        source = logging.getLogger(record.name)
        while source.parent and not source.level:
            source = source.parent
        return package in self._own or source.parent is not None
