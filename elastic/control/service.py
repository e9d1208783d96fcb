"""The calls of control.proto, and the check of the token in front of them."""

import contextlib
import hmac
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import grpc

from elastic.control import control_pb2 as pb
from elastic.control.control_pb2_grpc import ControlServicer
from elastic.errors import ConfigError, ElasticError
from elastic.status import Controls

WAITING_SAVES = 4
_LONGEST_SAVE_S = 24 * 3600.0  # for a caller that set no deadline


class Service(ControlServicer):
    """Passes each call on to the trainer's `Controls`, from gRPC's threads."""

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        # Callers that wait for a save must leave threads for Status and Stop.
        self._saves = threading.Semaphore(WAITING_SAVES)

    def Status(self, request: pb.StatusRequest, context: grpc.ServicerContext) -> pb.StatusReply:
        with _refusals(context):
            return pb.StatusReply(**asdict(self._controls.status()))

    def Scale(self, request: pb.ScaleRequest, context: grpc.ServicerContext) -> pb.ScaleReply:
        with _refusals(context):
            self._controls.scale(request.workers)
        return pb.ScaleReply()

    def Drain(self, request: pb.DrainRequest, context: grpc.ServicerContext) -> pb.DrainReply:
        with _refusals(context):
            if request.HasField("worker"):
                return pb.DrainReply(workers=self._controls.drain(request.worker))
            if not request.node:  # the empty prefix would match every node
                raise ConfigError("Name a worker or a node to drain; `elastic status` lists them.")
            return pb.DrainReply(workers=self._controls.drain(request.node))

    def Checkpoint(
        self, request: pb.CheckpointRequest, context: grpc.ServicerContext
    ) -> pb.CheckpointReply:
        if not self._saves.acquire(blocking=False):
            context.abort(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"{WAITING_SAVES} callers already wait for a checkpoint. Try again after it.",
            )
        try:
            with _refusals(context):
                timeout_s = min(context.time_remaining(), _LONGEST_SAVE_S)
                return pb.CheckpointReply(path=self._controls.checkpoint(timeout_s))
        finally:
            self._saves.release()

    def Stop(self, request: pb.StopRequest, context: grpc.ServicerContext) -> pb.StopReply:
        with _refusals(context):
            self._controls.stop()
        return pb.StopReply()


class TokenCheck(grpc.ServerInterceptor):
    """Refuses every call that lacks the run's token, health checks too."""

    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        given = dict(details.invocation_metadata).get("authorization", "")
        if hmac.compare_digest(given.encode(), self._expected):
            return continuation(details)
        # A streaming handler, so that no thread waits for an unauthenticated request's body.
        return grpc.stream_stream_rpc_method_handler(_refuse)


def _refuse(requests: object, context: grpc.ServicerContext) -> None:
    context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        'The token is missing or wrong. Send "authorization: Bearer TOKEN" with the content of '
        "the run's token file, which is new each time the run starts.",
    )


@contextlib.contextmanager
def _refusals(context: grpc.ServicerContext) -> Iterator[None]:
    """Turn an `ElasticError` into a gRPC status."""
    try:
        yield
    except ElasticError as error:
        wrong = isinstance(error, ConfigError)
        code = grpc.StatusCode.INVALID_ARGUMENT if wrong else grpc.StatusCode.ABORTED
        # The text travels in a header, and clients drop calls whose headers pass 8 KiB.
        context.abort(code, str(error).encode(errors="replace")[:2000].decode(errors="ignore"))
