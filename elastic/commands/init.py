"""`elastic init`: copy a bundled config out, to edit."""

import os
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from elastic.errors import ConfigError
from elastic.util.printable import printable


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "init",
        help="copy a bundled config into this folder",
        description="Copy a bundled config to NAME.yaml, to edit it. No file is overwritten. "
        "Without a name, list the bundled configs.",
    )
    parser.add_argument("name", metavar="NAME", nargs="?", help="for example text_gpt")
    parser.add_argument("-o", "--output", metavar="FILE", help="by default NAME.yaml")
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    from elastic.config.bundled import bundled_configs, require_bundled_configs

    require_bundled_configs()
    bundled = bundled_configs()
    if args.name is None:
        print("`elastic init NAME` copies one of these configs:", _listing(bundled), sep="\n")
        return 0
    name = args.name.removesuffix(".yaml")
    if name not in bundled:
        raise ConfigError(
            f"No bundled config is named {args.name!r}. Choose one of these:\n{_listing(bundled)}"
        )
    target = f"{name}.yaml" if args.output is None else args.output
    _create(target, bundled[name].read_bytes())
    command = shlex.join(["elastic", "train", target])
    print(printable(f"Wrote {target}. Fill in each ???, and then run: {command}"))
    return 0


def _listing(bundled: dict[str, Path]) -> str:
    """A line for each config, with the comment that opens its file."""
    width = max(map(len, bundled), default=0)
    return "\n".join(
        f"  {name:{width}}  {path.read_text('utf-8').splitlines()[0].strip('# :.')}"
        for name, path in bundled.items()
    )


def _create(path: str, content: bytes) -> None:
    is_ours = False
    try:
        with open(path, "xb") as file:
            is_ours = True
            file.write(content)
    except OSError as error:
        if is_ours:  # a part of the config would be taken for the whole
            os.unlink(path)
        is_taken = isinstance(error, FileExistsError)
        reason = "It exists already, and stays as it is" if is_taken else error.strerror
        raise ConfigError(
            f"Cannot write {printable(path)}: {reason}. Choose another file with --output."
        ) from None
