"""Becoming the driver of a run that is already live on a Ray cluster."""

import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from elastic.config import Config
from elastic.coordinator.compatibility import Compatibility
from elastic.coordinator.launch import Launch
from elastic.driver.client import ask
from elastic.driver.host import Link
from elastic.errors import ClusterError, ConfigError
from elastic.protocol.driver import Attach, Driver, Occupied, RunGone, Welcome
from elastic.rundir.files import storage_errors, storage_limit_s
from elastic.rundir.lease import DamagedRun, read_run
from elastic.rundir.storage import Folder
from elastic.task import Task
from elastic.util.serial import within

_RETRY_S = 0.25
_DECIDING = ("train.", "mesh.", "run.seed")


def lasting_launch(folder: Folder, config: Config | None) -> str | None:
    """The id of the folder's launch, if a Ray cluster may still be running it."""
    limit_s = storage_limit_s(config or Config())
    try:
        with storage_errors(folder):
            info = within(limit_s, lambda: read_run(folder), "faults.hang_timeout_s")
    except DamagedRun:
        return None
    is_live = info and info["state"] == "running" and info.get("lasting")
    return str(info["fit"]) if info and is_live else None


def differences(launch: Launch, task: Task, config: Config) -> list[str]:
    """Raises if the live run computes something else. Returns warnings of other differences."""
    own, live = (_settings(each) for each in (config, launch.recorded))
    changed = [(key, own[key], live[key]) for key in own if own[key] != live[key]]
    deciding = [each for each in changed if each[0].startswith(_DECIDING)]
    if argument := Compatibility(task, config).other_arguments(launch.compatibility):
        deciding.append((f"the Task's {argument[0]}", *argument[1:]))
    if deciding:
        key, here, there = deciding[0]
        raise ConfigError(
            f"{Folder.at(launch.spec.folder)} is training, detached, with {key} set to {there} and "
            f"not {here}. To attach, change it back. To go on with the new value, end the run with "
            "`elastic stop` first."
        )
    kept = ", ".join(f"{key} stays {there}" for key, _, there in changed)
    return [f"The run was live already, and keeps its own settings: {kept}"] if kept else []


def _settings(config: Config) -> dict[str, Any]:
    sections = ("train", "mesh", "scaling", "checkpoint", "faults")
    return {"run.seed": config.run.seed} | {
        f"{name}.{key}": value
        for name in sections
        for key, value in asdict(getattr(config, name)).items()
    }


def attach(
    launch: Launch, link: Link, driver: Driver, is_interrupted: Callable[[], bool]
) -> Welcome | None:
    """None if the run has ended meanwhile, as one that is not detached does without its driver."""
    folder = Folder.at(launch.spec.folder)
    limit_s = storage_limit_s(launch.spec.config, "faults.startup_timeout_s")
    began = time.monotonic()
    checked = began
    refused = 0.0
    rules = launch.spec.rules
    has_told = False

    def meanwhile() -> None:
        nonlocal checked, has_told
        now = time.monotonic()
        if is_interrupted():
            raise KeyboardInterrupt
        if now - checked > _RETRY_S:
            checked = now
            link.revive(frozen=False)
        if now - began > 2 and not has_told:
            has_told = True
            print(f"elastic: waiting for the last launch of {folder}", file=sys.stderr)

    while time.monotonic() - began < limit_s:
        try:
            answer = ask(link, Attach(driver), limit_s, meanwhile)
            if isinstance(answer, Welcome):
                return answer
            if answer is None:
                break
            refused = refused or time.monotonic()
            # A driver that has died unseen is given up after `silence_timeout_s`.
            is_heard = time.monotonic() - refused > rules.silence_timeout_s + 3 * rules.beat_s
            if not answer.is_ending and (answer.is_running or is_heard):
                raise _occupied(folder, answer)
            time.sleep(_RETRY_S)
            meanwhile()
        except RunGone:
            return None
    raise ClusterError(
        f"The last launch of {folder} has neither ended nor let this one attach within "
        f"{limit_s:.0f} s (faults.startup_timeout_s). See `elastic status`."
    )


def _occupied(folder: Folder, answer: Occupied) -> ConfigError:
    process = answer.driver.process
    return ConfigError(
        f"Another live run (process {process.pid} on {process.host}) drives {folder}. Watch it "
        "with `elastic status --watch`, stop it, or choose another run.name."
    )
