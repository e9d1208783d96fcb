"""What Ray holds of one launch: its named, detached actors, and its keys in the control store.

Nothing of it belongs to the driver's job, so any of them finds the others whoever has died.
"""

import contextlib
import pickle
import re
from dataclasses import dataclass
from typing import Any

import ray
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from elastic.protocol.driver import RunGone
from elastic.ray_backend.internals import token_resource
from elastic.ray_backend.pickling import dumps_by_value

NAMESPACE = "elastic"
_LAUNCH = "launch"
_SETTINGS = "settings"


@dataclass(frozen=True, kw_only=True)
class RaySettings:
    """What only the driver can know about where and how the actors are to run."""

    node: str
    """The driver's, which the coordinator prefers."""
    embedded: bool
    variables: dict[str, str]
    """For each worker's runtime_env, which Ray lays over the job's."""
    placement_group: Any
    """The driver's, if its actors belong there, as in a trial of Ray Tune."""
    state_home: tuple[int, str]
    """The driver's user, and where that user's commands look for the control service's token."""


class RayLaunch:
    """Also implements `elastic.membership.journal.Store`."""

    def __init__(self, fit_id: str) -> None:
        self.fit_id = fit_id
        self._prefix = f"{fit_id}/"

    # Keys

    def get(self, key: str) -> bytes | None:
        return internal_kv._internal_kv_get(self._prefix + key, namespace=NAMESPACE)

    def put(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        key = self._prefix + key
        return not internal_kv._internal_kv_put(key, value, overwrite, namespace=NAMESPACE)

    def keys(self, prefix: str) -> list[str]:
        found = internal_kv._internal_kv_list(self._prefix + prefix, namespace=NAMESPACE)
        return [key.decode().removeprefix(self._prefix) for key in found]

    def delete(self, key: str) -> None:
        internal_kv._internal_kv_del(self._prefix + key, namespace=NAMESPACE)

    def publish(self, launch: object, settings: RaySettings) -> None:
        self.put(_LAUNCH, dumps_by_value(launch))
        self.put(_SETTINGS, dumps_by_value(settings))

    def launch(self) -> Any:
        return self._load(_LAUNCH)

    def settings(self) -> RaySettings:
        return self._load(_SETTINGS)

    def _load(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise RunGone("The run has ended without this driver. See `elastic status`.")
        return pickle.loads(value)

    # Actors

    def named(self, name: str) -> dict[str, Any]:
        """The options of the launch's actor of this name."""
        return {"name": self._prefix + name, "namespace": NAMESPACE, "lifetime": "detached"}

    def actor(self, name: str) -> Any:
        try:
            return ray.get_actor(self._prefix + name, NAMESPACE)
        except ValueError:
            return None

    def workers(self) -> dict[int, Any]:
        listed: list[Any] = ray.util.list_named_actors(all_namespaces=True)
        pattern = re.compile(f"{self._prefix}(worker-(\\d+)-.*)")
        names = filter(None, (pattern.fullmatch(actor["name"]) for actor in listed))
        return {int(name[2]): actor for name in names if (actor := self.actor(name[1]))}

    def start_coordinator(self, kind: type) -> Any:
        """The coordinator's actor, which is made if there is none. Ray restarts it if it dies."""
        settings = self.settings()
        # A new class for each run: Ray remembers to which cluster it has exported one.
        # Task events are off, since polls would flood Ray's control store.
        remote: Any = ray.remote(num_cpus=0, max_restarts=-1, enable_task_events=False)  # type: ignore[call-overload]
        return (
            remote(kind)
            .options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(settings.node, soft=True),
                resources=token_resource(),
                get_if_exists=True,
                **self.named("coordinator"),
            )
            .remote(self.fit_id)
        )

    def restart_coordinator(self, actor: Any) -> None:
        """For one that is frozen. Of all who notice that, only the first acts."""
        epochs = "+".join(sorted(self.keys("epoch-")))
        if self.put(f"frozen-{epochs}", b"", overwrite=False):
            ray.kill(actor, no_restart=False)

    def destroy(self, from_inside: bool = False) -> None:
        """Remove everything. From the first deletion on, no coordinator can start or act."""
        self.delete(_SETTINGS)
        for key in self.keys("epoch-"):
            self.delete(key)
        coordinator = self.actor("coordinator")
        if coordinator and not from_inside:
            ray.kill(coordinator)
        for worker in self.workers().values():
            ray.kill(worker)
        for key in self.keys(""):
            self.delete(key)
        if coordinator and from_inside:
            with contextlib.suppress(ray.exceptions.RayError):
                ray.kill(coordinator)
