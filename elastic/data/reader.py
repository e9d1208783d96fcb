"""Cutting a stream into the global batches of steps."""

from collections.abc import Callable
from typing import NamedTuple

from elastic.config import TrainConfig
from elastic.data.digest import digest
from elastic.data.planned import PLAN, Plan
from elastic.data.sampler import StepEnd
from elastic.data.streams import Cursor, Draw, Stream, take_across_epochs
from elastic.errors import ConfigError, TaskError


class GlobalBatch(NamedTuple):
    epoch: int
    micro_batches: list[list[Draw]]
    end: StepEnd


class StepReader:
    """Reads one step after another. After an error, only `seek` makes it usable again.

    `sources` are the names of a Mixture's sources, for the history.
    """

    def __init__(
        self,
        make_stream: Callable[[], Stream],
        train: TrainConfig,
        plan: Plan | None,
        sources: list[str],
    ) -> None:
        self._make_stream = make_stream
        self._train = train
        self._plan = plan
        self._stream = make_stream()
        self._is_sound = True
        self._step = 0
        self._samples = 0
        self._sources = {name: [0, 0] for name in sources}
        """Each one's samples so far, and its epoch."""
        self._next: list[Draw] | None = None
        """The next step's samples, which are taken early to see whether the epoch ends."""

    def is_ready(self) -> bool:
        """Whether `read` would return at once."""
        return False

    def seek(self, step: int, cursor: Cursor) -> None:
        """Go on after `step`, which has ended with `cursor`."""
        if not self._is_sound:
            self._stream = self._make_stream()
        self._is_sound = False
        self._stream.seek(cursor["stream"])
        self._step = step
        self._samples = cursor["samples"]
        self._sources = {name: list(each) for name, each in cursor["sources"].items()}
        self._next = None
        self._is_sound = True

    def read(self) -> GlobalBatch | None:
        """The next step's batch, or None after the run's last step."""
        if not self._is_sound or self._step == self._train.steps:
            return None
        self._is_sound = False
        batch = self._planned(self._plan) if self._plan else self._regular()
        self._step += batch is not None
        self._is_sound = True
        return batch

    def _regular(self) -> GlobalBatch | None:
        train = self._train
        draws = self._take() if self._next is None else self._next
        if not draws and self._step:
            if self._stream.epoch + 1 == train.epochs:
                return None
            self._stream.next_epoch()
            draws = self._take()
        if not draws:
            raise ConfigError(
                f"train.drop_last leaves nothing: epoch {self._stream.epoch} of the dataset has "
                f"fewer samples than train.global_batch_size ({train.global_batch_size})."
            )
        cursor = self._cursor_after(draws, self._stream.epoch, {})
        self._next = self._take()
        cursor["ends_epoch"] = not self._next
        size = train.micro_batch_size
        return _batch([draws[at : at + size] for at in range(0, len(draws), size)], cursor)

    def _take(self) -> list[Draw]:
        draws = self._stream.take(self._train.global_batch_size)
        return [] if self._train.drop_last and len(draws) < self._train.global_batch_size else draws

    def _planned(self, plan: Plan) -> GlobalBatch:
        step = self._step + 1
        planned = plan(step)
        wanted = sorted(index for indices in planned for index in indices)
        first = self._samples
        if wanted != list(range(first, first + len(wanted))):
            raise TaskError(
                f"plan({step}) gives {len(wanted)} indices from {wanted[0]} to {wanted[-1]}. Data "
                "without an index can only be read in order, so this step must take each of the "
                f"samples {first} to {first + len(wanted) - 1} once."
            )
        taken = take_across_epochs(self._stream, len(wanted))
        draws = [draw._replace(number=number) for number, (draw, _) in enumerate(taken, first)]
        cursor = self._cursor_after(draws, taken[0][1], {PLAN: digest(planned)})
        return _batch([[draws[index - first] for index in each] for each in planned], cursor)

    def _cursor_after(self, draws: list[Draw], epoch: int, digests: dict[str, str]) -> Cursor:
        self._samples += len(draws)
        for draw in draws:
            for name, own_epoch in draw.origins:
                self._sources[name] = [self._sources[name][0] + 1, own_epoch]
        return {
            "epoch": epoch,
            "ends_epoch": False,
            "samples": self._samples,
            "sources": dict(self._sources),
            "stream": self._stream.cursor(),
            "digests": self._stream.digests() | digests,
        }


def _batch(micro_batches: list[list[Draw]], cursor: Cursor) -> GlobalBatch:
    columns: dict[str, float] = {}
    for name, (samples, epoch) in cursor["sources"].items():
        columns |= {f"data_{name}_samples": float(samples), f"data_{name}_epoch": float(epoch)}
    return GlobalBatch(cursor["epoch"], micro_batches, StepEnd(cursor, cursor["digests"], columns))
