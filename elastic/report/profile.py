"""Where the time of a profile's steps went."""

from collections.abc import Sequence
from statistics import fmean

from elastic.protocol.profile import WorkerProfile
from elastic.report.text import count

_PHASES = ("load", "compute", "reduce", "vote", "update")


class Profile:
    """What `ElasticTrainer.profile` returns. Print it for a table."""

    def __init__(self, workers: Sequence[WorkerProfile], trace: str) -> None:
        self.seconds = {each.worker: _mean_step(each) for each in workers}
        """Each worker's mean time in each phase, in `other` ones, and in the whole `step`."""
        self.trace = trace
        """The path of the trace."""
        self._workers = workers

    def __str__(self) -> str:
        return _table(self._workers)


def _table(workers: Sequence[WorkerProfile]) -> str:
    """A row for each worker with its mean step, and each phase's share of all."""
    means = [_mean_step(worker) for worker in workers]
    columns = [*_PHASES, *(["other"] if any(mean["other"] for mean in means) else []), "step"]
    overall = {column: fmean(mean[column] for mean in means) for column in columns}
    rows = [["worker", *columns]]
    for worker, mean in zip(workers, means, strict=True):
        name = f"{worker.worker} ({worker.address}, {worker.device})"
        rows.append([name, *(f"{1000 * mean[column]:,.2f}" for column in columns)])
    rows.append(["share", *(f"{overall[column] / overall['step']:.0%}" for column in columns)])
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]

    first = workers[0].first_step
    last = first + len(workers[0].steps) - 1
    steps = f"Steps {first} to {last}" if last > first else f"Step {first}"
    lines = [f"{steps} on {count(len(workers), 'worker')}, in milliseconds a step:", ""]
    for name, *cells in rows:
        aligned = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        lines.append("  ".join([name.ljust(widths[0]), *aligned]))
    lines.append("")
    if len(workers) > 1:
        own = [mean["load"] + mean["compute"] for mean in means]
        slowest = workers[own.index(max(own))].worker
        lines.append(
            f"Worker {slowest} loads and computes longest, {1000 * (max(own) - min(own)):,.2f} ms "
            "more than the quickest.\nWaiting for another worker counts as reduce or vote."
        )
    if workers[0].device != "cpu":
        lines.append("The times are the GPU's: work of the host that kernels hide is not in them.")
    return "\n".join(lines).rstrip()


def _mean_step(worker: WorkerProfile) -> dict[str, float]:
    steps = worker.steps
    mean = {phase: fmean(step.get(phase, 0.0) for step in steps) for phase in _PHASES}
    mean["other"] = fmean(sum(s for p, s in step.items() if p not in _PHASES) for step in steps)
    return mean | {"step": sum(mean.values())}
