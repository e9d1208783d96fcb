"""`elastic report`: write a run's report.html."""

from argparse import Namespace
from typing import Any

from elastic.errors import CheckpointError, ConfigError


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "report",
        help="write a run's report.html",
        description="Write report.html into the folder of a run, live or ended.",
    )
    parser.add_argument("folder", metavar="RUN", help="the run's folder: a path or a URI")
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    from elastic.report.html import write_report
    from elastic.rundir.storage import Folder
    from elastic.util.printable import printable

    folder = Folder.at(args.folder)
    try:
        if not folder.exists("run.json"):
            raise ConfigError(
                f"{folder} holds no run.json, so it is no run's folder. "
                "Give run.storage_path/run.name, such as runs/my-run."
            )
        print(printable(write_report(folder)))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot make a report of {folder}: {error}") from None
    return 0
