"""`elastic attach`: follow a detached run, as its driver."""

import os
from argparse import Namespace
from dataclasses import replace
from typing import Any

from elastic.errors import ClusterError


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "attach",
        help="follow a detached run",
        description="Become the driver of a run with run.detached, and show its progress. Call it "
        "on a node of the run's Ray cluster. Ctrl-C leaves the run training.",
    )
    parser.add_argument("folder", metavar="RUN", help="the run's folder: a path or a URI")
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    from elastic.control.lookup import recorded, state_of
    from elastic.control.view import as_text
    from elastic.driver.attaching import lasting_launch
    from elastic.driver.session import Session
    from elastic.driver.tracking import catch_up, with_trackers
    from elastic.report.progress import ProgressDisplay
    from elastic.rundir.files import storage_errors
    from elastic.rundir.storage import Folder
    from elastic.trainer import find_launch
    from elastic.util.printable import printable

    folder = Folder.at(args.folder)
    with storage_errors(folder):
        state = state_of(folder)
        fit_id = lasting_launch(folder, None)
        if state != "running" and not fit_id:
            print(as_text(folder, recorded(folder)))
            catch_up(folder)
            return 1 if state in ("failed", "crashed") else 0
    not_detached = ClusterError(
        f"{folder} was not started with run.detached, so it has a driver of its own. "
        "`elastic status --watch` shows it."
    )
    if not fit_id:
        raise not_detached
    with find_launch(fit_id, anywhere=True) as found:
        if found is None:
            raise ClusterError(
                f"The Ray cluster at {os.environ.get('RAY_ADDRESS') or 'this machine'} does not "
                f"run {folder}. Set RAY_ADDRESS to its cluster; if that is gone, resume the run."
            )
        launch, link = found
        if not launch.spec.config.run.detached:
            raise not_detached
        with ProgressDisplay() as display:
            config = launch.spec.config
            callbacks = with_trackers(replace(config.track, tune=False), [display])
            session = Session(config, args.folder, callbacks)
            display.trainer = session.controls  # type: ignore[assignment]
            session.follow(launch, link)
    print(f"Run:    {printable(str(folder))}")
    print(f"Report: {printable(str(folder / 'report.html'))}")
    return 0
