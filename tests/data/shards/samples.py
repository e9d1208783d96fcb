"""Shard files whose row `i` has the `id` i, and reading them as a worker does."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import tarfile
import threading
import time

import pyarrow as pa
import pyarrow.parquet as pq

PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def row(number, width=20):
    return {"id": number, "text": f"{number:06}é".ljust(width, "x")}


def sample(number, width=20):
    values = row(number, width)
    return {"__key__": f"a/{number}", **{k: str(value).encode() for k, value in values.items()}}


def tar(members, format=tarfile.PAX_FORMAT):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w", format=format) as archive:
        for name, data in members:
            member = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return sink.getvalue()


def content(kind, numbers, width=20, group=10):
    kind, _, packing = kind.partition(".")
    rows = [row(number, width) for number in numbers]
    if kind == "parquet":
        sink = io.BytesIO()
        options = {"compression": None, "use_dictionary": False, "write_statistics": ["id"]}
        pq.write_table(pa.Table.from_pylist(rows), sink, row_group_size=group, **options)
        return sink.getvalue()
    if kind == "tar":
        data = tar((f"a/{r['id']}.{k}", str(v).encode()) for r in rows for k, v in r.items())
    else:
        data = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in rows).encode()
    return PACKERS[packing](data) if packing else data


def files(kind, counts, **options):
    for number, count in enumerate(counts):
        first = sum(counts[:number])
        yield f"{number:03}.{kind}", content(kind, range(first, first + count), **options)


def write(folder, kind, counts, **options):
    folder.mkdir(exist_ok=True)
    for name, data in files(kind, counts, **options):
        (folder / name).write_bytes(data)
    return folder


def ids(shards, indices=None):
    indices = range(len(shards)) if indices is None else indices
    return [int(each["id"]) for each in shards.__getitems__(indices)]


def read_epoch(shards, order, batch, epoch=0, node=0, nodes=1, after_step=lambda: None):
    """The ids in one node's adjacent slots of each step."""
    seen = []
    for at in range(0, len(shards), batch):
        size = min(batch, len(shards) - at)
        if positions := range(at + size * node // nodes, at + size * (node + 1) // nodes):
            order.prefetch(epoch, positions)
            seen += ids(shards, order.indices(epoch, positions))
        after_step()
    return seen


def settle():
    """Waits until nothing is being prefetched."""
    for thread in threading.enumerate():
        if thread.name == "elastic-prefetch":
            thread.join()


def disk_bytes(cache):
    """Of blocks and drafts, and of deleted ones that this process still maps."""
    sizes = {}
    for path in list(cache.glob("blocks/*/[0-9f]*")):
        with contextlib.suppress(FileNotFoundError):
            stat = path.stat()
            sizes[stat.st_ino] = stat.st_blocks * 512
    with open("/proc/self/maps") as maps:
        deleted = [line for line in maps if str(cache) in line and "(deleted)" in line]
    spans = [line.split()[0].split("-") for line in deleted]
    return sum(sizes.values()) + sum(int(stop, 16) - int(start, 16) for start, stop in spans)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
