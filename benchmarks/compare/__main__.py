"""Run elastic and its peers side by side, and hold the figures against their targets."""

import argparse
import os
import platform
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, astuple, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import yaml

from benchmarks.compare import running, systems, table, torchft_venv
from benchmarks.compare.experiments import EXPERIMENTS, Experiment, Paired
from benchmarks.compare.measures import MEASURES, ROWS
from benchmarks.compare.results import Results, Round
from benchmarks.compare.trial import Trial


def assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    pairs = {"type": assignment, "action": "append", "default": [], "metavar": "KEY=VALUE"}
    add("--setup", action="store_true", help="build torchft's environment, and measure nothing")
    add("--only", nargs="+", choices=MEASURES, default=MEASURES, help="measures to take")
    add("--systems", nargs="+", choices=systems.SYSTEMS, help="default: those a target names")
    add("--rounds", type=int, help="default: each measure's own; 0 only redraws the report")
    add("--out", type=Path, default=Path("runs/compare"), help="merges with what is there")
    add("--env", **pairs, help="an environment variable for every system alike; no value unsets it")
    add("--set", **pairs, help="a setting for elastic, such as scaling.spares=1")
    add("--bucket-mb", type=float, help="DDP's bucket size, if another is faster on this machine")
    add("--gpu", action="store_true", help="one CUDA device for each worker, and NCCL")
    arguments = parser.parse_args()
    if arguments.gpu:
        import torch

        if torch.cuda.device_count() < 2:
            parser.error(f"--gpu needs two CUDA devices; torch sees {torch.cuda.device_count()}")
    return arguments


def contenders(
    experiment: Experiment | Paired, arguments: argparse.Namespace
) -> list[tuple[str, Trial]]:
    trials = experiment.contenders
    if arguments.systems and isinstance(experiment, Experiment):
        trials = trials | experiment.on_request
    settings = {key: yaml.safe_load(value) for key, value in arguments.set}
    changes = {"gpu": arguments.gpu, "settings": settings}
    if arguments.bucket_mb:
        changes["bucket_mb"] = arguments.bucket_mb
    return [
        (name, replace(trial, **changes))
        for name, trial in trials.items()
        if not arguments.systems or trial.system in arguments.systems
    ]


def measure(
    experiment: Experiment | Paired,
    trials: dict[str, Trial],
    logs: dict[str, Path],
    environment: dict[str, str],
) -> dict[str, Round]:
    """Run these trials at once: one, unless the experiment is paired."""
    if reason := next(filter(None, map(systems.obstacle, trials.values())), None):
        return {name: {"skipped": reason} for name in trials}
    with ExitStack() as stack:
        runs = {
            name: stack.enter_context(running.run(trial, logs[name], environment))
            for name, trial in trials.items()
        }
        try:
            if isinstance(experiment, Paired):
                outcomes = experiment.scenario(runs)
            else:
                outcomes = {name: experiment.scenario(run) for name, run in runs.items()}
        except running.TrialError as error:
            see = " and ".join(f"logs/{logs[name].name}" for name in runs)
            outcomes = {name: {"error": f"{error}; see {see}"} for name in runs}
        return {
            name: {
                **outcomes[name],
                "trial": asdict(trials[name]),
                "steps": list(map(astuple, run.journal.steps)),
            }
            for name, run in runs.items()
        }


def schedule(
    experiment: Experiment | Paired, arguments: argparse.Namespace
) -> Iterator[tuple[int, dict[str, Trial]]]:
    """The trials that run at once, each time with the number of their round."""
    order = contenders(experiment, arguments)
    for number in range(experiment.rounds if arguments.rounds is None else arguments.rounds):
        # Back and forth, so that a machine that drifts favours nobody.
        trials = dict(reversed(order) if number % 2 else order)
        if isinstance(experiment, Experiment):
            yield from ((number + 1, {name: trial}) for name, trial in trials.items())
        elif trials:
            yield number + 1, trials


def run_experiment(name: str, arguments: argparse.Namespace, results: Results) -> bool:
    """Returns whether no trial failed."""
    experiment = EXPERIMENTS[name]
    whole = True
    for number, trials in schedule(experiment, arguments):
        logs = {each: arguments.out / "logs" / f"{name}.{each}.{number}.log" for each in trials}
        began = time.monotonic()
        outcomes = measure(experiment, trials, logs, dict(arguments.env))
        took_s = time.monotonic() - began
        for contender, outcome in outcomes.items():
            results.add(name, contender, {**outcome, "took_s": took_s})
            whole &= "error" not in outcome
            print(f"{name} {contender} #{number} [{took_s:.0f} s] {brief(outcome)}", flush=True)
    return whole


def brief(outcome: Round) -> str:
    return " ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in outcome.items()
        if not isinstance(value, list | dict)
    )


def report(results: Results, out: Path) -> None:
    compared = table.comparisons(results)
    text = table.markdown(compared)
    (out / "table.md").write_text(text)
    print(f"\n{text}\nTable, raw figures and logs: {out}")
    if find_spec("matplotlib"):
        from benchmarks.compare import chart

        chart.draw(compared, out / "chart.png")
    else:
        print("No chart: it needs matplotlib, which the `bench` extra installs.")


def main() -> int:
    arguments = parse_arguments()
    if arguments.setup:
        torchft_venv.build()
        return 0
    # As an exception, so that the trial under way is still ended.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))

    (arguments.out / "logs").mkdir(parents=True, exist_ok=True)
    results = Results(arguments.out / "results.json")
    results.begin(
        time=time.time(),
        arguments=sys.argv[1:],
        machine={"platform": platform.platform(), "cpus": os.cpu_count(), "load": os.getloadavg()},
        versions={name: version(name) for name in ("torch", "ray")},
    )
    names = dict.fromkeys(row.experiment for row in ROWS if row.measure in arguments.only)
    try:
        outcomes = [run_experiment(name, arguments, results) for name in names]
    finally:
        report(results, arguments.out)
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
