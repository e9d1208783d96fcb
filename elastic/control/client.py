"""The gRPC client that controls a live run from another process."""

import socket
from dataclasses import fields
from pathlib import Path
from typing import Any

import grpc

from elastic.control import control_pb2 as pb
from elastic.control.control_pb2_grpc import ControlStub
from elastic.control.endpoint import Endpoint, read_endpoint, token_places
from elastic.errors import CheckpointError, ClusterError, ConfigError, ElasticError
from elastic.rundir.storage import Folder
from elastic.status import RunStatus, WorkerInfo
from elastic.util.addresses import is_loopback

CALL_TIMEOUT_S = 10.0
SAVE_TIMEOUT_S = 600.0


class Unreachable(ClusterError):
    """The run's control service cannot be called from here."""


class Client:
    """Implements `Controls`. Each call looks the run up afresh, so it follows a resumed run.

    `address` and `token_file` override what the run's folder says, for a tunnel or another machine.
    """

    def __init__(
        self, run: Folder, address: str | None = None, token_file: str | None = None
    ) -> None:
        self.run = run
        self._address = address
        self._token_file = token_file

    def status(self) -> RunStatus:
        reply = self._call("Status", pb.StatusRequest())
        values = _values(reply, RunStatus)
        values["loss"] = reply.loss if reply.HasField("loss") else None
        values["workers"] = tuple(WorkerInfo(**_values(w, WorkerInfo)) for w in reply.workers)
        return RunStatus(**values)

    def scale(self, workers: int) -> None:
        self._call("Scale", pb.ScaleRequest(workers=_int32(workers)))

    def drain(self, target: int | str) -> list[int]:
        if isinstance(target, int):
            return list(self._call("Drain", pb.DrainRequest(worker=_int32(target))).workers)
        return list(self._call("Drain", pb.DrainRequest(node=target)).workers)

    def checkpoint(self, timeout_s: float | None = None) -> str:
        timeout_s = SAVE_TIMEOUT_S if timeout_s is None else timeout_s
        return self._call("Checkpoint", pb.CheckpointRequest(), timeout_s).path

    def stop(self) -> None:
        self._call("Stop", pb.StopRequest())

    def _call(self, method: str, request: Any, timeout_s: float = CALL_TIMEOUT_S) -> Any:
        endpoint = read_endpoint(self.run)
        if endpoint is None:
            raise Unreachable(
                f"{self.run} has no control service: the run is starting or ending, or has "
                "control.enabled=false."
            )
        address = self._address or endpoint.address
        with self._channel(endpoint, address) as channel:
            metadata = [("authorization", f"Bearer {self._token(endpoint)}")]
            try:
                call = getattr(ControlStub(channel), method)
                return call(request, timeout=timeout_s, metadata=metadata)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNAUTHENTICATED and not self._token_file:
                    raise Unreachable(
                        f"Another run seems to listen at {address}: it refuses this run's token."
                    ) from None
                raise _explained(error, method, address, timeout_s) from None

    def _channel(self, endpoint: Endpoint, address: str) -> grpc.Channel:
        local = is_loopback(address.rpartition(":")[0])
        if local and not self._address and endpoint.machine != socket.gethostname():
            raise Unreachable(
                f"The run listens on {address} of the machine {endpoint.machine}. Run this "
                "command there, or give --address for a tunnel to it."
            )
        options = [("grpc.enable_http_proxy", 0)] if local else []
        if endpoint.certificate:
            trusted = grpc.ssl_channel_credentials(endpoint.certificate.encode())
            return grpc.secure_channel(address, trusted, options)
        if not local:
            raise ConfigError(
                f"The run serves without TLS, so its token is not sent to {address!r}. Give a "
                "loopback address with a port, such as a tunnel's 127.0.0.1:7000."
            )
        return grpc.insecure_channel(address, options)

    def _token(self, endpoint: Endpoint) -> str:
        paths = [Path(self._token_file)] if self._token_file else token_places(self.run, endpoint)
        path = next((path for path in paths if path.exists()), paths[0])
        try:
            token = path.read_bytes().strip()
        except OSError as error:
            raise Unreachable(
                f"Cannot read the run's token at {path}: {error.strerror}. Run this command as "
                f"the run's owner on {endpoint.machine}, or give --token-file with a copy."
            ) from None
        if not token.isalnum():
            raise ConfigError(f"{path} does not hold a token, which is one hexadecimal number.")
        return token.decode()


def _values(message: Any, kind: type) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in fields(kind)}


def _int32(number: int) -> int:
    if abs(number) >= 2**31:
        raise ConfigError(f"{number} is out of range; `elastic status` shows the run's workers.")
    return number


def _explained(error: Any, method: str, address: str, timeout_s: float) -> ElasticError:
    code = error.code()
    details = error.details()
    if code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNAUTHENTICATED):
        return ConfigError(details)
    if method == "Checkpoint" and code == grpc.StatusCode.ABORTED:
        return CheckpointError(details)
    if method == "Checkpoint" and code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return CheckpointError(
            f"No checkpoint was whole within {timeout_s:g} s. The save may still end; a longer "
            "--timeout waits for it."
        )
    if code in (grpc.StatusCode.ABORTED, grpc.StatusCode.RESOURCE_EXHAUSTED):
        return ClusterError(f"The run refused the call: {details}")
    return Unreachable(f"The run's control service at {address} does not answer: {details}")
