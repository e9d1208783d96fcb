"""What one worker holds of the training run."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from torch import nn

from elastic.comm.mesh import Mesh
from elastic.errors import ConfigError
from elastic.state.buffers import Buffers
from elastic.state.codec import decode, encode
from elastic.state.loss_scale import LossScale
from elastic.state.model_state import Frozen, Modes, Weights, eval_mode
from elastic.state.optimizer_internals import OptimizerInternals
from elastic.state.optimizer_state import OptimizerStates
from elastic.state.optimizers import Optimizers
from elastic.state.part import Part, Reader, Recorder


class TrainState:
    """This worker's part of a replica: all that a joiner or a resume needs.

    It holds no step under way. Only a committed step, or installing a snapshot, changes it.
    """

    def __init__(
        self, model: nn.Module, optimizers: Optimizers, loss_scale: LossScale, mesh: Mesh
    ) -> None:
        self.model = model
        self.optimizers = optimizers
        self.loss_scale = loss_scale
        self.mesh = mesh
        """Says which part of each sharded tensor is this worker's."""
        self.parameters = dict(model.named_parameters())
        self.buffers = Buffers(model)
        self.step = 0
        """The last finished step."""
        self.skips = 0
        """How many steps in a row were skipped."""
        self.cursor: dict[str, Any] | None = None
        """Where the last step has left the data, if that has no index."""
        self.parts: dict[str, Part] = {
            "kinds": _Kinds([*optimizers.family, *optimizers.task_schedulers]),
            "model": Weights(model),
            "frozen": Frozen(self.parameters),
            "eval_mode": Modes(model),
            "optimizers": OptimizerStates(optimizers),
            "optimizer_internals": OptimizerInternals(optimizers, model),
            "schedulers": _StateDicts(optimizers.schedulers),
            "task_schedulers": _StateDicts(optimizers.task_schedulers),
            "loss_scale": _LossScale(loss_scale),
            "step": _Counter(self, "step"),
            "skips": _Counter(self, "skips"),
            "cursor": _Cursor(self),
        }
        """Joins, checkpoints and audits walk these in order. The names are keys of `state.json`,
        and a part that an older checkpoint lacks stays as it was built."""
        if optimizers.schedules.metrics:
            self.parts["schedule_metrics"] = optimizers.schedules

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The model as it is evaluated: in eval mode, with the weights after `optimizer.eval()`.

        Afterwards every mode and every bit is as it was. No checkpoint's copy may be under way.
        """
        with self.optimizers.evaluation_weights(), eval_mode(self.model):
            yield

    def refresh_copies(self) -> None:
        """Bring the copies of buffers and offloaded weights up to date with the model."""
        self.buffers.commit()
        self.optimizers.refresh_copies()

    def trainable(self) -> list[bool]:
        """For each of the optimizers' parameters, whether it gets a gradient."""
        return [parameter.requires_grad for parameter in self.optimizers.parameters.values()]

    def clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None


class _Kinds:
    """The classes whose state follows. The coordinator compares only the outer optimizers."""

    audited = True

    def __init__(self, objects: list[Any]) -> None:
        self._names = [type(each).__name__ for each in objects]

    def describe(self, name: str, recorder: Recorder) -> Any:
        return self._names

    def restore(self, saved: Any, reader: Reader) -> None:
        if saved != self._names:
            raise ConfigError(
                f"Cannot resume: optimizer() made {', '.join(saved)}, and now makes "
                f"{', '.join(self._names)}. Change it back, or start a new run: another run.name, "
                "with run.init_from for the weights."
            )


class _StateDicts:
    """Objects with `state_dict` and `load_state_dict`."""

    audited = True

    def __init__(self, objects: list[Any]) -> None:
        self._objects = objects

    def describe(self, name: str, recorder: Recorder) -> Any:
        return encode([each.state_dict() for each in self._objects], name, recorder.keep)

    def restore(self, saved: Any, reader: Reader) -> None:
        for each, state in zip(self._objects, decode(saved, reader.fetch), strict=True):
            each.load_state_dict(state)


class _LossScale:
    audited = True

    def __init__(self, loss_scale: LossScale) -> None:
        self._loss_scale = loss_scale

    def describe(self, name: str, recorder: Recorder) -> Any:
        return asdict(self._loss_scale)

    def restore(self, saved: Any, reader: Reader) -> None:
        if saved["enabled"] == self._loss_scale.enabled:  # the precision may change on a resume
            self._loss_scale.scale = saved["scale"]
            self._loss_scale.good_steps = saved["good_steps"]


class _Counter:
    audited = True

    def __init__(self, state: TrainState, key: str) -> None:
        self._state = weakref.proxy(state)  # a cycle would keep a dropped model in memory
        self._key = key

    def describe(self, name: str, recorder: Recorder) -> Any:
        return getattr(self._state, self._key)

    def restore(self, saved: Any, reader: Reader) -> None:
        setattr(self._state, self._key, saved)


class _Cursor:
    audited = False  # a source's `state_dict()` may name a node's paths; each vote compares records

    def __init__(self, state: TrainState) -> None:
        self._state = weakref.proxy(state)

    def describe(self, name: str, recorder: Recorder) -> Any:
        return encode(self._state.cursor, name, recorder.keep)

    def restore(self, saved: Any, reader: Reader) -> None:
        self._state.cursor = decode(saved, reader.fetch)
