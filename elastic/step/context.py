"""What one worker trains: its part of a replica's model, and all that goes with it."""

from typing import TYPE_CHECKING

import torch
from torch import nn

from elastic.comm.mesh import Mesh
from elastic.config import Config
from elastic.data.loader import Loader
from elastic.protocol.phases import PhaseTracker
from elastic.state.buffers import Buffers
from elastic.state.optimizers import Optimizers
from elastic.step.anatomy import Anatomy
from elastic.step.loss_stats import Computed
from elastic.step.precision import LossScale
from elastic.step.reduce.accumulator import Gradients
from elastic.step.reduce.sparse import sparse_parameters
from elastic.step.vote import Verdict
from elastic.task import Task

if TYPE_CHECKING:
    from elastic.step.sharding import Sharding


class StepContext:
    def __init__(
        self,
        task: Task,
        config: Config,
        loader: Loader,
        mesh: Mesh,
        model: nn.Module,
        optimizers: Optimizers,
        sharding: "Sharding | None",
        phases: PhaseTracker,
    ) -> None:
        self.task, self.config, self.loader, self.mesh = task, config, loader, mesh
        self.model, self.optimizers, self.sharding, self.phases = (
            model,
            optimizers,
            sharding,
            phases,
        )
        self.source = loader.source
        self.parameters = dict(model.named_parameters())
        self.buffers = Buffers(model)
        self.anatomy = Anatomy(model, optimizers)
        self.loss_scale = LossScale.initial(config.train.precision)
        self.step = 0
        """The last finished step."""
        self.skips = 0
        """Skipped steps in a row."""
        self.verdict: Verdict | None = None
        """Of the last step that it finished itself."""
        self.held: tuple[int, int] | None = None
        """(generation, step) of a reduced gradient that awaits its verdict."""
        self.attempt: Computed | None = None
        """The step under way. If a peer is lost before any sum is changed, it is of use again."""
        self.trainable = self._flags()
        """Which of the optimizers' parameters are trained. The buckets follow from it."""
        self.gradients = self._lay_out()

    def _flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.optimizers.parameters.values()]

    def _lay_out(self) -> Gradients:
        gradients = Gradients(
            [p for p in self.optimizers.parameters.values() if p.requires_grad],
            sparse_parameters(self.model, self.optimizers.all),
            self.mesh,
            self.config.train.deterministic,
        )
        gradients.reserve(self.leaves(self.source.sampler.micro_batches(1)))
        return gradients

    def refresh(self) -> None:
        """Catch up with changes from outside the step: `after_update`, or a snapshot."""
        self.buffers.commit()
        self.optimizers.refresh_copies()
        if (flags := self._flags()) != self.trainable:
            self.trainable = flags
            self.gradients.close()
            del self.gradients  # its buffers go before the new ones come
            self.gradients = self._lay_out()

    def thawed(self) -> str:
        """The name of a parameter that has a gradient, though it was frozen when the step began."""
        flagged = zip(self.optimizers.parameters.items(), self.trainable, strict=True)
        return next((n for (n, p), trained in flagged if not trained and p.grad is not None), "")

    def leaves(self, micro_batches: int) -> int:
        """A leaf of the tree is one micro-batch for each shard rank."""
        return -(-micro_batches // self.mesh.shard)

    def clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def read_gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        return self.sharding.read_gradient(parameter) if self.sharding else parameter.grad

    def drop_held(self) -> None:
        """No verdict will come for the held gradient. A peer's abort may have made it garbage."""
        if self.held is not None:
            self.held = None
            self.gradients.wipe()

    def abandon_step(self) -> None:
        """Back to the last committed step. A held gradient stays: its verdict may yet come."""
        if self.held is None and not self.gradients.discard():
            self.attempt = None
        self.buffers.restore()
        self.clear_gradients()
