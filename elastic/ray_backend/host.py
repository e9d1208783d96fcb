"""The driver's side of Ray: launching a coordinator, or finding one, and calling it."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayActorError

from elastic.config import Config
from elastic.errors import ClusterError, ConfigError
from elastic.protocol.driver import CoordinatorAway, Request, RunGone, Update
from elastic.ray_backend import connect
from elastic.ray_backend.internals import death_notices
from elastic.ray_backend.launches import RayLaunch, RaySettings
from elastic.ray_backend.placement import capacity, describe, inherited_group, needs
from elastic.ray_backend.pool import cause_of_death
from elastic.ray_backend.tune import require_room_in_trial
from elastic.util.environment import state_home
from elastic.util.hash_seed import VARIABLE, hash_seed_in

KEEP_GPUS_VISIBLE = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
"""NVLink needs to see the node's other GPUs, and a late joiner's is not known in advance."""
_MOST_REVIVALS = 3


def require_lasting_cluster() -> None:
    if connect.would_embed():
        raise ConfigError(
            "run.detached needs a Ray cluster that outlives this process, and an embedded Ray ends "
            "with it. Start one (`ray start --head`) and set RAY_ADDRESS=auto, or use `elastic "
            "submit`; or switch run.detached off."
        )


@contextlib.contextmanager
def open_host(config: Config, hash_seed: int | None, coordinator: type) -> Iterator["RayHost"]:
    """Without a `hash_seed`, workers get the one in the Ray job's runtime_env, or else 0."""
    scaling = config.scaling
    # One replica more, so that a drained one's replacement can start before it leaves.
    workers = config.max_workers + scaling.spares + config.mesh.size
    with connect.connection(workers * scaling.cpus_per_worker, hash_seed):
        yield RayHost(config, hash_seed, coordinator)


@contextlib.contextmanager
def found(fit_id: str, coordinator: type, anywhere: bool) -> Iterator[tuple[Any, "RayLink"] | None]:
    if connect.would_embed() and not anywhere:
        yield None
        return
    with connect.existing_cluster():
        held = RayLaunch(fit_id)
        try:
            launch = held.launch(), RayLink(held, coordinator)
        except RunGone:
            launch = None
        yield launch


class RayHost:
    """Implements `elastic.driver.host.Host`."""

    def __init__(self, config: Config, hash_seed: int | None, coordinator: type) -> None:
        total = ray.cluster_resources()
        chosen = config.scaling.use_gpu
        context = ray.get_runtime_context()
        self.use_gpu = bool(total.get("GPU") if chosen == "auto" else chosen)
        self.environment = connect.users_environment()
        self.embedded = connect.is_embedded()
        jobs_seed = hash_seed_in(context.runtime_env.get("env_vars") or {})
        self.hash_seed: int | None = (jobs_seed or 0) if hash_seed is None else hash_seed
        variables = dict(KEEP_GPUS_VISIBLE) if self.use_gpu else {}
        # A runtime_env keeps an actor from using the processes that Ray has started ahead.
        if self.hash_seed != (connect.inherited_hash_seed() if jobs_seed is None else jobs_seed):
            variables[VARIABLE] = str(self.hash_seed)
        wanted = needs(config, self.use_gpu)
        if self.embedded and capacity(total, wanted) < config.min_workers:  # it cannot grow
            raise ClusterError(
                f"This machine cannot hold {config.min_workers} workers (scaling.min_workers). "
                + describe(wanted)
            )
        require_room_in_trial(wanted, config.min_workers)
        self._coordinator = coordinator
        self._settings = RaySettings(
            node=context.get_node_id(),
            embedded=self.embedded,
            variables=variables,
            placement_group=inherited_group(wanted),
            state_home=(os.getuid(), str(state_home())),
        )

    def launch(self, launch: Any) -> "RayLink":
        held = RayLaunch(launch.spec.fit_id)
        try:
            held.publish(launch, self._settings)
            return RayLink(held, self._coordinator)
        except BaseException:
            held.destroy()
            raise


class RayLink:
    """Implements `elastic.driver.host.Link`."""

    def __init__(self, held: RayLaunch, coordinator: type) -> None:
        self._held = held
        self._kind = coordinator
        self._actor = held.start_coordinator(coordinator)
        self._death: ActorDiedError | None = None
        """Ray will not restart the actor after this."""
        self._revivals = 0

    def send(self, request: Request) -> Future[Any]:
        answer: Future[Any] = Future()
        actor = self._actor

        def done(call: Future[Any]) -> None:
            error = call.exception()
            if isinstance(error, ActorDiedError) and actor is self._actor:
                self._death = error
            if error:
                is_away = isinstance(error, RayActorError | CoordinatorAway)
                answer.set_exception(CoordinatorAway() if is_away else error)
                return
            pid, result = call.result()
            self._revivals = 0
            self._expect_deaths(pid, result)
            answer.set_result(result)

        actor.call.remote(request).future().add_done_callback(done)
        return answer

    def _expect_deaths(self, pid: int, result: object) -> None:
        death_notices.expect(pid)
        if isinstance(result, Update):
            for worker in result.status.workers:
                death_notices.expect(worker.pid, worker.node)

    def revive(self, frozen: bool) -> None:
        if frozen:
            self._held.restart_coordinator(self._actor)
        elif death := self._death:
            self._revivals += 1
            self._held.settings()  # raises if the run is over
            if self._revivals > _MOST_REVIVALS:
                raise ClusterError(f"The coordinator cannot start: {cause_of_death(death)}")
            self._death = None
            self._actor = self._held.start_coordinator(self._kind)

    def destroy(self) -> None:
        self._held.destroy()
