"""`elastic status`, `scale`, `drain`, `checkpoint` and `stop`."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from elastic.errors import CheckpointError, ClusterError

if TYPE_CHECKING:
    from elastic.control.client import Client

_WATCH_EVERY_S = 1.0
_SERVICE_START_S = 3.0
_DYING_S = 2.0


def register(subparsers: Any) -> None:
    def command(name: str, action: Callable[..., int], summary: str) -> argparse.ArgumentParser:
        parser = subparsers.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        parser.add_argument("folder", metavar="RUN", help="the run's folder: a path or a URI")
        parser.add_argument("--address", metavar="HOST:PORT", help="call this address (a tunnel)")
        parser.add_argument("--token-file", metavar="FILE", help="a copy of the run's token")
        parser.set_defaults(run=partial(_run, action))
        return parser

    status = command("status", _status, "show how a run stands, live or ended")
    status.add_argument("--watch", action="store_true", help="every second, until the run ends")
    status.add_argument("--json", action="store_true", help="one JSON object a line")

    scale = command("scale", _scale, "change a live run's number of workers")
    scale.add_argument("workers", metavar="N", type=int, help="from min_workers to max_workers")

    drain = command("drain", _drain, "move a live run off a worker or a node")
    drain.add_argument(
        "target",
        metavar="WORKER_OR_NODE",
        help="a worker's number, or a node's id (as `status` shows it) or address",
    )

    checkpoint = command("checkpoint", _checkpoint, "save a live run now, and print the path")
    stop = command("stop", _stop, "save a live run and end it")
    stop.add_argument("--no-wait", action="store_true", help="return before the run has ended")
    for parser in (checkpoint, stop):
        parser.add_argument(
            "--timeout", metavar="SECONDS", type=seconds, default=600.0, help="default: 600"
        )


def seconds(text: str) -> float:
    if not 0 < float(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most 1000000")
    return float(text)


def _run(action: Callable[..., int], args: argparse.Namespace) -> int:
    from elastic.control.client import Client
    from elastic.control.lookup import state_of
    from elastic.rundir.storage import Folder
    from elastic.util.credentials import without_credentials

    run = Folder.at(args.folder)
    try:
        if action is not _status and (state := state_of(run)) != "running":
            raise ClusterError(f"{run} is not live: it has {state}. See `elastic status`.")
        return _patiently(action, Client(run, args.address, args.token_file), args)
    except BrokenPipeError:  # `elastic status --watch | head`
        return 0
    except OSError as error:
        raise CheckpointError(f"Cannot read {run}: {without_credentials(str(error))}") from None


def _patiently(action: Callable[..., int], client: Client, args: argparse.Namespace) -> int:
    """A coordinator that is being replaced takes its control service with it, for a moment."""
    from elastic.control.client import Unreachable
    from elastic.rundir.lease import LAPSE_S, awaits_successor, is_running, read_run

    began = time.monotonic()
    deadline = began + LAPSE_S
    while True:
        try:
            return action(client, args)
        except Unreachable:
            info = read_run(client.run)
            if not (info and awaits_successor(info)) or time.monotonic() > deadline:
                raise
            is_new = time.time() - info.get("started", 0) < _SERVICE_START_S
            # A killed process closes its sockets a moment before it counts as dead.
            may_be_dying = time.monotonic() - began < _DYING_S
            if not (is_new or may_be_dying or is_running(info, "process") is False):
                raise
            time.sleep(0.25)


def _status(client: Client, args: argparse.Namespace) -> int:
    from elastic.control.lookup import look_up
    from elastic.control.view import as_json, as_text

    with _screen(redraw=args.watch and not args.json and sys.stdout.isatty()) as show:
        while True:
            status = look_up(client)
            show((as_json if args.json else as_text)(client.run, status))
            if not args.watch or status.state in ("finished", "stopped", "failed", "crashed"):
                return 0
            time.sleep(_WATCH_EVERY_S)


@contextlib.contextmanager
def _screen(redraw: bool) -> Iterator[Callable[[str], None]]:
    if not redraw:
        yield partial(print, flush=True)
        return
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        yield lambda text: live.update(Text(text), refresh=True)


def _scale(client: Client, args: argparse.Namespace) -> int:
    client.scale(args.workers)
    print(f"The run now aims at {args.workers} worker{'s' * (args.workers != 1)}.")
    return 0


def _drain(client: Client, args: argparse.Namespace) -> int:
    from elastic.control.view import NODE_DIGITS

    # The start of a node's id can be all digits too, but it is longer than any worker's number.
    is_worker = args.target.isdecimal() and len(args.target) < NODE_DIGITS
    leaving = client.drain(int(args.target) if is_worker else args.target)
    print(f"Leaving at the next step boundary: {', '.join(f'worker {w}' for w in leaving)}.")
    return 0


def _checkpoint(client: Client, args: argparse.Namespace) -> int:
    print(client.checkpoint(args.timeout))
    return 0


def _stop(client: Client, args: argparse.Namespace) -> int:
    from elastic.control.lookup import recorded, state_of
    from elastic.control.view import as_text

    client.stop()
    if args.no_wait:
        print("The run will save and end at the next step boundary.")
        return 0
    deadline = time.monotonic() + args.timeout
    while state_of(client.run) == "running":
        if time.monotonic() > deadline:
            raise ClusterError(
                f"{client.run} was asked to stop, and has not ended after {args.timeout:g} s. "
                "The request stands; `elastic status --watch` follows it."
            )
        time.sleep(0.1 if client.run.local else 1.0)
    status = recorded(client.run)
    print(as_text(client.run, status))
    return 1 if status.state in ("failed", "crashed") else 0
