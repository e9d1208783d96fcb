"""A hash of rows and their order that does not depend on how they are cut into batches."""

from collections import defaultdict

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class Fingerprint:
    def __init__(self) -> None:
        # One running hash for each stream of bytes, so that a batch's end leaves no mark.
        self._streams: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)

    def add(self, batch: pa.RecordBatch) -> None:
        for index, column in enumerate(batch.columns):
            self._add(str(index), column)

    def text(self) -> str:
        digests = b"".join(self._streams[name].digest() for name in sorted(self._streams))
        return xxhash.xxh3_128_hexdigest(digests)

    def _add(self, name: str, values: pa.Array) -> None:
        if isinstance(values, pa.ExtensionArray):
            return self._add(name, values.storage)
        if isinstance(values, pa.DictionaryArray):
            return self._add(name, values.dictionary_decode())
        if len(values):
            self._streams[f"{name}?"].update(values.is_null().to_numpy(zero_copy_only=False))
        values = values.drop_null() if values.null_count else values
        kind = values.type
        if not len(values):
            return
        if pa.types.is_struct(kind):
            for index, child in enumerate(values.flatten()):
                self._add(f"{name}.{index}", child)
        elif isinstance(kind, _LISTS) and not pa.types.is_map(kind):
            self._add(f"{name}#", pc.list_value_length(values).cast(pa.int64()))
            self._add(f"{name}[]", values.flatten())
        elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            values = values.cast(pa.large_binary())
            self._add(f"{name}#", pc.binary_length(values))
            at = values.offset
            _, offsets, data = values.buffers()
            ends = memoryview(offsets).cast("q")
            self._streams[name].update(data[ends[at] : ends[at + len(values)]])
        elif pa.types.is_boolean(kind):
            self._streams[name].update(values.to_numpy(zero_copy_only=False))
        elif pa.types.is_primitive(kind):
            width = kind.byte_width
            data = values.buffers()[1]
            self._streams[name].update(data.slice(values.offset * width, len(values) * width))
        else:
            self._streams[name].update("".join(map(repr, values.to_pylist())).encode())
