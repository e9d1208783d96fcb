"""Running inside a trial of Ray Tune: its resources, its reports, and its end."""

import contextlib
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ray

from elastic.config import Config
from elastic.errors import ClusterError
from elastic.ray_backend.placement import capacity, group_room, needs
from elastic.util.private_names import if_still_there

_SETTLE_S = 2.0
"""The group of a trial that has just ended is removed a moment later."""
_TUNES_OWN = {
    *("checkpoint_dir_name", "config", "date", "done", "experiment_tag", "hostname"),
    *("iterations_since_restore", "node_ip", "pid", "should_checkpoint", "time_since_restore"),
    *("time_this_iter_s", "time_total_s", "timestamp", "training_iteration", "trial_id"),
}
"""Keys of a result that Tune acts on, or overwrites: a metric named `done` would end the trial."""


@dataclass(frozen=True)
class Trial:
    id: str
    folder: str | None
    """Where Tune keeps its results, if that is a path."""
    scratch: str
    """The temporary folder that Tune gives it to work in."""
    thread: Any
    """The one that runs its function."""


def current_trial() -> Trial | None:
    """The trial whose function this process runs, if any. Ray has no public way to ask."""
    if "ray.tune" not in sys.modules:
        return None
    with if_still_there("ray", "A Tune trial is not recognised as one."):
        from ray.train._internal.session import get_session

        session: Any = get_session()
        if session and session.world_rank is None:  # else it is a worker of Ray Train
            is_path = session.storage.storage_filesystem.type_name == "local"
            folder = session.storage.trial_fs_path if is_path else None
            scratch = session.storage.trial_working_directory
            return Trial(session.trial_id, folder, scratch, session.training_thread)
    return None


@contextlib.contextmanager
def holding_the_trial(limit_s: float) -> Iterator[None]:
    """If Tune stops this process's trial, make it wait for the end of the block, within a limit.

    Tune raises SystemExit from `report`, joins the function's thread with a timeout of 0, and then
    ends the process and its placement group. No setting lengthens that, and a save needs both.
    """
    if (trial := current_trial()) is None:
        yield
        return
    over = threading.Event()
    join = trial.thread.join

    def patient_join(timeout: float | None = None) -> Any:
        over.wait(limit_s)
        return join(timeout)

    trial.thread.join = patient_join
    try:
        yield
    finally:
        over.set()
        trial.thread.join = join


def report(row: dict[str, Any]) -> None:
    """Returns once Tune has decided that the trial goes on, and else raises SystemExit."""
    from ray import tune

    tune.report({f"task/{k}" if k in _TUNES_OWN else k: value for k, value in row.items()})


def trial_resources(config: Config) -> Any:
    from ray import tune

    use_gpu = config.scaling.use_gpu
    if use_gpu == "auto" and ray.is_initialized():
        use_gpu = "GPU" in ray.cluster_resources()
    elif use_gpu == "auto":  # Tune will start a Ray on this machine
        import torch

        use_gpu = torch.cuda.is_available()
    worker = needs(config, bool(use_gpu))
    if config.run.local or not worker:
        return tune.PlacementGroupFactory([worker or {"CPU": 1.0}])
    # The first bundle is that of the trial's function, which only waits.
    return tune.PlacementGroupFactory(
        [{}] + [worker] * (config.max_workers + config.scaling.spares)
    )


def require_room_in_trial(wanted: dict[str, float], workers: int) -> None:
    """In a trial, raise if that many workers could only wait: trials keep what they reserve."""
    if current_trial() is None or (room := group_room(wanted)) >= workers:
        return
    # With no room at all in the trial's group, workers take what lies outside every group.
    if room < 1:
        deadline = time.monotonic() + _SETTLE_S
        while time.monotonic() < deadline:
            if capacity(_unreserved(), wanted) >= workers:
                return
            time.sleep(0.1)
    each = ", ".join(f"{name}: {amount:g}" for name, amount in wanted.items())
    raise ClusterError(
        f"This Tune trial has room for {room:g} of the {workers} workers that it needs "
        f"(scaling.min_workers), each with {each}. What a trial reserves for its own function is "
        "not open to workers. Reserve theirs with "
        "tune.with_resources(trial, elastic.callbacks.Tune.resources(config)), or set "
        "run.local=true to train in the trial's own process."
    )


def _unreserved() -> dict[str, float]:
    left: Any = Counter(ray.cluster_resources())
    for group in ray.util.placement_group_table().values():
        for bundle in group["bundles"].values() if group["state"] == "CREATED" else ():
            left.subtract(bundle)
    return dict(left)
