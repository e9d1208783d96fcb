"""Shards from an S3 server on loopback, with ten times as much data as cache, beside its peers.

    python -m benchmarks.shards [--formats jsonl tar] [--scale 1] [--repeats 1]

Each measurement is a fresh process with an empty cache. docs/shards.md has the method.
The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import io
import json
import logging
import multiprocessing
import os
import re
import statistics
import tarfile
import tempfile
import time
import urllib.request
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from elastic.data.host import Host, current_host
from elastic.data.shards import Shards
from elastic.rundir.storage import Folder
from tests.support.s3 import Trouble, s3_bucket

FILES = 100
TOKEN_GROUPS = {"tokens-100.parquet": 100, "tokens-500.parquet": 500}
"""The rows in a row group, for each kind of file with token ids."""
ROWS = {"parquet": 1_100_000, "jsonl": 1_100_000, "tar": 60_000}
ROWS |= dict.fromkeys(TOKEN_GROUPS, 100_000)
BATCH = 256
NODES = 4


@dataclass(frozen=True)
class Data:
    kind: str
    uri: str
    urls: list[str]
    rows: int
    size: int
    cache_gb: float
    store: str


def make_file(kind: str, first: int, count: int) -> tuple[bytes, int]:
    """Its bytes, and those of its samples. Texts have about 270 bytes, and images 8 KB."""
    random = np.random.default_rng(first)
    sink = io.BytesIO()
    if kind == "tar":
        with tarfile.open(fileobj=sink, mode="w") as archive:
            for number in range(first, first + count):
                for extension, data in {"jpg": random.bytes(8000), "cls": b"7"}.items():
                    member = tarfile.TarInfo(f"{number:08}.{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
        return sink.getvalue(), 8000 * count
    if kind in TOKEN_GROUPS:
        table = pa.table({"ids": list(random.integers(50_000, size=(count, 1024), dtype="int32"))})
        pq.write_table(table, sink, row_group_size=TOKEN_GROUPS[kind])
        return sink.getvalue(), table.nbytes
    words = np.array([f"w{number:x}" for number in range(30_000)], object)
    texts = [" ".join(row) for row in words[random.integers(len(words), size=(count, 50))]]
    table = pa.table({"id": range(first, first + count), "text": texts, "score": [0.5] * count})
    if kind == "parquet":
        pq.write_table(table, sink, row_group_size=1000)
    else:
        sink.writelines(f"{json.dumps(row)}\n".encode() for row in table.to_pylist())
    return sink.getvalue(), table.nbytes


def upload(kind: str, rows: int, uri: str, store: str) -> Data:
    """The peers read the same objects by their HTTP addresses."""
    endpoint = re.search(r"endpoint_override=([^&]+)", uri)[1]
    urls = [f"http://{endpoint}/bucket/runs/{kind}/{n:03}.{kind}" for n in range(FILES)]
    count = rows // FILES
    size = unpacked = 0
    for number, url in enumerate(urls):
        content, samples = make_file(kind, number * count, count)
        headers = {"x-amz-acl": "public-read", "Content-Type": "application/octet-stream"}
        urllib.request.urlopen(urllib.request.Request(url, content, headers, method="PUT")).close()
        size += len(content)
        unpacked += samples
    folder = uri.replace("?", f"/{kind}?")
    return Data(kind, folder, urls, count * FILES, size, unpacked / 1e10, store)


@contextlib.contextmanager
def new_node(data: Data):
    """Yields an unopened Shards, and its empty cache."""
    import elastic.data.shards.order  # noqa: F401  a worker has imported torch already

    logging.disable(logging.WARNING)
    current_host.set(Host(lambda: Folder.at(data.store)))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["ELASTIC_CACHE_DIR"] = cache
        yield Shards(data.uri, cache_gb=data.cache_gb), Path(cache)


def fetch(shards, order, positions: range) -> int:
    order.prefetch(0, positions)
    return len(shards.__getitems__(order.indices(0, positions)))


def index_seconds(data: Data) -> float:
    with new_node(data) as (shards, _):
        began = time.perf_counter()
        len(shards)
        return time.perf_counter() - began


def first_batch_seconds(data: Data, position: int) -> float:
    with new_node(data) as (shards, _):
        began = time.perf_counter()
        start = position // BATCH * BATCH
        fetch(shards, shards.permutation(0, BATCH), range(start, start + BATCH))
        return time.perf_counter() - began


def our_rate(data: Data) -> float:
    with new_node(data) as (shards, _):
        began = time.perf_counter()
        order = shards.permutation(0, BATCH)
        steps = (range(at, min(at + BATCH, data.rows)) for at in range(0, data.rows, BATCH))
        assert sum(fetch(shards, order, positions) for positions in steps) == data.rows
        return data.rows / (time.perf_counter() - began)


def peer_rate(data: Data) -> float:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    import datasets
    import webdataset

    if data.kind == "tar":
        samples = webdataset.WebDataset(data.urls, shardshuffle=FILES).shuffle(1_000)
    else:
        builder = "json" if data.kind == "jsonl" else "parquet"
        samples = datasets.load_dataset(
            builder, data_files=data.urls, split="train", streaming=True
        ).shuffle(seed=0, buffer_size=10_000)
    began = time.perf_counter()
    assert sum(1 for _ in samples) == data.rows
    return data.rows / (time.perf_counter() - began)


def node_epoch(data: Data, node: int) -> tuple[int, list[int], str]:
    """One node's slots of an epoch: its peak disk, its private memory over time, and the layout."""
    disk = 0
    memory = []
    with new_node(data) as (shards, cache):
        order = shards.permutation(0, BATCH)
        steps = range(0, data.rows, BATCH)
        for number, at in enumerate(steps):
            size = min(BATCH, data.rows - at)
            fetch(shards, order, range(at + size * node // NODES, at + size * (node + 1) // NODES))
            if number % max(1, len(steps) // 100) == 0:
                disk = max(disk, disk_bytes(cache / "shards" / "blocks"))
                status = Path("/proc/self/status").read_text()
                memory.append(int(re.search(r"RssAnon:\s*(\d+)", status)[1]) << 10)
    return disk, memory, order.description


def disk_bytes(folder: Path) -> int:
    sizes = {}
    for path in list(folder.glob("*/[0-9f]*")):
        with contextlib.suppress(FileNotFoundError):
            stat = path.stat()
            sizes[stat.st_ino] = stat.st_blocks * 512
    return sum(sizes.values())


def apart(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "pyarrow.parquet"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def measure(data: Data, trouble: Trouble, repeats: int) -> bool:
    """Prints the figures, and says whether they meet the targets."""

    def sent() -> float:
        total = sum(size for (_, key), size in trouble.sent.items() if key.endswith(data.kind))
        trouble.reset_counts()
        return total / data.size

    print(
        f"{data.kind}: {data.rows:,} rows, {data.size / 1e6:.0f} MB, cache_gb {data.cache_gb:.3f}"
    )
    sent()
    print(f"  index: {apart(index_seconds, data):.1f} s, reading {sent():.3f} of the data")

    far = min(1_000_000, data.rows * 10 // 11)
    pairs = [[apart(first_batch_seconds, data, at) for at in (1000, far)] for _ in range(3)]
    early, late = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"  first batch on a new node: {early:.2f} s after 1,000 rows, {late:.2f} s after {far:,}"
    )

    ours = []
    theirs = []
    for _ in range(repeats):
        sent()
        ours.append(apart(our_rate, data))
        alone = sent()
        theirs.append(apart(peer_rate, data))
    rate, peer = statistics.median(ours), statistics.median(theirs)
    print(f"  samples/s: {rate:,.0f}, the peer {peer:,.0f}, ratio {rate / peer:.2f}")

    sent()
    nodes = []
    most = 0
    for node in range(NODES):
        ranges = Counter()
        trouble.rule = lambda r, seen=ranges: seen.update([(r.key, r.headers["Range"])])
        nodes.append(apart(node_epoch, data, node))
        repeated = [count for (_, span), count in ranges.items() if span and count > 1]
        most = max(most, len(repeated))
    trouble.calm()
    together = sent()
    disk = max(peak for peak, _, _ in nodes) / (data.cache_gb * 1e9)
    _, memory, layout = nodes[0]
    half = len(memory) // 2
    print(f"  fetched: one node {alone:.2f} of the data, {NODES} nodes together {together:.2f}")
    print(f"  ranges that a node fetched again, for the next epoch or a footer: at most {most}")
    print(f"  peak disk: {disk:.3f} of cache_gb; {layout}")
    print(
        f"  private memory: {max(memory[:half]) / 1e6:.0f} MB in the epoch's first half, "
        f"{max(memory[half:]) / 1e6:.0f} MB in its second",
        flush=True,
    )
    is_flat = max(memory[half:]) <= 1.1 * max(memory[:half])
    return disk <= 1 and is_flat and together <= 1.5 and late <= 2 * early and rate >= peer


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of rows")
    parser.add_argument("--repeats", type=int, default=1, help="of the comparison with the peer")
    options = parser.parse_args()
    met = []
    for kind in options.formats:
        trouble = Trouble()
        with s3_bucket(trouble) as uri:
            data = upload(kind, int(ROWS[kind] * options.scale), uri, uri.replace("?", "/index?"))
            met.append(measure(data, trouble, options.repeats))
    return int(not all(met))


if __name__ == "__main__":
    raise SystemExit(main())
