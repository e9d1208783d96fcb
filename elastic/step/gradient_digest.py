"""A digest of what one forward and backward pass gives, before it is added to any other's."""

import torch
import xxhash

from elastic.comm.shards import as_bytes, digest_of, fold


class GradientDigest:
    """The order of the calls makes no difference, and none but the last waits for the device."""

    def __init__(self) -> None:
        self._parts: list[tuple[int, bytes | torch.Tensor]] = []

    def add(self, key: int, tensor: torch.Tensor) -> None:
        if tensor.is_sparse:
            rows = tensor.coalesce()
            self.add(key, rows.indices())
            self.add(key, rows.values())
        else:
            part = digest_of(tensor) if tensor.is_cpu else fold(as_bytes(tensor))
            self._parts.append((key, part))

    def read(self) -> str:
        parts = [(k, p if isinstance(p, bytes) else digest_of(p.cpu())) for k, p in self._parts]
        return xxhash.xxh3_64_hexdigest(repr(sorted(parts)).encode())
