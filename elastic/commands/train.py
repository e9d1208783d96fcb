"""`elastic train`: run the Task that a config names."""

import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from elastic.config import Config

CONFIG_HELP = "a YAML file whose `task` section names the Task, or a name that `elastic init` lists"


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "train",
        help="train the Task that a config names",
        description="Train the Task that a config names. The same run.name again resumes.",
    )
    add_config_arguments(parser)
    parser.set_defaults(run=run)


def add_config_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help=CONFIG_HELP)
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="for example train.steps=500"
    )
    parser.add_argument(
        "--log-level",
        type=str.upper,
        choices=["DEBUG", "INFO", "WARNING", "ERROR"],
        help="also write the trainer's log to stderr; DEBUG has each worker's phases",
    )


def configured(args: Namespace) -> "Config":
    """The config that those arguments give. It also sets up the log."""
    from elastic.config import load_config

    if args.log_level:
        os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # Ray takes lines of other steps for repeats
        logging.basicConfig()
        logging.getLogger("elastic").setLevel(args.log_level)
    return load_config(args.config, args.overrides)


def can_read_again(config: str) -> bool:
    """Whether the command can start itself again, which it cannot with a config from a pipe."""
    from elastic.config.bundled import find_config

    return os.path.isfile(find_config(config))


def run(args: Namespace) -> int:
    from elastic.commands.target import build_task

    config = configured(args)
    if config.run.local and can_read_again(args.config):
        _take_runs_hash_seed(config)
    task = build_task(config.task)
    if "make_trainer" in config.task:
        print(
            "elastic: Only from_transformers() runs a Trainer's callbacks. This command trains "
            "without them: no early stopping, no report_to and no best model.",
            file=sys.stderr,
        )

    from elastic.report.progress import ProgressDisplay
    from elastic.rundir.storage import Folder
    from elastic.trainer import ElasticTrainer
    from elastic.util.printable import printable

    # A live bar would redraw over a debugger's prompt, and take its output.
    with ProgressDisplay(_plain(sys.stdout) if config.run.local else None) as display:
        result = ElasticTrainer(task, config, callbacks=[display]).fit()
    print(f"Run:    {printable(str(result.path))}")
    print(f"Report: {printable(str(Folder.at(result.path) / 'report.html'))}")
    return 0


def _take_runs_hash_seed(config: "Config") -> None:
    from elastic.commands.restart import recorded_hash_seed, restart_with_hash_seed
    from elastic.driver.preflight import run_location

    seed = recorded_hash_seed(run_location(config))
    if seed is None and config.run.fork_from:
        seed = recorded_hash_seed(config.run.fork_from)
    restart_with_hash_seed(seed)


def _plain(stream: TextIO) -> Any:
    """The stream, posing as no terminal."""

    class Plain:
        def isatty(self) -> bool:
            return False

        def __getattr__(self, name: str) -> Any:
            return getattr(stream, name)

    return Plain()
