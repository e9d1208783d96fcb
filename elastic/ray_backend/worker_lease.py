"""A worker's lease: it is detached, so it must find out by itself that nobody wants it any more."""

import os
import threading
import time
from collections.abc import Callable

import ray
from ray.exceptions import GetTimeoutError, RayError

from elastic.protocol.driver import RunGone
from elastic.protocol.membership import Rules
from elastic.ray_backend.launches import RayLaunch

_LEAST_S = 60.0


class WorkerLease:
    """Each poll renews it. Without polls the worker revives the coordinator, or exits."""

    def __init__(self, fit_id: str, rules: Rules, coordinator: Callable[[], type]) -> None:
        self._held = RayLaunch(fit_id)
        self._rules = rules
        self._coordinator = coordinator
        self._silence_s = 0.0
        threading.Thread(target=self._watch, name="elastic-lease", daemon=True).start()

    def renew(self) -> None:
        self._silence_s = 0.0

    def _watch(self) -> None:
        rules = self._rules
        # A living driver sees to a silent coordinator after one `silence_timeout_s`.
        patience_s = 2 * rules.silence_timeout_s
        while self._silence_s < patience_s + max(rules.startup_timeout_s, _LEAST_S):
            before = self._silence_s
            time.sleep(rules.beat_s)
            self._silence_s += rules.beat_s  # not the clock: this process may have stood still
            if self._silence_s // patience_s > before // patience_s:
                try:
                    self._revive()
                except RunGone:
                    break
                except (RayError, OSError):
                    pass  # Ray's control store may be restarting
        os._exit(0)

    def _revive(self) -> None:
        actor = self._held.start_coordinator(self._coordinator())
        try:
            ray.get(actor.ping.remote(), timeout=self._rules.silence_timeout_s)
        except GetTimeoutError:
            if self._silence_s:
                self._held.restart_coordinator(actor)
