"""The coordinator's actor. It owns the run, takes no part in a step, and never imports torch."""

import asyncio
import os
import threading
import time
import traceback
from typing import Any

from actors.worker import ElasticWorker
from elastic.coordinator.owner import RunOwner
from elastic.membership.journal import Superseded
from elastic.protocol.driver import Request, RunGone
from elastic.ray_backend.launches import RayLaunch
from elastic.ray_backend.pool import RayBackend
from elastic.rundir.storage import Folder
from elastic.worker.process import enter_users_world

_WATCH_S = 0.5
_LEAST_STUCK_S = 60.0


class ElasticCoordinator:
    """Ray makes it again, with the same argument, whenever its process dies."""

    def __init__(self, fit_id: str) -> None:
        self._held = held = RayLaunch(fit_id)
        try:
            user, state_home = held.settings().state_home
            launch = held.launch()
        except RunGone:
            held.destroy(from_inside=True)  # its predecessor died half-way through that
            raise
        enter_users_world(launch.spec)
        if user == os.getuid():
            os.environ["XDG_STATE_HOME"] = state_home
        name = Folder.at(launch.spec.folder).name
        self._backend = RayBackend(held, launch.spec, name, ElasticWorker)
        self._owner = RunOwner(launch, self._backend)
        threading.Thread(target=self._run, name="elastic-supervisor", daemon=True).start()
        limit_s = max(_LEAST_STUCK_S, 4 * launch.spec.rules.silence_timeout_s)
        threading.Thread(target=self._watch, args=(limit_s,), daemon=True).start()

    async def call(self, request: Request) -> tuple[int, Any]:
        """The answer comes with the process's id, so that the driver knows whose death it is."""
        return os.getpid(), await asyncio.wrap_future(self._owner.submit(request))

    async def ping(self) -> None:
        pass

    def _watch(self, limit_s: float) -> None:
        """Exit if this process is orphaned or stuck: it would keep the lease from a successor."""
        raylet = os.getppid()
        stuck_s = 0.0
        while os.getppid() == raylet and stuck_s < limit_s:
            rounds = self._owner.supervisor.rounds
            time.sleep(_WATCH_S)
            stuck_s = stuck_s + _WATCH_S if self._owner.supervisor.rounds == rounds else 0.0
        os._exit(1)

    def _run(self) -> None:
        try:
            self._owner.run()
            self._backend.close()
            self._held.destroy(from_inside=True)
            threading.Event().wait(60)  # for that kill
        except Superseded:
            pass
        except BaseException:
            traceback.print_exc()
        os._exit(1)  # Ray starts a successor, if the run still wants one
