"""Whether a new worker has built what the run needs."""

import pickle
from collections.abc import Mapping

from elastic.coordinator.compatibility import Compatibility
from elastic.coordinator.publisher import Publisher
from elastic.membership.journal import Store
from elastic.protocol.membership import Refuse
from elastic.protocol.worker import BuildSummary, StorageUnusable
from elastic.rundir.writer import RunWriter

_SUMMARY = "summary"
"""The store's key for the first build, which is too large to rewrite with the journal."""


class Admission:
    def __init__(
        self, compatibility: Compatibility, store: Store, writer: RunWriter, publisher: Publisher
    ) -> None:
        self._compatibility = compatibility
        self._store = store
        self._writer = writer
        self._publisher = publisher
        self._first: dict[str, dict[str, str]] = {}
        """The first `BuildSummary.digests` from each kind of hardware."""
        if accepted := store.get(_SUMMARY):
            self.review(-1, pickle.loads(accepted))

    def review(self, worker: int, note: BuildSummary | StorageUnusable) -> Refuse | None:
        """Raises ConfigError if the first build does not fit the checkpoint."""
        if isinstance(note, StorageUnusable):
            return Refuse(worker, "CheckpointError", note.reason)
        compatibility = self._compatibility
        if compatibility.summary is None:
            for warning in compatibility.accept_first(note):
                self._publisher.warn_once(warning)
            self._store.put(_SUMMARY, pickle.dumps(note), overwrite=False)
            self._writer.accept_config()
        if difference := compatibility.differs(note):
            reason = f"{difference}. A Task must build the same model and data on every worker."
            return Refuse(worker, "TaskError", reason)
        if warning := compatibility.brings_second_hardware(note):
            self._publisher.warn_once(warning)
        first = self._first.setdefault(note.hardware, {})
        if warning := content_differs(note.digests, first):
            self._publisher.warn_once(warning)
        first |= note.digests | first
        return None


def content_differs(own: Mapping[str, str], first: Mapping[str, str]) -> str:
    """A warning if two workers have other samples, or get another loss from the same weights."""
    differing = [key for key in own if first.get(key, own[key]) != own[key]]
    causes = (
        "the order of a folder's files, a generator without a seed, the time, or a file that "
        "differs between nodes"
    )
    if data := [key for key in differing if key.endswith("dataset()")]:
        return (
            f"{data[0]} gives other samples on one worker than on another, so the result depends "
            f"on the cluster. Look for {causes}"
        )
    if {"loss", "gradient"}.isdisjoint(differing):
        return ""
    if "weights" in differing:  # a joiner gets the members' weights
        return ""
    what = "value" if "loss" in differing else "gradient"
    tensors = [key.removeprefix("tensor ") for key in differing if key.startswith("tensor ")]
    named = (
        f" They differ in {tensors[0]}, which is not part of the training state." if tensors else ""
    )
    return (
        f"loss() gives another {what} on one worker than on another, from the same weights and "
        f"samples, so the result depends on the cluster.{named} Look for {causes}. If there is "
        "none, a machine may be faulty"
    )
