"""The `elastic` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from elastic.errors import ConfigError, ElasticError

# Each module has `register(subparsers)`, and gives its parsers a default `run(args) -> int`.
_COMMANDS = [
    "init",
    "train",
    "evaluate",
    "attach",
    "check",
    "profile",
    "demo",
    "submit",
    "control",
    "report",
    "replay",
    "export",
    "predict",
]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="elastic",
        description="Elastic PyTorch training on Ray: the cluster can change, the run does not.",
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        import_module(f"elastic.commands.{name}").register(subparsers)
    args, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(args, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse takes positional arguments only up to the first option
        args.overrides += rest
    try:
        return args.run(args)
    except ElasticError as error:
        print(f"elastic: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
