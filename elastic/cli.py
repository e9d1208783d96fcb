"""The `elastic` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from elastic.errors import ConfigError, ElasticError

# Each module has `register(subparsers)`, and gives its parsers a default `run(args) -> int`.
_COMMANDS = ["train", "demo", "submit", "control", "report", "models", "predict"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="elastic",
        description="Elastic PyTorch training on Ray: the cluster can change, the run does not.",
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        import_module(f"elastic.commands.{name}").register(subparsers)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except ElasticError as error:
        print(f"elastic: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
