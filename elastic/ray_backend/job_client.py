"""Ray's Jobs API, with deadlines and with errors that say what to do."""

import asyncio
import contextlib
import inspect
import logging
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

from elastic.errors import ClusterError, ConfigError
from elastic.util.credentials import without_credentials
from elastic.util.environment import environment
from elastic.util.private_names import if_still_there, warn_of_move

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
ANSWER_S = 15.0
UPLOAD_S = 600.0
OUTAGE_S = 60.0  # how long a followed job's cluster may be out of reach
_CHATTY = [
    "ray.dashboard.modules.dashboard_sdk",
    "ray.dashboard.modules.job.sdk",
    "ray._private.runtime_env.packaging",
]


@dataclass(frozen=True)
class Submission:
    """A run as a Ray job, ready to submit."""

    name: str
    """The run's name."""
    folder: str
    """The run's folder, as the cluster sees it."""
    overrides: tuple[str, ...]
    """The user's overrides, plus `run.name` if the config has none."""
    entrypoint: str
    runtime_env: dict[str, Any]
    packages: tuple[str, ...]
    """This package's folders. In `py_modules`, Ray would apply the user's `excludes` to them."""
    is_detached: bool
    """Whether the run trains on after its job has been stopped."""


def jobs_address(given: str | None) -> str:
    """The dashboard's URL. Unlike in Ray's own client, an argument beats the environment."""
    inherited = [os.environ.get(name, "") for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")]
    address = given or next((a for a in inherited if a.startswith("http")), DEFAULT_ADDRESS)
    address = address if "://" in address else f"http://{address}"
    if without_credentials(address) != address:
        raise ConfigError("--address must hold no password. Ray's token is in ~/.ray/auth_token.")
    with contextlib.suppress(ValueError):
        url = urlsplit(address)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and given != "auto":
            return address.rstrip("/")
    raise ConfigError(
        f"--address {given or address} is not the URL of a Ray dashboard, like {DEFAULT_ADDRESS}."
    )


class _Client(JobSubmissionClient):
    def __init__(self, address: str) -> None:
        if not hasattr(JobSubmissionClient, "_do_request"):
            loss = "Requests to Ray's dashboard have no deadline: a silent one is waited for."
            warn_of_move("ray", loss, cause="JobSubmissionClient has no _do_request")
        super().__init__(address)

    def _do_request(self, method: str, *args: Any, **more: Any) -> requests.Response:
        # Ray sets no timeout, and has no public way to set one.
        more["timeout"] = ANSWER_S if method == "GET" else UPLOAD_S
        return super()._do_request(method, *args, **more)

    def upload_package(self, folder: str) -> str:
        """Upload `folder`, and return its entry for `py_modules`.

        That is a URI, or the folder itself if the upload has to be left to Ray.
        """
        with if_still_there("ray", "The job's `excludes` also apply to this package's own files."):
            upload = self._upload_package_if_needed
            options: dict[str, Any] = {"include_parent_dir": True, "excludes": ["__pycache__"]}
            if "include_gitignore" in inspect.signature(upload).parameters:  # not in Ray 2.52
                options["include_gitignore"] = False
            return upload(folder, **options)
        return folder


class Jobs:
    """A client for one Ray dashboard. Trouble with it is raised as `ClusterError`."""

    def __init__(self, address: str) -> None:
        self.address = address
        for name in _CHATTY:
            logging.getLogger(name).setLevel(logging.WARNING)
        with self._explained(), environment({"RAY_API_SERVER_ADDRESS": address}):
            self._client = _Client(address)
            # Test the token now: Ray's client has only asked for the version, which may need none.
            with contextlib.suppress(RuntimeError):
                self._client.get_job_info("none")

    def submit(self, job: Submission) -> str:
        """Submit the job and return its id: the run's name and a suffix, as Ray reuses no id."""
        job_id = f"{re.sub(r'[^A-Za-z0-9_-]', '_', job.name)[:64]}-{secrets.token_hex(3)}"
        with self._explained():
            ours = map(self._client.upload_package, job.packages)
            modules = [*job.runtime_env.get("py_modules", []), *ours]
            return self._client.submit_job(
                entrypoint=job.entrypoint,
                runtime_env={**job.runtime_env, "py_modules": modules},
                submission_id=job_id,
                metadata={"run": job.name},
            )

    def follow(self, job_id: str, write: Callable[[str], object]) -> JobDetails:
        """Pass the job's log to `write` until the job ends, picking up after a lost connection."""
        shown = 0
        heard_at = time.monotonic()

        async def tail() -> None:
            nonlocal shown
            position = 0  # each connection starts from the top
            async for text in self._client.tail_job_logs(job_id):
                write(text[max(0, shown - position) :])
                position += len(text)
                shown = max(shown, position)

        async def attend() -> JobDetails:
            nonlocal heard_at
            tailing = asyncio.create_task(tail())
            shown_at_end = None
            while True:
                # A dead connection looks like a quiet job, so poll the job's status as well.
                await asyncio.wait([tailing], timeout=ANSWER_S)
                over = tailing.done()
                details = await asyncio.to_thread(self._client.get_job_info, job_id)
                if over:
                    tailing.result()
                heard_at = time.monotonic()
                if over or shown == shown_at_end:
                    return details
                shown_at_end = shown if details.status.is_terminal() else None

        while True:
            try:
                details = asyncio.run(attend())
                if details.status.is_terminal():
                    return details
            except BrokenPipeError:
                raise
            except (OSError, RuntimeError, aiohttp.ClientError) as error:
                if time.monotonic() - heard_at > OUTAGE_S:
                    raise ClusterError(
                        f"Lost {self.address} ({type(error).__name__}). The job may still run: "
                        f"`ray job logs --follow --address {self.address} {job_id}` follows it."
                    ) from None
            time.sleep(min(1.0, OUTAGE_S))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError as error:
            hint = "`ray get-auth-token` on the head prints the token."  # Ray 2.52 does not say so
            advice = str(error) if "get-auth-token" in str(error) else f"{error}\n{hint}"
            raise ClusterError(f"Cannot sign in to {self.address}. {advice}") from None
        except (ConnectionError, requests.RequestException) as error:
            raise ClusterError(
                f"No Ray dashboard answers at {self.address} ({type(error).__name__}). Give "
                "--address the dashboard's URL (port 8265, not 6379). To reach a remote head, "
                "forward that port: `ray dashboard CLUSTER.yaml`, or `kubectl port-forward`."
            ) from None
        except (OSError, RuntimeError, ValueError, TypeError, KeyError) as error:
            raise ClusterError(f"Cannot submit to {self.address}: {error}") from None


def exit_code(details: JobDetails) -> int:
    """The job's exit code, as a shell reports it; 1 if the job was stopped or never started."""
    if details.status == JobStatus.SUCCEEDED:
        return 0
    code = details.driver_exit_code or 1
    return code if code > 0 else 128 - code
