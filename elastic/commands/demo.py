"""`elastic demo`: train while workers are killed, and end with an undisturbed run's weights."""

from argparse import Namespace
from typing import Any


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "demo",
        help="kill workers during a run, and compare its weights with an undisturbed run's",
        description=(
            "Train a small GPT on Python's documentation while workers are killed and replaced, "
            "then again undisturbed. Exits with 0 only if both runs end with the same weights."
        ),
    )
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    from elastic.commands.demo_runs import demo

    return 0 if demo(cpu=args.cpu) else 1
