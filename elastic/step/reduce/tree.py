"""The fixed binary tree along which a step's gradients are added.

Its leaves are the micro-batches. A subtree is an aligned range of them: [k * 2^n, (k + 1) * 2^n),
cut off at the last leaf. Floating-point addition commutes, so a sum that follows the tree has
the same bits whoever computes which part of it. Two halves of one subtree are called a pair.
"""

from collections.abc import Iterable
from functools import lru_cache

Subtree = tuple[int, int]


def push(stack: list[Subtree], subtree: Subtree, leaves: int) -> int:
    """Add the next subtree to the stack, join pairs, and return how many joins that took."""
    joins = 0
    while stack and _are_a_pair(stack[-1], subtree, leaves):
        subtree = (stack.pop()[0], subtree[1])
        joins += 1
    stack.append(subtree)
    return joins


def _are_a_pair(left: Subtree, right: Subtree, leaves: int) -> bool:
    start = left[0]
    width = left[1] - left[0]
    return start % (2 * width) == 0 and right[1] == min(start + 2 * width, leaves)


def joined(parts: Iterable[Subtree], leaves: int) -> tuple[Subtree, ...]:
    """What remains of adjacent subtrees once all pairs among them are joined."""
    stack: list[Subtree] = []
    for subtree in parts:
        push(stack, subtree, leaves)
    return tuple(stack)


def buffers_needed(share: range, leaves: int) -> int:
    """How many buffers it takes to sum these leaves in order. A pair's second leaf needs none."""
    stack: list[Subtree] = []
    most = 0
    for leaf in share:
        joins = push(stack, (leaf, leaf + 1), leaves)
        most = max(most, len(stack) + max(0, joins - 1))
    return most


@lru_cache(maxsize=4096)
def subtrees(share: range, leaves: int) -> tuple[Subtree, ...]:
    """The fewest subtrees that cover a worker's share of the leaves."""
    return joined(((leaf, leaf + 1) for leaf in share), leaves)
