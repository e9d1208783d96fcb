"""Connecting to a Ray cluster, or starting an embedded Ray that stays on this machine."""

import contextlib
import logging
import math
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

from elastic.errors import ClusterError
from elastic.ray_backend.internals import (
    CLUSTER_CONFIG,
    check_metadata_switch,
    forget_token,
    is_client,
    loopback_only,
    own_interpreter,
    own_sessions,
    token_required,
)
from elastic.util.environment import environment
from elastic.util.hash_seed import VARIABLE, wanted_hash_seed

_embedded: dict[str, str | None] | None = None
"""While an embedded Ray runs: the user's values of the variables that were changed to start it."""

_hash_seed = 0
"""That of the processes of the embedded Ray."""

_TOKEN = secrets.token_hex(32)
"""Shared by this process's embedded Rays, so that a second starts even if `forget_token` fails."""

_TUNING = {
    # Ray would run the workers at low priority, but here they are the foreground job.
    "RAY_worker_niceness": "0",
    # One node has nobody to report to, and its cores are the workers'.
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    # The default in Ray 2.61. If it is unset, Ray 2.52 warns of that change at every start.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
"""Environment variables, since Ray ignores unknown ones. An unknown `_system_config` is fatal."""


def quiet_environment(home: Path) -> dict[str, str]:
    """Variables under which a Ray head listens on loopback and contacts nobody.

    No setting stops the head's calls to cloud metadata addresses. It skips them only if it finds a
    cluster config in HOME, so this writes one into `home` and makes that its HOME.
    """
    check_metadata_switch()
    (home / CLUSTER_CONFIG).write_text("{}\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",  # no URL, so not even the opt-out is sent
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any OS: the node's address is loopback
    }


def _token_environment() -> dict[str, str]:
    """Variables that give Ray the user's token, or ours if the user has none.

    The user's token file is named by its path, since the private HOME would hide it.
    """
    if "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ:
        return {}
    path = Path.home() / ".ray" / "auth_token"
    # Our token is not put in a file: each process of Ray 2.52 would print that it read the file.
    return {"RAY_AUTH_TOKEN_PATH": str(path)} if path.exists() else {"RAY_AUTH_TOKEN": _TOKEN}


@contextlib.contextmanager
def embedded_ray(cpus: float, hash_seed: int | None = None, **options: Any) -> Iterator[None]:
    """Run a private Ray on this machine during the block. `options` go to `ray.init`."""
    global _embedded, _hash_seed
    _hash_seed = wanted_hash_seed(hash_seed) or 0
    with tempfile.TemporaryDirectory(prefix="elastic-") as home, token_required():
        variables = quiet_environment(Path(home)) | _token_environment()
        variables |= {name: os.environ.get(name, value) for name, value in _TUNING.items()}
        variables[VARIABLE] = str(_hash_seed)
        forget_token()
        try:
            with (
                environment(variables) as before,
                loopback_only(),
                own_sessions(),
                own_interpreter(),
            ):
                ray.init(
                    **{
                        "address": "local",
                        "num_cpus": max(1, math.ceil(cpus)),
                        "resources": {"TPU": 0},  # detecting one asks a metadata server
                        "include_dashboard": False,
                        "logging_level": logging.ERROR,
                        **options,
                    }
                )
            _embedded = before
            yield
        finally:
            _embedded = None
            ray.shutdown()
            forget_token()


def users_environment() -> dict[str, str | None]:
    """The variables that a worker of an embedded Ray must restore. None means unset."""
    return dict(_embedded or {})


def is_embedded() -> bool:
    return _embedded is not None


def inherited_hash_seed() -> int | None:
    """The hash seed that Ray's processes start with, where that is known."""
    return _hash_seed if is_embedded() else None


def would_embed() -> bool:
    """Whether a run that starts now has no cluster but an embedded Ray."""
    if ray.is_initialized():
        return is_embedded()
    return os.environ.get("RAY_ADDRESS", "") in ("", "local")


@contextlib.contextmanager
def connection(cpus: float, hash_seed: int | None = None) -> Iterator[None]:
    """Use the Ray that is connected, or the one at RAY_ADDRESS, or else an embedded one."""
    starts_own = would_embed() and not ray.is_initialized()
    own = embedded_ray(max(cpus, os.cpu_count() or 1), hash_seed)
    with own if starts_own else existing_cluster():
        yield


@contextlib.contextmanager
def existing_cluster() -> Iterator[None]:
    """Use the Ray that is connected, or the one at RAY_ADDRESS, or else this machine's newest."""
    address = os.environ.get("RAY_ADDRESS") or "auto"
    is_remote = address.startswith(("ray://", "http://", "https://")) and not ray.is_initialized()
    if is_remote or is_client():
        what = (
            "RAY_ADDRESS is a Ray Client or Jobs address" if is_remote else "Ray Client is in use"
        )
        raise ClusterError(
            f"{what}, but fit() must run on a node of the cluster. Use `elastic submit`, or unset "
            "RAY_ADDRESS to train on this machine."
        )
    if ray.is_initialized():
        yield
        return
    try:
        ray.init("auto" if address == "local" else address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise ClusterError(
            f"Cannot connect to RAY_ADDRESS ({address}): {error} Set it to the cluster's address, "
            "or unset it to train on this machine alone."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()
