"""Listings that would lose or double rows without a sign."""

import contextlib
import os
import re
from collections.abc import Sequence

from pyarrow import fs

from elastic.errors import DataError
from elastic.tables.files import Listing, matching, suffix_of, unpacked_name

_PACKED_TAR = re.compile(r"\.t(gz|bz2|xz)$", re.IGNORECASE)
_TABLE_MARKS = {
    "a Delta": re.compile(r"/_delta_log(/|$)"),
    "an Iceberg": re.compile(r"/metadata/[^/]*\.metadata\.json(\.gz)?$"),
    "a Hudi": re.compile(r"/\.hoodie(/|$)"),
}


def refuse_tables(listing: Listing) -> None:
    """Only such a table's log says which of its files count."""
    entries = listing.entries
    parent, data, _ = f"{listing.base}/".rpartition("/data/")
    if parent and data and any(suffix_of(file.path) == "parquet" for file in listing.found):
        with contextlib.suppress(OSError):  # Iceberg's log is beside its data, if we may look
            beside = fs.FileSelector(f"{parent}/metadata", allow_not_found=True)
            entries = entries + listing.filesystem.get_file_info(beside)
    for kind, mark in _TABLE_MARKS.items():
        marks = filter(None, (mark.search(entry.path) for entry in entries))
        for root in sorted({each.string[: each.start()] for each in marks}):
            if any(file.path.startswith(f"{root}/") for file in listing.found):
                raise DataError(
                    f"{root} is {kind} table, whose folder also keeps rows that were deleted or "
                    "replaced. Give Shards a list of its current files, or export it as Parquet."
                )


def refuse_broken_links(listing: Listing, suffixes: Sequence[str]) -> None:
    """pyarrow leaves them out. Whatever its name, one may have led to a folder of shards."""
    if not isinstance(listing.filesystem, fs.LocalFileSystem) or not os.path.isdir(listing.base):
        return
    base = listing.base
    listed = {entry.path for entry in listing.entries}
    folders = [base]
    if listing.is_recursive:
        folders += [entry.path for entry in listing.entries if not entry.is_file]
    paths = {
        f"{each}/{name}" for each in filter(os.path.isdir, folders) for name in os.listdir(each)
    }
    links = sorted(path for path in paths - listed if os.path.islink(path))
    parts = listing.pattern.split("/")
    wanted = [p for p in matching(links, base, listing.pattern) if suffix_of(p) in suffixes]
    for depth in range(1, len(parts) + (parts[-1] == "**")):
        wanted += matching(links, base, "/".join(parts[:depth]))
    if wanted:
        raise DataError(
            f"{wanted[0]} is a link to {os.readlink(wanted[0])}, which does not exist. Restore "
            "that, or remove the link."
        )


def refuse_copies(names: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(_PACKED_TAR.sub(".tar", unpacked_name(name)), name)) != name:
            raise DataError(
                f"{other} and {name} differ only in their compression, so their rows would come "
                "twice. Remove one, or choose with a glob."
            )
