"""A run's figures as Ray metrics, which the cluster's Prometheus scrapes as `ray_elastic_*`."""

import logging
from urllib.parse import quote

from ray.util.metrics import Gauge

from elastic.status import RunStatus

logger = logging.getLogger("elastic.driver")

_MEANINGS = {
    "step": "The last finished step.",
    "total_steps": "The step at which the run ends.",
    "loss": "The training loss of the last finished step.",
    "samples_per_second": "Throughput over the last few seconds.",
    "workers": "Workers that are members of the run.",
    "target_workers": "Workers that the run aims at.",
    "generation": "The number of the present membership.",
    "stall_seconds": "Time lost to changes of membership since the launch.",
    "goodput": "The share of wall time spent in steps that counted.",
}


class RunMetrics:
    """The gauges of one run. Create it once Ray is connected."""

    def __init__(self, run_name: str) -> None:
        # Ray takes only ASCII in a tag. No run's name holds a %, so names stay apart.
        self._tags = {"run": "".join(c if c.isascii() else quote(c) for c in run_name)}
        self._gauges: dict[str, Gauge] = {}
        self._has_failed = False

    def update(self, status: RunStatus) -> None:
        """Never raises: metrics are not worth a run."""
        try:
            self._set(status)
        except Exception as error:
            if not self._has_failed:
                logger.warning("Ray's metrics of this run are not being updated: %r", error)
            self._has_failed = True

    def _set(self, status: RunStatus) -> None:
        self._gauges = self._gauges or {
            name: Gauge(f"elastic_{name}", meaning, tag_keys=("run",))
            for name, meaning in _MEANINGS.items()
        }
        values = {
            "step": status.step,
            "total_steps": status.total_steps,
            "loss": status.loss,  # a Gauge ignores None
            "samples_per_second": status.samples_per_s,
            "workers": sum(w.state in ("training", "leaving") for w in status.workers),
            "target_workers": status.target_workers,
            "generation": status.generation,
            "stall_seconds": status.stall_s,
            "goodput": status.goodput,
        }
        for name, value in values.items():
            self._gauges[name].set(value, self._tags)
