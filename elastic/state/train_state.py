"""What one worker holds of the training run."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from elastic.comm.mesh import Mesh
from elastic.state.buffers import Buffers
from elastic.state.loss_scale import LossScale
from elastic.state.optimizers import Optimizers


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

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The model as it is evaluated. Afterwards every mode is as it was."""
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            yield
        finally:
            self.model.train()
            for module, training in modes:
                module.training = training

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
