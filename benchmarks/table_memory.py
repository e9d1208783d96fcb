"""Does `read_table` take the same private memory, and time in proportion, for ten times the rows?

    python benchmarks/table_memory.py [--rows 200000] [--formats csv jsonl parquet]

Each measurement is a fresh process that converts a file into an empty cache and then fetches a
tenth of its rows in random batches of 256. Private memory is the peak of Linux's RssAnon: the
mapped table is the system's page cache, which all workers of a node share. Times are CPU seconds of
the reading thread, which does all the work, so that other load on the machine matters less.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

# The exit status is 1 if ten times the rows take more than these multiples.
MEMORY_LIMIT = 1.2
TIME_LIMIT = 11.0
_CHUNK = 50_000


def write(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    columns = {f"x{index}": random.normal(size=_CHUNK).round(5) for index in range(6)}
    text = [f"row {number} of some text, long enough to matter" for number in range(_CHUNK)]
    chunk = pa.table({**columns, "label": random.integers(10, size=_CHUNK), "text": text})
    pieces = [chunk.slice(0, rows - start) for start in range(0, rows, _CHUNK)]
    if path.suffix == ".jsonl":
        lines = [json.dumps(row) + "\n" for row in chunk.to_pylist()]
        with path.open("w") as file:
            for piece in pieces:
                file.writelines(lines[: len(piece)])
        return
    kind = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter
    with kind(path, chunk.schema) as writer:
        for piece in pieces:
            writer.write_table(piece)


def measure(path: str) -> dict[str, float]:
    from elastic.data import read_table

    peak = 0

    def watch() -> None:
        nonlocal peak
        while True:
            status = Path("/proc/self/status").read_text()
            peak = max(peak, int(re.findall(r"RssAnon:\s*(\d+)", status)[0]))
            time.sleep(0.01)

    # Arrow imports pandas on first use, which would flatter the ratio of times.
    pa.array([0])
    threading.Thread(target=watch, daemon=True).start()
    start = time.thread_time()
    table = read_table(path)
    converted = time.thread_time()
    random = np.random.default_rng(0)
    batches = len(table) // 2560
    for _ in range(batches):
        table.__getitems__(random.integers(len(table), size=256).tolist())
    end = time.thread_time()
    return {
        "private_mb": peak / 1024,
        "convert_s": converted - start,
        "total_s": end - start,
        "rows_per_s": batches * 256 / (end - converted),
    }


def run(suffix: str, rows: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"table.{suffix}")
        write(path, rows)
        output = subprocess.check_output(
            [sys.executable, __file__, "--measure", str(path)],
            env=os.environ | {"ELASTIC_CACHE_DIR": folder},
        )
        return json.loads(output) | {"file_mb": path.stat().st_size / 2**20}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=200_000, help="of the smaller table")
    parser.add_argument("--formats", nargs="+", default=["csv", "jsonl", "parquet"])
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.measure)))
        return 0
    print("format        rows  file MB  private MB  convert s  total s  fetched rows/s")
    holds = True
    for suffix in args.formats:
        small, large = results = [run(suffix, rows) for rows in (args.rows, 10 * args.rows)]
        for rows, result in zip((args.rows, 10 * args.rows), results, strict=True):
            print(
                f"{suffix:8}{rows:10,}{result['file_mb']:9.0f}{result['private_mb']:12.0f}"
                f"{result['convert_s']:11.2f}{result['total_s']:9.2f}{result['rows_per_s']:16,.0f}"
            )
        memory, slower = (large[key] / small[key] for key in ("private_mb", "total_s"))
        print(f"{suffix:8}ten times the rows: {memory:.2f}x the memory, {slower:.1f}x the time")
        holds &= memory <= MEMORY_LIMIT and slower <= TIME_LIMIT
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
