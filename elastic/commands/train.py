"""`elastic train`: run the Task that a config names."""

import logging
import os
from argparse import Namespace
from typing import Any


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "train",
        help="train the Task that a config names",
        description="Train the Task that a config names. The same run.name again resumes.",
    )
    parser.add_argument("config", metavar="CONFIG.yaml", help="its `task` section names the Task")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="for example train.steps=500"
    )
    parser.add_argument(
        "--log-level",
        type=str.upper,
        choices=["DEBUG", "INFO", "WARNING", "ERROR"],
        help="also write the trainer's log to stderr; DEBUG has each worker's phases",
    )
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    from elastic.commands.target import build_task
    from elastic.config import load_config

    if args.log_level:
        os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # Ray takes lines of other steps for repeats
        logging.basicConfig()
        logging.getLogger("elastic").setLevel(args.log_level)
    config = load_config(args.config, args.overrides)
    task = build_task(config.task)

    from elastic.report.progress import ProgressDisplay
    from elastic.report.text import printable
    from elastic.rundir.storage import Folder
    from elastic.trainer import ElasticTrainer

    with ProgressDisplay() as display:
        result = ElasticTrainer(task, config, callbacks=[display]).fit()
    print(f"Run:    {printable(str(result.path))}")
    print(f"Report: {printable(str(Folder.at(result.path) / 'report.html'))}")
    return 0
