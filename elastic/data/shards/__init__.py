"""Files that are too large for a node, as a dataset with a length.

The files are cut into blocks, whose row counts make the `manifest`. From those alone, `order`
computes which row comes at any position of any epoch, so there is no state to save. A block is
fetched whole into the `cache` that a node's processes share, and its rows are read from there.
"""

from elastic.data.shards.dataset import Shards

__all__ = ["Shards"]
