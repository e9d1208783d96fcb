"""Systems that are alive at once and take turns, so that the machine's drift hits them alike.

Out of turn, every process of a system is stopped. So what it does in the background takes time
from its own steps and from nobody else's. A system's clock runs only during its turns.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from statistics import median

import psutil

from benchmarks.compare import figures
from benchmarks.compare.running import Running
from benchmarks.compare.scenarios import Figures

TURN_S = 0.5
"""Shorter turns would pair more closely, but timers run on while their process is stopped."""


class _Player:
    def __init__(self, run: Running) -> None:
        self.run = run
        self.turns: list[tuple[float, float]] = []
        # Workers go on first and stop last, so that no helper works outside the clock.
        workers = run.workers()
        self._processes = workers + [each for each in run.processes() if each not in workers]
        self._stop()

    def play(self) -> None:
        began = time.time()
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()
        time.sleep(TURN_S)
        self._stop()
        self.turns.append((began, time.time()))

    def has_steps(self, count: int, since: float) -> bool:
        steps = self.run.journal.steps
        return self.run.has(f"{count} steps", lambda: sum(s.time > since for s in steps) >= count)

    def _stop(self) -> None:
        for process in reversed(self._processes):
            with suppress(psutil.NoSuchProcess):
                process.suspend()


def take_turns(
    runs: Mapping[str, Running], warm_up: int, windows: int, turns: int
) -> dict[str, Figures]:
    """Each system's mean step in each of `windows` windows, which last `turns` turns of each."""
    for run in runs.values():
        run.wait_for_steps(1, run.trial.workers)
    players = {name: _Player(run) for name, run in runs.items()}

    def go_round() -> None:
        for player in players.values():
            player.play()

    def play_steps(count: int) -> None:
        since = time.time()
        while not all(player.has_steps(count, since) for player in players.values()):
            go_round()

    play_steps(warm_up)
    edges = [time.time()]
    for _ in range(windows):
        for _ in range(turns):
            go_round()
        edges.append(time.time())
    play_steps(1)  # the step that spans the last edge

    results: dict[str, Figures] = {}
    for name, player in players.items():
        means = figures.window_steps_s(player.run.journal.steps, player.turns, edges)
        results[name] = {"step_s": median(means), "window_steps_s": means}
    return results
