"""A shaken run: two workers, a kill and a join, a stop, and a resume on one worker."""

import itertools

from tests.support.faults import kill, settled
from tests.support.reference import assert_same_bits

TRAIN = {"steps": 12, "global_batch_size": 16, "micro_batch_size": 4, "eval_every_steps": 2}
"""The `train` section of a shaken run, as far as the caller's does not override it."""
_numbers = itertools.count()


def shaken(fit, task, kill_after=4, stop_after=8, **sections):
    """The resumed run's `Result`, whose history and events are those of both parts.

    `fit` is the fixture. The Task needs an `eval_dataset`: training waits for the kill and the
    stop at the evaluations of those two steps. The first worker is the one that is killed, so
    the state reaches the checkpoint only through a joiner or its donor.
    """
    sections = _completed(sections)
    sections["run"] = {"name": f"shaken-{next(_numbers)}"} | sections.get("run", {})
    script = {kill_after: [settled(2), kill(0), settled(2)], stop_after: lambda t: t.stop()}
    first = fit(task, (1, 2), {2: settled(2)} | script, **sections)
    assert first.metrics["step"] == stop_after, "the run did not wait: has it an eval_dataset?"
    assert first.metrics["workers"] == 2
    return fit(task, 1, **sections)


def assert_survives_shaking(fit, task, **sections):
    """A shaken run ends with the bits of one undisturbed worker. Returns the shaken `Result`."""
    result = shaken(fit, task, **sections)
    calm = _completed(sections)
    calm["run"] = {key: value for key, value in calm.get("run", {}).items() if key != "name"}
    assert_same_bits(result, fit(task, 1, **calm))
    return result


def _completed(sections):
    return sections | {"train": TRAIN | sections.get("train", {})}
