"""How a client finds a live run's service: `control.json` in the run's folder, and a token file."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from elastic.errors import CheckpointError
from elastic.rundir.storage import Folder
from elastic.util.environment import state_home
from elastic.util.serial import within

ENDPOINT_FILE = "control.json"
TOKEN_FILE = "control.token"
_STORAGE_S = 60.0  # for two tiny files


@dataclass(frozen=True)
class Endpoint:
    """The content of `control.json`."""

    id: str
    """Names the token's file when that is kept outside the run's folder."""
    address: str
    """`host:port`."""
    machine: str
    """The server's host name: a loopback address means nothing anywhere else."""
    certificate: str | None
    """With TLS, the server's PEM certificate, which is all that clients trust."""


def read_endpoint(run: Folder) -> Endpoint | None:
    try:
        given = json.loads(run.read(ENDPOINT_FILE))
        endpoint = Endpoint(given["id"], given["address"], given["machine"], given["certificate"])
        if not re.fullmatch("[0-9a-f]+", endpoint.id):
            raise ValueError("the id is not a hexadecimal number")
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"{run}/{ENDPOINT_FILE} is damaged ({error!r}). The run writes it again when resumed."
        ) from None
    return endpoint


def token_places(run: Folder, endpoint: Endpoint) -> list[Path]:
    """The paths where the token may be, best first. Never in a bucket, which has no modes."""
    private = state_home() / "elastic" / f"{endpoint.id}.token"
    return [Path(run.path, TOKEN_FILE), private] if run.local else [private]


@contextlib.contextmanager
def published(run: Folder, endpoint: Endpoint, token: str) -> Iterator[None]:
    """Keep `control.json` and the token's file in place during the block."""
    paths = token_places(run, endpoint)

    def publish() -> None:
        _withdraw(run)  # what a crashed run left
        if not any(_write_private(path, token) for path in paths):
            raise OSError(f"{paths[-1].parent} cannot hold a file that only its owner reads")
        run.write(ENDPOINT_FILE, json.dumps(asdict(endpoint), indent=1).encode())

    def withdraw() -> None:
        if read_endpoint(run) == endpoint:  # else another run has taken the folder over
            _withdraw(run)

    try:
        try:
            within(_STORAGE_S, publish)
        except OSError as error:
            raise CheckpointError(
                f"Cannot publish the control service of {run}: {error}. Point XDG_STATE_HOME at "
                "a local folder that you can write to, or set control.enabled=false."
            ) from None
        yield
    finally:
        # Storage that has failed must not hide the run's own error.
        with contextlib.suppress(OSError, CheckpointError):
            within(_STORAGE_S, withdraw)
        with contextlib.suppress(OSError):
            paths[-1].unlink()


def _withdraw(run: Folder) -> None:
    with contextlib.suppress(OSError, CheckpointError):
        if endpoint := read_endpoint(run):
            run.delete(ENDPOINT_FILE)
            for path in token_places(run, endpoint):
                path.unlink(missing_ok=True)


def _write_private(path: Path, token: str) -> bool:
    """Write a file that only its owner can read.

    Returns False, with nothing written, where the filesystem ignores modes (a mounted bucket).
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        if not os.fstat(file.fileno()).st_mode & 0o077:
            file.write(token)
            return True
    path.unlink()
    return False
