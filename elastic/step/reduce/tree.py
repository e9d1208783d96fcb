"""The fixed binary tree along which a step's gradients are added.

Its leaves are the micro-batches. A subtree is an aligned range of them: [k * 2^n, (k + 1) * 2^n),
cut off at the last leaf. Floating-point addition commutes, so a sum that follows the tree has
the same bits whoever computes which part of it. Two halves of one subtree are called a pair.
"""

from collections.abc import Iterable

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
    start, middle = left
    width = middle - start
    return start % (2 * width) == 0 and right == (middle, min(middle + width, leaves))


def halves(subtree: Subtree) -> tuple[Subtree, Subtree]:
    """The pair that makes a subtree of several leaves."""
    start, stop = subtree
    middle = start + (1 << (stop - start - 1).bit_length() - 1)
    return (start, middle), (middle, stop)


def joined(parts: Iterable[Subtree], leaves: int) -> tuple[Subtree, ...]:
    """What remains of these subtrees once all pairs among them are joined, in order."""
    stack: list[Subtree] = []
    for subtree in sorted(parts):
        push(stack, subtree, leaves)
    return tuple(stack)


def size(subtree: Subtree) -> int:
    return subtree[1] - subtree[0]


def contains(outer: Subtree, inner: Subtree) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]
