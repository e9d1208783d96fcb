"""`elastic profile`: trace a few steps, and print where their time went."""

import os
import sys
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from elastic.commands.progress import printing_to_stderr, showing_progress
from elastic.commands.train import add_config_arguments, can_read_again, configured
from elastic.errors import ConfigError

if TYPE_CHECKING:
    from elastic.status import RunStatus


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "profile",
        help="trace a few steps, and print where their time went",
        description="Take the first steps of the run that a config describes, on all its workers. "
        "Print their time in each phase, and write a trace for Perfetto or chrome://tracing. The "
        "run's folder and its trackers stay as they are.",
    )
    add_config_arguments(parser)
    parser.add_argument(
        "--steps", type=int, default=3, metavar="N", help="steps to record (default: 3)"
    )
    parser.add_argument(
        "--warmup", type=int, default=5, metavar="N", help="steps before those (default: 5)"
    )
    parser.add_argument(
        "-o",
        "--output",
        default="trace.json",
        metavar="FILE",
        help="the trace, a .json or .json.gz file (default: trace.json)",
    )
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    from elastic.commands.output import writing
    from elastic.commands.outputs_file import check_not_read
    from elastic.commands.restart import recorded_hash_seed, restart_with_hash_seed
    from elastic.commands.target import build_task
    from elastic.driver.profiling import check_request
    from elastic.report.text import count
    from elastic.trainer import ElasticTrainer
    from elastic.util.printable import printable

    config = configured(args)
    check_request(config, args.output, args.steps, args.warmup)  # building the Task may take long
    if all(map(os.path.exists, (args.output, args.config))) and os.path.samefile(
        args.output, args.config
    ):
        raise ConfigError(f"{printable(args.output)} is the config. Give another for the output.")
    if config.run.local and can_read_again(args.config):
        fork = config.run.fork_from
        restart_with_hash_seed(recorded_hash_seed(fork) if fork else None)
    with printing_to_stderr():
        task = build_task(config.task)
        check_not_read(args.output, [config.task, getattr(task, "__dict__", {})])
        trainer = ElasticTrainer(task, config)
        workers = 1 if config.run.local else config.max_workers
        which = "run.local" if config.run.local else "scaling.max_workers"
        print(f"Profiling on {count(workers, 'worker')} ({which})", file=sys.stderr)
        with showing_progress(trainer, _progress):
            profile = trainer.profile(args.output, steps=args.steps, warmup=args.warmup)
    with writing(None):
        print(profile, end="\n\n")
        print(f"Trace: {printable(profile.trace)} (open it in ui.perfetto.dev or chrome://tracing)")
    return 0


def _progress(status: "RunStatus") -> str:
    return "Taking steps" if status.generation else "Starting"
