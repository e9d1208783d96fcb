"""What a step needs beside the training state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from elastic.config import Config
from elastic.data.loader import Loader
from elastic.protocol.phases import PhaseTracker
from elastic.state.train_state import TrainState
from elastic.step.gradient_digest import GradientDigest
from elastic.step.loss_stats import Attempt, LossStats
from elastic.step.reduce.accumulator import GradientAccumulator
from elastic.step.reduce.reducer import GradientReducer
from elastic.step.reduce.sparse import sparse_parameters
from elastic.step.task_checks import StructureCheck
from elastic.step.vote import Verdict
from elastic.task import Task

if TYPE_CHECKING:
    from elastic.step.hidden.search import HiddenStateSearch
    from elastic.step.sharding import Sharding

_PATCH = "patch "


class StepContext:
    """The Task, its data, the gradient buffers and the step under way. None of it is saved.

    A worker builds one for each replica that it is part of, and keeps it across generations.
    Only the training thread uses it.
    """

    def __init__(
        self,
        state: TrainState,
        task: Task,
        config: Config,
        loader: Loader,
        sharding: Sharding | None,
        phases: PhaseTracker,
    ) -> None:
        self.state = state
        self.mesh = state.mesh
        self.task = task
        self.config = config
        self.loader = loader
        self.source = loader.source
        self.sharding = sharding
        self.phases = phases
        self.structure = StructureCheck(state.model, state.optimizers)
        self.search: HiddenStateSearch | None = None
        """Unset in a replay, which runs no micro-batch but the step's own."""
        self.awaits_weights = False
        """The model was built without values, which a snapshot is to bring."""
        self.attempt: Attempt | None = None
        """The step under way. If a peer is lost before any sum is changed, a part of it is kept."""
        self.scores: dict[tuple[str | None, int], tuple[LossStats, dict[str, Any]]] = {}
        """The evaluation under way, by set and batch. It is kept if a peer is lost."""
        self.metrics_change_state = False
        """`eval_metrics` has been seen to change something, so every worker must call it."""
        self.held: tuple[int, int] | None = None
        """(generation, step) of a reduced gradient that awaits its verdict."""
        self.held_patches: list[torch.Tensor] = []
        """The bytes of that step's changes in large buffers, once they have arrived."""
        self.last_verdict: Verdict | None = None
        """The verdict of the last step that this worker committed, for peers that missed it."""
        self.is_sound = True
        """False while the state may be no step's: in the middle of an update, or in dispute."""
        self.rehearsal_is_harmless = False
        """The last rehearsal to begin changes no weight, so a sibling's death spoils nothing."""
        self.update_was_collective = False
        """The last update entered a collective, as an `after_update` on a mesh may."""
        self.versions: dict[str, int] = {}
        """Each parameter's count of changes, as the micro-batches under way began."""
        self.switches: list[bool] = []
        """Each module's mode, then each parameter's `requires_grad`, by then. Until the update."""
        self.trainable = state.trainable()
        """The parameters for which the buckets are laid out."""
        self.gradients = self._new_accumulator()
        self.reducer = GradientReducer(self.gradients, self.mesh)
        self.bits_by_optimizer = self._bits_by_optimizer()
        """Which of those parameters each optimizer holds."""
        self._modules = list(state.model.modules())
        self._warned: set[str] = set()

    def _bits_by_optimizer(self) -> list[int]:
        optimizers = self.state.optimizers
        trained = [name for name, p in optimizers.parameters.items() if p.requires_grad]
        return [
            sum(1 << index for index, name in enumerate(trained) if name in own)
            for own in optimizers.names_by_optimizer()
        ]

    def _new_accumulator(self) -> GradientAccumulator:
        optimizers = self.state.optimizers
        accumulator = GradientAccumulator(
            [p for p in optimizers.parameters.values() if p.requires_grad],
            sparse_parameters(self.state.model, optimizers.all),
            self.mesh,
            ordered=self.config.train.deterministic,
        )
        accumulator.reserve(self.leaves_of_step(1))
        return accumulator

    def leaves(self, micro_batches: int) -> int:
        """A leaf of the tree of sums is one micro-batch for each shard rank."""
        return -(-micro_batches // self.mesh.shard)

    def leaves_of_step(self, step: int) -> int:
        return self.leaves(self.source.sampler.micro_batches(step))

    def intervals_ending(self, step: int) -> set[str]:
        """Those of a `Schedule`'s "epoch" and "eval" that end with this step."""
        every = self.config.train.eval_every_steps
        ends = {"epoch": self.source.sampler.ends_epoch(step), "eval": every and step % every == 0}
        return {interval for interval, ended in ends.items() if ended}

    def evaluates_after(self, step: int) -> bool:
        if step == 0 or not self.source.eval_sets:
            return False
        ending = self.intervals_ending(step)
        awaited = self.state.optimizers.schedules.awaiting_evaluation(ending)
        return "eval" in ending or bool(awaited) or self.source.ends_after(step)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.source.host.warn(message)

    def note_versions(self) -> None:
        self.versions = {name: p._version for name, p in self.state.parameters.items()}
        self.switches = [each.training for each in self._modules]
        self.switches += [each.requires_grad for each in self.state.parameters.values()]

    def changed_parameter(self) -> str | None:
        """The name of one that has been changed in place since `note_versions`."""
        parameters = self.state.parameters
        return next((n for n, was in self.versions.items() if parameters[n]._version != was), None)

    def read_gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        return self.sharding.read_gradient(parameter) if self.sharding else parameter.grad

    @contextlib.contextmanager
    def digesting(self, digest: GradientDigest) -> Iterator[None]:
        """Within this block, `digest` gets this worker's gradients before any are summed."""
        watched = self.sharding if self.sharding and self.mesh.shard > 1 else self.gradients
        watched.watch = digest.add
        try:
            yield
        finally:
            watched.watch = None

    def refresh(self) -> None:
        """Follow a change to the model from outside the step: `after_update`, or a snapshot."""
        self.state.refresh_copies()
        if (trainable := self.state.trainable()) != self.trainable:
            self.trainable = trainable
            self.close()
            del self.gradients, self.reducer  # the old buffers go before the new ones come
            self.gradients = self._new_accumulator()
            self.reducer = GradientReducer(self.gradients, self.mesh)
            self.bits_by_optimizer = self._bits_by_optimizer()

    def reset(self) -> None:
        """Call it once a snapshot has replaced the state: no earlier attempt fits that."""
        self.is_sound = True
        self.versions = {}
        self.switches = []
        self.last_verdict = None
        self.update_was_collective = False
        self.attempt = None
        self.scores = {}
        self.drop_held()
        self.refresh()
        self.source.sampler.follow(self.state.step, self.state.cursor)

    def prepare_next_step(self) -> None:
        """Read the next step's samples, if they come from a stream, and announce that step."""
        step = self.state.step + 1
        if not self.source.sampler.is_ready(step):
            self.phases.enter("load")
            self.source.sampler.prepare(step)
        self.source.announce(step)

    def held_tensors(self) -> dict[str, torch.Tensor]:
        """What a worker at the same position needs, beside the verdict, to finish the held step."""
        patches = {f"{_PATCH}{index}": data for index, data in enumerate(self.held_patches)}
        return self.gradients.reduced() | patches

    def hold(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Take copies of another worker's `held_tensors`."""
        self.gradients.set_reduced(tensors)
        count = sum(key.startswith(_PATCH) for key in tensors)
        patches = (tensors[f"{_PATCH}{index}"] for index in range(count))
        self.held_patches = [data.to(self.mesh.device, copy=True) for data in patches]

    def drop_held(self) -> None:
        """Give up on a verdict for the held gradient, which a peer's abort may have garbled."""
        self.held_patches = []
        if self.held is not None:
            self.held = None
            self.gradients.wipe()

    def abandon_step(self) -> None:
        """Go back to the last committed step, once the broken groups are closed.

        A held gradient stays, since a peer may yet pass on its verdict.
        """
        if self.held is None and not self.reducer.abandon():
            self.gradients.wipe()
            self.attempt = None
        self.is_sound &= self.changed_parameter() is None
        self.versions = {}
        self.state.buffers.restore()
        self.state.clear_gradients()

    def abandon_pass(self) -> None:
        """Before the last `abandon_step`: undo what an error in mid-pass has left in the model."""
        if self.sharding:
            self.sharding.abandon_pass()
        owners: list[tuple[object, str]] = [(each, "training") for each in self._modules]
        owners += [(each, "requires_grad") for each in self.state.parameters.values()]
        for (owner, name), value in zip(owners, self.switches, strict=False):
            setattr(owner, name, value)
        now = dict(self.state.model.named_parameters())
        self.is_sound &= all(now.get(name) is each for name, each in self.state.parameters.items())

    def close(self) -> None:
        self.reducer.close()
        self.gradients.close()
