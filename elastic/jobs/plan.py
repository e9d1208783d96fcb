"""From a config file to what Ray's Jobs API needs: a command and a runtime environment."""

import os
import secrets
import shlex
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from elastic.config import load_config
from elastic.config.bundled import bundled_configs, find_config
from elastic.config.secrets import has_secret_name
from elastic.control.endpoint import TOKEN_FILE
from elastic.errors import ConfigError
from elastic.ray_backend.job_client import Submission
from elastic.rundir.storage import is_uri
from elastic.util.credentials import without_credentials
from elastic.util.environment import environment

# Ray kills a stopped job after 3 s, which is too soon for its last checkpoint.
_STOP_GRACE = {"RAY_JOB_STOP_WAIT_TIME_S": "120"}


def plan_job(
    config_file: str,
    overrides: Sequence[str] = (),
    working_dir: str = ".",
    runtime_env_file: str | None = None,
) -> Submission:
    """Build the job's submission, refusing now what would fail on the cluster after the upload."""
    given = _read_runtime_env(runtime_env_file) if runtime_env_file else {}
    variables = {**_STOP_GRACE, **given.get("env_vars", {})}
    path, argument = _located(config_file, working_dir)
    with environment(variables):  # `${oc.env:...}` as the job will see it
        config = load_config(path, overrides)
    if "_target_" not in config.task:
        raise ConfigError(
            f"{config_file} has no task._target_. Give it the dotted path of a Task, or submit "
            "your script with `ray job submit`."
        )
    storage = config.run.storage_path
    if not is_uri(storage) and not os.path.isabs(os.path.expanduser(storage)):
        raise ConfigError(
            f"run.storage_path is {storage!r}. In a job, a relative path lies in Ray's temporary "
            "folder and is lost with it. Add run.storage_path=/a/path/that/all/nodes/share or "
            "run.storage_path=s3://bucket/runs."
        )
    for key, _, value in (override.partition("=") for override in overrides):
        secret = has_secret_name(key, value) or without_credentials(value) != value
        if secret and "${oc.env:" not in value:
            raise ConfigError(
                f"{key} holds a secret, and Ray logs a job's command. Put it in the config file, "
                "or write ${oc.env:NAME} and give NAME under env_vars in --runtime-env."
            )

    name = config.run.name or f"{time.strftime('run-%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    overrides = (*overrides, *([] if config.run.name else [f"run.name={name}"]))
    root = Path(working_dir).resolve()
    command = ["python", "-m", "elastic", "train", argument or _within(root, path), *overrides]
    runtime_env = {
        **given,
        "working_dir": str(root),
        "excludes": [*given.get("excludes", []), "__pycache__", TOKEN_FILE],
        "env_vars": variables,
    }
    base, mark, query = without_credentials(storage).partition("?")
    folder = f"{base.rstrip('/')}/{name}{mark}{query}"
    # Always send this installation: it checked the config, and the cluster may have none.
    packages = (_package("elastic"), _package("actors"))
    return Submission(
        name=name,
        folder=folder,
        overrides=overrides,
        entrypoint=shlex.join(command),
        runtime_env=runtime_env,
        packages=packages,
        is_detached=config.run.detached,
    )


def _located(config_file: str, working_dir: str) -> tuple[str, str | None]:
    """The config's file, and its name if it is a bundled one, which travels with the package."""
    path = find_config(config_file)
    if Path(path) != bundled_configs().get(config_file):
        return path, None
    # The job looks in its working folder first, and must train what has been checked here.
    path = find_config(config_file, working_dir)
    return path, config_file if Path(path) == bundled_configs()[config_file] else None


def _within(root: Path, config_file: str) -> str:
    """The config file's path relative to `root`, the job's working folder."""
    path = Path(config_file).expanduser()
    path = path.parent.resolve() / path.name  # a link is shipped as the file that it points to
    if not root.is_dir():
        raise ConfigError(f"--working-dir {root} is not a folder.")
    if not path.is_relative_to(root):
        raise ConfigError(
            f"{config_file} is outside {root}, the folder that goes to the cluster. Move it "
            "there, or give a --working-dir that holds it."
        )
    return f"./{path.relative_to(root)}"


def _package(name: str) -> str:
    spec = find_spec(name)
    assert spec and spec.origin
    return os.path.dirname(spec.origin)


def _read_runtime_env(path: str) -> dict[str, Any]:
    try:
        given = yaml.safe_load(Path(path).read_bytes()) or {}
    except OSError as error:
        raise ConfigError(f"Cannot read --runtime-env {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:  # the error would quote the line, which may hold a secret
        mark = getattr(error, "problem_mark", None)
        where = f" (line {mark.line + 1})" if mark else ""
        raise ConfigError(f"--runtime-env {path} is not valid YAML{where}.") from None
    if not isinstance(given, dict):
        raise ConfigError(f"--runtime-env {path} must be a mapping, such as `pip: [peft]`.")
    if "working_dir" in given:
        raise ConfigError(f"Take working_dir out of {path}, and give --working-dir instead.")
    for key in ("py_modules", "excludes"):
        if not isinstance(given.get(key, []), list):
            raise ConfigError(f"{key} in {path} must be a list.")
    variables = given.get("env_vars", {})
    if not isinstance(variables, dict) or not all(
        isinstance(text, str) for pair in variables.items() for text in pair
    ):
        raise ConfigError(f"env_vars in {path} must map names to text. Put numbers in quotes.")
    return given
