"""What is done to a running system, and which figures are read from it."""

import math
import time
from dataclasses import asdict
from statistics import median
from typing import Any

from benchmarks.compare import figures
from benchmarks.compare.processes import peak_rss_bytes
from benchmarks.compare.running import Running, TrialError

Figures = dict[str, Any]

SETTLE_STEPS = 8
KILL_EVERY_S = 10.0
CUT_OFF = 2.0
"""`churn` is cut off at this multiple of its undisturbed time, when one worker would be done."""
SAVES = 3


def steady(run: Running, warm_up: int, timed: int) -> Figures:
    run.wait_for_steps(warm_up + timed, run.trial.workers)
    gaps = figures.gaps(run.journal.steps[-timed - 1 :])
    return {"step_s": median(gaps), "mean_step_s": sum(gaps) / len(gaps)}


def memory(run: Running) -> Figures:
    run.wait_for_steps(4, run.trial.workers)
    peak = max(peak_rss_bytes(worker.pid) for worker in run.workers())
    micro_batches = run.trial.micro_batches
    spare_buffers = max(0, int(math.log2(micro_batches)) - 1) if run.trial.deterministic else 0
    allowed = spare_buffers * run.gradient_bytes() if run.trial.system == "elastic" else 0
    return {"peak_bytes": peak, "peak_less_buffers_bytes": peak - allowed}


def slowed_link(run: Running, warm_up: int, timed: int) -> Figures:
    network = run.system.network
    assert network
    steps = run.journal.steps
    readings: list[tuple[float, int]] = []

    def read_until_done() -> bool:
        readings.append((time.time(), network.bytes_carried()))
        return len(steps) >= warm_up + timed

    run.wait(f"{warm_up + timed} steps", read_until_done)
    result = steady(run, warm_up, timed)
    readings.append((time.time(), network.bytes_carried()))
    carried = figures.carried_per_step(readings, steps[-timed - 1 :])
    if carried < run.gradient_bytes():
        raise TrialError(f"the gradients bypassed the link: it carried {carried:.0f} bytes a step")
    return {**result, "link_bytes_per_step": carried}


def startup(run: Running) -> Figures:
    run.wait("the first step", lambda: run.journal.steps)
    return {"startup_s": run.journal.steps[0].time - run.journal.notes("fit")[0]["time"]}


def slow_worker(run: Running, warm_up: int) -> Figures:
    run.wait("the last step", lambda: run.journal.notes("final"))
    gaps = figures.gaps(run.journal.steps[warm_up - 1 :])
    return {
        "samples_per_s": run.trial.global_batch * len(gaps) / sum(gaps),
        "digest": run.journal.notes("final")[0]["digest"],
    }


def checkpoint(run: Running) -> Figures:
    journal = run.journal
    every = run.trial.checkpoint_every
    if every is None:
        run.wait("the copies", lambda: journal.notes("copies"))
        seconds = median(journal.notes("copies")[0]["seconds"])
        return {"pause_s": seconds, "own_pause_s": seconds}
    run.wait_for_steps(SAVES * every + 2, run.trial.workers)
    run.wait(f"{SAVES} checkpoints", lambda: len(journal.notes("checkpoint")) >= SAVES)
    own = [note["seconds"] for note in journal.notes("checkpoint") if note["seconds"] is not None]
    return {
        "pause_s": figures.checkpoint_pause_s(journal.steps, every),
        "own_pause_s": median(own) if own else None,
        "own_pauses_s": own,
        "peak_bytes": max(peak_rss_bytes(worker.pid) for worker in run.workers()),
    }


def join_then_kill(run: Running) -> Figures:
    """Add a worker, then kill one. That order gives the usual step time at both sizes."""
    steps = run.journal.steps
    run.wait_for_steps(SETTLE_STEPS, workers=1)
    usual = {1: figures.usual_step_s(steps[-SETTLE_STEPS:], workers=1)}
    asked = time.time()
    run.system.add_worker()
    run.wait_for_steps(SETTLE_STEPS, workers=2, since=asked)
    usual[2] = figures.usual_step_s(steps[-SETTLE_STEPS:], workers=2)

    # An average kill: halfway through a step, and halfway between two checkpoints.
    victim = run.workers()[0]
    if every := run.trial.checkpoint_every:
        run.wait("the step to kill in", lambda: steps[-1].step % every == every // 2)
    run.sleep_into_step(0.5, usual[2])
    killed = run.kill(victim)
    run.wait("the recovery", lambda: sum(step.time > killed for step in steps) > figures.WINDOW)

    join = figures.join_stall(steps, asked, usual)
    kill = figures.kill_stall(steps, killed, usual)
    return {
        "join_stall_s": join.seconds,
        "kill_stall_s": kill.seconds,
        "kill_beyond_unfinished_s": kill.beyond_unfinished_s,
        "join": {"asked": asked, **asdict(join)},
        "kill": {"killed": killed, **asdict(kill)},
    }


def churn(run: Running) -> Figures:
    """Kill the oldest worker on a schedule, but never one that trains alone."""
    journal = run.journal
    steps = run.journal.steps
    run.wait_for_steps(SETTLE_STEPS, workers=2)
    began = steps[0].time
    kills: list[float] = []

    def over() -> bool:
        limit_s = CUT_OFF * run.trial.steps * figures.usual_step_s(steps, workers=2)
        return steps[-1].step == run.trial.steps or time.time() > began + limit_s

    def kill_due() -> bool:
        last = kills[-1] if kills else began
        whole = all(step.workers == 2 and step.time > last for step in steps[-2:])
        return time.time() >= last + KILL_EVERY_S and whole

    while not over():
        run.wait("the next kill", lambda: over() or kill_due())
        if not over():
            kills.append(run.kill(run.workers()[0]))

    counts = {"kills": len(kills), "redone_steps": figures.redone_steps(steps)}
    if steps[-1].step < run.trial.steps:
        return {"finish_s": time.time() - began, "cut_off": True, **counts}
    run.wait("the final weights", lambda: journal.notes("final"))
    lost = figures.lost_samples(journal.notes("final")[0]["tally"])
    return {"finish_s": steps[-1].time - began, "lost_samples": lost, **counts}
