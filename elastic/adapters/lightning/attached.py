"""A module with the stand-ins for `self.trainer` and `self.log`, and how its hooks are called."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from elastic import Config
from elastic.adapters.lightning.counters import Counters
from elastic.adapters.lightning.data import TRAINING, VALIDATION, Data, Preparation
from elastic.adapters.lightning.hooks import TRANSFER, checked_module
from elastic.adapters.lightning.library import overrides, package_of
from elastic.adapters.lightning.logs import Entry, Log, Recording
from elastic.adapters.lightning.stand_in import Position, StandInTrainer
from elastic.adapters.patching import replaced

logger = logging.getLogger(__name__)
_OF_A_LOGGER = ("experiment", "log_", "save_dir", "root_dir", "version", "watch")


@dataclass
class Unmoved:
    """A batch that stays on the CPU until the user's transfer hooks get it."""

    batch: Any

    def to(self, device: torch.device) -> "Unmoved":
        return self


class Attached:
    def __init__(
        self, module: Any, data: Data, config: Config, device: torch.device, position: Position
    ) -> None:
        self.module = checked_module(module)
        self.data = data
        self.device = device
        self.position = position
        self.is_sharded = config.mesh.shard > 1
        self.trainer = StandInTrainer(module, data.datamodule, config, device, position)
        self.log = Log(module)
        self.counters = Counters(module)
        self._is_set_up = False
        # Of a module without a forward(), the driver has warned.
        self._awaits_forward = config.train.compile and overrides(module, "forward")
        self._attach()

    def _attach(self) -> None:
        for each in self.module.modules():
            if package_of(each, "LightningModule"):
                each.trainer = self.trainer
                each.log = self.log
        if self.data.datamodule is not None:
            self.data.datamodule.trainer = self.trainer

    def detach(self) -> None:
        """`make_module` may have returned an object that its caller goes on to use."""
        for each in self.module.modules():
            if package_of(each, "LightningModule"):
                each.trainer = None
                vars(each).pop("log", None)
        if self.data.datamodule is not None:
            self.data.datamodule.trainer = None

    def gives_loaders(self) -> bool:
        hooks = (TRAINING, VALIDATION)
        return any(self.data.giver(hook, self.module) is self.module for hook in hooks)

    def open_data(self, preparation: Preparation) -> None:
        """Get as far as Lightning is when it asks for the loaders."""
        owners = [self.data.datamodule, self.module if self.gives_loaders() else None]
        for owner in owners:
            preparation.run(owner)
        for owner in owners:
            if owner is not None:
                owner.setup(stage="fit")
        self._is_set_up = self.gives_loaders()

    def set_up_module(self, preparation: Preparation) -> None:
        if not self._is_set_up:
            preparation.run(self.module)
            self.module.setup(stage="fit")
        self.module.configure_model()
        checked_module(self.module)
        self._attach()  # those hooks may have added modules

    def call(self, recording: Recording, *args: Any) -> tuple[Any, list[Entry]]:
        """What the recording's hook returns, and what it has logged."""
        with self.log.recording(recording) as entries:
            try:
                return getattr(self.module, recording.hook)(*args), entries
            except AttributeError as error:
                if error.obj is None and str(error.name).startswith(_OF_A_LOGGER):
                    error.add_note(
                        "self.logger is None under from_lightning. What self.log gets goes to the "
                        "history, TensorBoard and the trackers of elastic.callbacks."
                    )
                raise

    def run(self, hook: str, *args: Any) -> list[Entry]:
        """Call a hook outside of any batch. Returns what it has logged."""
        return self.call(Recording(hook), *args)[1]

    def step(self, recording: Recording, *indices: int) -> Any:
        """`training_step` or `validation_step`, which need not take `batch_idx`."""
        signature = inspect.signature(getattr(self.module, recording.hook))
        kinds = [each.kind for each in signature.parameters.values()]
        if inspect.Parameter.VAR_POSITIONAL not in kinds and len(kinds) == 1:
            indices = ()
        return self.call(recording, recording.batch, *indices)[0]

    def as_forward(self, work: Callable[[], Any]) -> Any:
        """`work()`, inside the module's forward hooks if FSDP2 gathers its parameters in those.

        A step usually calls the module's layers, and not the module.
        """
        module = self.module
        if not self.is_sharded:
            return work()

        def forward() -> Any:
            standing_in.close()  # the step may call the module's own
            return work()

        with contextlib.ExitStack() as standing_in:
            standing_in.enter_context(replaced(module, "forward", forward))
            return module()

    @contextlib.contextmanager
    def expecting_forward(self) -> Iterator[None]:
        """Around a training step. Warns if the first does not use what `train.compile` compiled."""
        module = self.module
        if not (self._awaits_forward and "forward" in vars(module)):
            yield
            return
        compiled = module.forward

        @functools.wraps(compiled)
        def forward(*args: Any, **kwargs: Any) -> Any:
            self._awaits_forward = False
            return compiled(*args, **kwargs)

        with replaced(module, "forward", forward):
            yield
        if self._awaits_forward:
            self._awaits_forward = False
            logger.warning(
                "train.compile compiles %s.forward(), and training_step has not called it, so the "
                "step runs uncompiled. Call self(...) there, in place of the module's layers.",
                type(module).__name__,
            )

    def transferred(self, batch: Any, dataloader_idx: int) -> Any:
        datamodule = self.data.datamodule
        before, transfer, after = (
            getattr(datamodule if overrides(datamodule, hook) else self.module, hook)
            for hook in TRANSFER
        )
        with torch.autocast(self.device.type, enabled=False):
            if isinstance(batch, Unmoved):
                batch = transfer(before(batch.batch, dataloader_idx), self.device, dataloader_idx)
            return after(batch, dataloader_idx)
