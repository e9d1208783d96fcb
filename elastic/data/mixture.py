"""Several sources in exact shares."""

import heapq
import math
import re
from collections import Counter
from collections.abc import Mapping
from numbers import Real
from typing import Any

from elastic.data.streams import Cursor, Draw, Stream, take_across_epochs
from elastic.errors import TaskError


class Mixture:
    """Takes from each of `sources` its share of the samples, by `weights` or else equally.

    Each source goes through its own epochs, without replacement, so a Mixture never ends. A source
    with a weight of 0 is left out.
    """

    def __init__(
        self, sources: Mapping[str, Any], weights: Mapping[str, float] | None = None
    ) -> None:
        if not isinstance(sources, Mapping) or not sources:
            raise TaskError("Mixture takes a dict with at least one source: {name: data}.")
        for name in sources:
            if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
                raise TaskError(
                    f"Mixture: {name!r} cannot name a source's columns in the history. Use "
                    "letters, digits, '_', '-' and '.'."
                )
        weights = dict.fromkeys(sources, 1) if weights is None else weights
        if not isinstance(weights, Mapping) or weights.keys() != sources.keys():
            raise TaskError(
                f"Mixture: weights is {weights!r}. Give a dict with one number for each source: "
                f"{', '.join(sources)}."
            )
        for name, weight in weights.items():
            is_number = isinstance(weight, Real) and not isinstance(weight, bool)
            if not (is_number and 0 <= weight < math.inf):
                raise TaskError(
                    f"Mixture: the weight of {name} is {weight!r}. Give a number, 0 or more."
                )
        if not any(weights.values()):
            raise TaskError("Mixture: all weights are 0. At least one source must have a share.")
        # By name, so that the order of a dict or a config does not decide the run.
        self.weights = {name: float(weights[name]) for name in sorted(sources) if weights[name]}
        self.sources = {name: sources[name] for name in self.weights}


class MixedStream:
    """A source's n-th sample is due at (n + 1/2) / weight, and the earliest goes first."""

    epoch = 0

    def __init__(self, streams: dict[str, Stream], weights: dict[str, float], prefix: str) -> None:
        self._streams = streams
        self._weights = weights
        self._prefix = prefix
        """The names of the sources around this Mixture, for the history's columns."""
        self._counts = dict.fromkeys(streams, 0)

    def take(self, count: int) -> list[Draw]:
        first = sum(self._counts.values())
        turns = self._next_turns(count)
        shares = {
            name: iter(take_across_epochs(self._streams[name], share))
            for name, share in Counter(turns).items()
        }
        draws = []
        for number, name in enumerate(turns, first):
            draw, epoch = next(shares[name])
            draws.append(Draw(number, draw.item, ((self._prefix + name, epoch), *draw.origins)))
        return draws

    def _next_turns(self, count: int) -> list[str]:
        def due(name: str) -> tuple[float, str]:
            return (self._counts[name] + 0.5) / self._weights[name], name

        queue = sorted(map(due, self._streams))
        turns = []
        for _ in range(count):
            turns.append(name := queue[0][1])
            self._counts[name] += 1
            heapq.heapreplace(queue, due(name))
        return turns

    def next_epoch(self) -> None:
        raise AssertionError("a Mixture never ends")

    def cursor(self) -> Cursor:
        return {
            "counts": dict(self._counts),
            "sources": {name: stream.cursor() for name, stream in self._streams.items()},
        }

    def seek(self, cursor: Cursor) -> None:
        self._counts = dict(cursor["counts"])
        for name, stream in self._streams.items():
            stream.seek(cursor["sources"][name])

    def digests(self) -> dict[str, str]:
        return {k: v for stream in self._streams.values() for k, v in stream.digests().items()}
