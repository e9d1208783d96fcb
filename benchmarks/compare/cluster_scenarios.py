"""Scenarios for the sleeping workload, with which one machine can stand for a cluster."""

import time
from collections import Counter
from dataclasses import asdict
from statistics import mean

from benchmarks.compare import figures
from benchmarks.compare.running import Running
from benchmarks.compare.scenarios import Figures

USUAL_STEPS = 4
"""Steps that give the usual step time at one size. Sleeping steps vary little."""
STATE_PER_GRADIENT = 3
"""A joiner needs the weights and AdamW's two moments."""


def silent_node(run: Running, cut_off_s: float) -> Figures:
    """Drop all packets of the first node, halfway through a step."""
    steps = run.journal.steps
    before = run.trial.workers
    run.wait_for_steps(2 * USUAL_STEPS, before)
    usual = {before: figures.usual_step_s(steps[-USUAL_STEPS:], before)}
    run.sleep_into_step(0.5, usual[before])
    run.system.silence(node=1)
    silenced = time.time()

    def recovered() -> bool:
        return steps[-1].workers < before

    run.wait("the recovery", lambda: recovered() or time.time() > silenced + cut_off_s)
    if not recovered():
        return {"silent_stall_s": cut_off_s, "cut_off": True}
    run.wait_for_steps(figures.WINDOW + USUAL_STEPS, before - 1)
    usual[before - 1] = figures.usual_step_s(steps[-USUAL_STEPS:], before - 1)
    stall = figures.kill_stall(steps, silenced, usual)
    return {"silent_stall_s": stall.seconds, "silent": {"silenced": silenced, **asdict(stall)}}


def join_over_link(run: Running) -> Figures:
    """A second worker joins one that trains alone."""
    trial = run.trial
    assert trial.link_mbit and trial.pass_s
    steps = run.journal.steps
    run.wait_for_steps(USUAL_STEPS + 1, workers=1)
    usual = {1: figures.usual_step_s(steps[-USUAL_STEPS:], workers=1)}
    asked = time.time()
    run.system.add_worker()
    run.wait_for_steps(1 + USUAL_STEPS, workers=2, since=asked)
    usual[2] = figures.usual_step_s(steps[-USUAL_STEPS:], workers=2)

    stall = figures.join_stall(steps, asked, usual)
    transfer_s = STATE_PER_GRADIENT * run.gradient_bytes() * 8 / (trial.link_mbit * 1e6)
    compute_s = trial.micro_batches * trial.pass_s
    return {
        "join_stall_s": stall.seconds,
        "transfer_s": transfer_s,
        "compute_s": compute_s,
        "beyond_transfer_s": max(0.0, stall.seconds - max(0.0, transfer_s - compute_s)),
        "join": {"asked": asked, **asdict(stall)},
    }


def kills(run: Running, undisturbed: int, count: int, every_s: float) -> Figures:
    """After so many `undisturbed` steps, kill the oldest member once in each of `count` periods.

    The kills fall at evenly spread points of a step. One waits until a step has ended since the
    last, so a system that is slow to restart gets fewer.
    """
    trial = run.trial
    steps = run.journal.steps
    ready = trial.workers + (trial.spares if run.system.warms_spares else 0)
    run.wait("the workers", lambda: len(run.journal.notes("worker")) >= ready)
    run.wait_for_steps(3 + undisturbed, trial.workers, since=time.time())
    usual_s = mean(figures.gaps(steps[-undisturbed - 1 :]))
    began = steps[-1].time
    end = began + count * every_s
    killed: list[float] = []

    def is_due() -> bool:
        # Not just any step: one may have been as good as done at the kill.
        is_training = not killed or steps[-2].time > killed[-1]
        return is_training and time.time() >= began + len(killed) * every_s

    for number in range(count):
        run.wait("the next kill", lambda: is_due() or time.time() > end)
        run.sleep_into_step((number + 0.5) / count, usual_s)
        if time.time() > end:
            break
        killed.append(run.kill(run.members()[0]))
    run.wait("the end", lambda: steps[-1].time > end or time.time() > end + 3 * usual_s)

    done = figures.progress(steps, end) - figures.progress(steps, began)
    return {
        "throughput_share": done * usual_s / (end - began),
        "undisturbed_step_s": usual_s,
        "kills": len(killed),
        "redone_steps": figures.redone_steps([step for step in steps if step.time >= began]),
        "killed": killed,
    }


def uneven_split(run: Running, split: tuple[int, ...], warm_up: int, timed: int) -> Figures:
    """When the workers' micro-batches are first `split`, and the throughput after `warm_up`."""
    last = warm_up + timed
    run.wait_for_steps(last, run.trial.workers)
    gaps = figures.gaps(run.journal.steps[warm_up - 1 : last])
    passes: dict[int, Counter[int]] = {step: Counter() for step in range(1, last + 1)}
    for note in run.journal.notes("pass"):
        if note["step"] in passes:
            passes[note["step"]][note["pid"]] += 1
    reached = [step for step, by in passes.items() if sorted(by.values()) == sorted(split)]
    return {
        "samples_per_s": run.trial.global_batch / mean(gaps),
        "split_step": min(reached, default=last),
        "cut_off": not reached,
        "split_share": sum(step > warm_up for step in reached) / timed,
    }
