"""`elastic check`: try the Task that a config names, without Ray."""

import sys
import traceback
from argparse import Namespace
from typing import Any

from elastic.commands.train import CONFIG_HELP
from elastic.errors import TaskError


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "check",
        help="look for what would make a Task's results depend on the cluster",
        description="Take a few steps, evaluate, save and load, in this process and without Ray. "
        "Fails for anything that would make results depend on the cluster.",
    )
    parser.add_argument("config", metavar="CONFIG", help=CONFIG_HELP)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for `elastic train`")
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    from elastic.commands.restart import restart_with_hash_seed

    restart_with_hash_seed()

    from elastic.commands.target import build_task
    from elastic.config import load_config
    from elastic.testing import check
    from elastic.util.credentials import without_credentials

    config = load_config(args.config, args.overrides)
    task = build_task(config.task)
    try:
        check(task, config)
    except TaskError as error:
        if error.__cause__:
            text = "".join(traceback.format_exception(error.__cause__))
            print(without_credentials(text), file=sys.stderr)
        raise
    print(f"{type(task).__name__} passes: nothing was found that would depend on the cluster.")
    return 0
