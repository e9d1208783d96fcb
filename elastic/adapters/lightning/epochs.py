"""What training has logged and collected in this epoch, and the hooks that follow an update."""

import json
import logging
from typing import Any, NoReturn

import torch

from elastic import TaskError
from elastic.adapters.lightning import logs, metrics
from elastic.adapters.lightning.attached import Attached
from elastic.adapters.lightning.collected import Collected, lending
from elastic.adapters.lightning.counters import withheld
from elastic.adapters.lightning.library import checksums, overrides
from elastic.adapters.lightning.logs import Entry
from elastic.adapters.lightning.packing import pack, unpack

logger = logging.getLogger(__name__)
_NO_BATCH = (
    "on_train_batch_end cannot read its batch under from_lightning: it runs once a step, and the "
    "batch is spread over the workers. Move that code into training_step."
)


class EpochState:
    """The trainer takes it for a scheduler that steps by epoch.

    So it is saved, given to joiners and audited, and yet adds no key to the module's state dict.
    Every worker changes it in the same way, in `after_update`. It holds only plain containers,
    which a rehearsal can put back.
    """

    def __init__(self, attached: Attached) -> None:
        self._attached = attached
        self._warned: set[str] = set()
        self._of_hooks: set[str] = set()
        """The names under which hooks have logged numbers, in the `after_update` under way."""
        self._state: dict[str, Any] = {
            "ends": [0, 0],  # the last steps of the last two epochs
            "epoch": 0,  # the one whose end hook is next
            "totals": {},  # the entries logged with on_epoch, reduced
            "latest": {},  # the last value under each name, or None if it is not kept
            "metrics": {},
            "lists": {},
            "lasting": [],  # metrics that on_train_epoch_end updates, such as a best value
            "finished": None,  # the metrics and lists of an epoch that this step has ended
        }

    def step(self) -> None:
        """The trainer calls it at an epoch's last step, even a skipped one."""
        self._state["ends"] = [self._state["ends"][1], self._attached.position.now().step]

    def state_dict(self) -> dict[str, Any]:
        outline, words = pack(self._state, torch.device("cpu"))
        return {"outline": as_json(outline), "words": words}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = unpack(json.loads(state["outline"]), state["words"], self._attached.device)

    @property
    def latest(self) -> dict[str, Any]:
        return self._state["latest"]

    @property
    def has_just_ended(self) -> bool:
        return self._state["ends"][1] == self._attached.position.now().step

    @property
    def collected(self) -> Collected:
        return Collected(self._state["metrics"], self._state["lists"])

    def for_validation(self) -> Collected:
        """Lightning validates before it ends the epoch, so validation still sees the whole one."""
        finished = self._state["finished"]
        return (Collected(*finished) if finished else self.collected).copy()

    def batch_idx(self, step: int) -> int:
        return step - 1 - max((end for end in self._state["ends"] if end < step), default=0)

    def start(self) -> None:
        """Once on each worker, before any state is loaded."""
        for hook in ("on_fit_start", "on_train_start", "on_train_epoch_start"):
            logs.accumulate(self._state["totals"], self._attached.run(hook))

    def after_update(
        self, entries: list[Entry], collected: Collected, outputs: dict[str, Any]
    ) -> dict[str, float]:
        """Take in the step's micro-batches. Returns the values for its row, by logged name."""
        state = self._state
        module = self._attached.module
        progress = self._attached.position.now()
        state["finished"] = None
        row: dict[str, float] = {}
        while state["epoch"] < progress.epoch and state["ends"][1]:  # its last step was skipped
            row |= self._end_epoch()

        with lending(module, Collected(collected.copy().metrics), takes_new=False):
            row |= self._log_step(entries)
        self.collected.add(collected)
        for name, states in state["metrics"].items():
            state["metrics"][name] = metrics.compacted(module.get_submodule(name), states)
        if overrides(module, "on_train_batch_end"):
            with lending(module, self.collected):
                arguments = outputs, withheld(_NO_BATCH), self.batch_idx(progress.step)
                row |= self._log_step(self._run("on_train_batch_end", *arguments))

        if self.has_just_ended:
            finished = self.collected.copy()
            state["finished"] = [finished.metrics, finished.lists]
            row |= self._end_epoch()
        self._forget_values_of_hooks()
        return row

    def _forget_values_of_hooks(self) -> None:
        """Each worker has logged its own, and a time among them would look like drift."""
        monitors = {each.monitor for each in self._attached.trainer.lr_scheduler_configs}
        names = {name + suffix for name in self._of_hooks for suffix in ("", "_step", "_epoch")}
        self.latest.update(dict.fromkeys(names & self.latest.keys() - monitors))
        self._of_hooks.clear()

    def _run(self, hook: str, *args: Any) -> list[Entry]:
        with self._attached.counters.withholding(hook):
            entries = self._attached.run(hook, *args)
        self._of_hooks.update(each["name"] for each in entries if "value" in each)
        return entries

    def _run_between_epochs(self, hook: str) -> list[Entry]:
        """Only an update may change the state, so these hooks cannot wait for the validation."""
        module = self._attached.module
        if hook in self._warned or not overrides(module, hook):
            return self._run(hook)
        before = checksums([*module.parameters(), *module.buffers()])
        entries = self._run(hook)
        if checksums([*module.parameters(), *module.buffers()]) != before:
            self._warned.add(hook)
            logger.warning(
                "%s changes the module's weights or buffers. Under from_lightning, an epoch's "
                "validation and checkpoint, the last one's too, come after on_train_epoch_end and "
                "the next on_train_epoch_start. So unlike Lightning's, they see that change.",
                hook,
            )
        return entries

    def _log_step(self, entries: list[Entry]) -> dict[str, float]:
        logs.accumulate(self._state["totals"], (each for each in entries if each["on_epoch"]))
        totals = logs.accumulate({}, (each for each in entries if each["on_step"]))
        return self._named(totals, "_step")

    def _named(self, totals: dict[str, Entry], suffix: str) -> dict[str, float]:
        """As in Lightning, a name that is logged by step and by epoch gets a suffix for each."""
        row = {}
        for name, value in logs.values(self._attached.module, totals).items():
            is_forked = totals[name]["on_step"] and totals[name]["on_epoch"]
            row[name + suffix if is_forked else name] = self.latest[name] = value
        self.latest.update(row)
        return row

    def _end_epoch(self) -> dict[str, float]:
        state = self._state
        attached = self._attached
        of_steps = state["metrics"].keys() - state["lasting"]
        try:
            attached.position.epoch = state["epoch"]
            with lending(attached.module, self.collected):
                numbers = {k: v for k, v in state["totals"].items() if "metric" not in v}
                self._named(numbers, "_epoch")  # for the hook to read in callback_metrics
                totals = logs.accumulate(
                    state["totals"], self._run_between_epochs("on_train_epoch_end")
                )
                row = self._named(totals, "_epoch")
                logs.reset_logged_metrics(attached.module, totals)
            state["metrics"] = {k: v for k, v in state["metrics"].items() if k not in of_steps}
            state["lasting"] = list(state["metrics"])
            attached.position.epoch = state["epoch"] = state["epoch"] + 1
            with lending(attached.module, self.collected):
                state["totals"] = logs.accumulate(
                    {}, self._run_between_epochs("on_train_epoch_start")
                )
        finally:
            attached.position.epoch = None
        return row


def as_json(outline: Any) -> str:
    def refuse(value: Any) -> NoReturn:
        raise TaskError(
            f"Training has put a {type(value).__name__} into a list of the module, which cannot "
            "be shared with the other workers. Append tensors, arrays, numbers or text, or plain "
            "dicts, lists and tuples of those."
        )

    return json.dumps(outline, default=refuse)
