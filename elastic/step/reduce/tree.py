"""The fixed binary tree along which a step's gradients are added.

Its leaves are the micro-batches. A node is an aligned range of them: [k * 2^n, (k + 1) * 2^n),
cut off at the last leaf. Floating-point addition commutes, so a sum that follows the tree has
the same bits whoever computes which part of it.
"""

from collections.abc import Iterable
from functools import lru_cache

Subtree = tuple[int, int]


def push(stack: list[Subtree], node: Subtree, leaves: int) -> int:
    """Add the next node to the stack, join siblings, and return how many joins that took."""
    joins = 0
    while stack and _are_siblings(stack[-1], node, leaves):
        node = (stack.pop()[0], node[1])
        joins += 1
    stack.append(node)
    return joins


def _are_siblings(left: Subtree, right: Subtree, leaves: int) -> bool:
    start, width = left[0], left[1] - left[0]
    return start % (2 * width) == 0 and right[1] == min(start + 2 * width, leaves)


def joined(nodes: Iterable[Subtree], leaves: int) -> tuple[Subtree, ...]:
    """What remains of adjacent nodes once all siblings among them are joined."""
    stack: list[Subtree] = []
    for node in nodes:
        push(stack, node, leaves)
    return tuple(stack)


def buffers_needed(share: range, leaves: int) -> int:
    """To sum these leaves in order. A leaf with a sibling is added to it, and needs none."""
    stack: list[Subtree] = []
    most = 0
    for leaf in share:
        joins = push(stack, (leaf, leaf + 1), leaves)
        most = max(most, len(stack) + max(0, joins - 1))
    return most


@lru_cache(maxsize=4096)
def subtrees(share: range, leaves: int) -> tuple[Subtree, ...]:
    """The fewest nodes that cover a worker's share of the leaves."""
    return joined(((leaf, leaf + 1) for leaf in share), leaves)
