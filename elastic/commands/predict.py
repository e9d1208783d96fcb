"""`elastic predict`: a Tabular run's answers for new rows."""

import os
import sys
from argparse import Namespace
from typing import Any

from elastic.errors import ConfigError
from elastic.util.credentials import without_credentials

_BATCH = 1024


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "predict",
        help="predict new rows with a Tabular run",
        description="Write CSV with one line for each row of FILE, in order: the predicted class "
        "and its probability, or the predicted value.",
    )
    parser.add_argument("source", metavar="RUN", help="a Tabular run's folder, or a checkpoint")
    parser.add_argument("file", metavar="FILE", help="rows with the columns that the run used")
    parser.add_argument("-o", "--output", metavar="OUT.csv", help="instead of standard output")
    parser.add_argument(
        "--keep", action="append", default=[], metavar="COLUMN", help="copy a column, such as an id"
    )
    parser.add_argument(
        "--read",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a keyword of read_table, such as decimal=, or header_line=3",
    )
    parser.add_argument(
        "--raw",
        action="store_true",
        help="write cells as they are, even formulas such as =1+1 and control characters",
    )
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    options = dict(map(_read_option, args.read))
    if args.output and os.path.realpath(args.output) == os.path.realpath(args.file):
        raise ConfigError(f"{args.output} is the file to read. Give another name for the output.")

    import elastic
    from elastic.commands.output import csv_rows
    from elastic.data import read_table
    from elastic.recipes.tabular_matching import CategoryMatcher
    from elastic.recipes.tabular_model import TabularModel

    model = TabularModel.from_state_dict(elastic.load_weights(args.source))
    encoding = model.encoding
    options["like"] = encoding.dialect
    missing = [*encoding.missing, *options.pop("missing", [])]
    features = [*encoding.numeric, *encoding.categorical]
    table = read_table(
        args.file, features, types=encoding.types, missing=missing, numbers_in_text=True, **options
    )
    matcher = CategoryMatcher(table, encoding, without_credentials(args.file))
    for warning in matcher.warnings:
        print(f"elastic: {warning}", file=sys.stderr)
    keep = list(dict.fromkeys(args.keep))
    kept = keep and read_table(args.file, keep, types=dict.fromkeys(keep, "text"), **options)

    with csv_rows(args.output, args.raw) as write:
        write([*keep, "prediction", *["probability"] * bool(encoding.classes)])
        for start in range(0, len(table), _BATCH):
            indices = range(start, min(start + _BATCH, len(table)))
            answers = model.predict([*map(matcher.respelt, table.__getitems__(indices))])
            copied = kept.__getitems__(indices) if kept else [{}] * len(indices)
            for row, answer in zip(copied, answers, strict=True):
                shown = [f"{answer[1]:.6g}"] if encoding.classes else []
                write([*row.values(), answer[0], *shown])
    return 0


def _read_option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if equals and key in ("format", "encoding", "delimiter", "decimal"):
        return key, value
    if equals and key in ("missing", "names"):
        return key, value.split(",")
    if key in ("header_line", "footer_rows") and value.isdecimal():
        return key, int(value)
    if key == "quotes" and value.lower() in ("true", "false"):
        return key, value.lower() == "true"
    raise ConfigError(
        f"--read {text} is not understood. Give format=, encoding=, delimiter=, decimal=, "
        "missing=A,B, names=A,B, header_line=N, footer_rows=N or quotes=false."
    )
