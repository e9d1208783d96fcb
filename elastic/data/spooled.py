"""An evaluation set without an index, read once on each node into a file that has one."""

import mmap
import pickle
from array import array
from pathlib import Path
from typing import Any

from elastic.data.digest import digest
from elastic.data.iterables import CHUNK
from elastic.data.opener import Opener
from elastic.data.opener import Path as DataPath
from elastic.data.records import resolve
from elastic.errors import TaskError
from elastic.ray_backend import pickling
from elastic.tables import cache

MOST_SAMPLES = 1_000_000
MOST_BYTES = 10 << 30


class Spooled:
    """The samples of `data`, at `path` in `opener.data`. Workers of one `fit_id` share the file."""

    def __init__(self, opener: Opener, data: Any, path: DataPath, fit_id: str) -> None:
        def fill(folder: str, _scratch: str) -> None:
            _write(opener, data, path, Path(folder))

        with cache.entry(["evaluation", fit_id, *path], None, fill, temporary=True) as folder:
            self.elastic_fingerprint = Path(folder, "fingerprint").read_text()
            self._offsets = array("q", Path(folder, "offsets").read_bytes())
            with Path(folder, "samples").open("rb") as file:
                self._samples = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Any:
        return pickle.loads(self._samples[self._offsets[index] : self._offsets[index + 1]])


def _write(opener: Opener, data: Any, path: DataPath, folder: Path) -> None:
    stream = opener.stream(data, path)
    offsets = array("q", [0])
    content = ""
    with (folder / "samples").open("wb") as file:
        while draws := stream.take(CHUNK):
            samples = resolve(draws, opener.indexed)
            content = digest([content, digest(samples)])
            for sample in samples:
                offsets.append(offsets[-1] + file.write(pickling.dumps(sample)))
            if len(offsets) - 1 > MOST_SAMPLES or offsets[-1] > MOST_BYTES:
                raise TaskError(
                    f"{opener.name(path)} has no index, and goes on past {MOST_SAMPLES:,} samples "
                    f"or {MOST_BYTES >> 30} GiB. It must end: take a part of it, or use "
                    "elastic.data.Shards."
                )
    (folder / "offsets").write_bytes(offsets.tobytes())
    (folder / "fingerprint").write_text(content)
