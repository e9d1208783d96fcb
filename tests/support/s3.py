"""An S3 server on loopback, and a proxy in front of it that throttles, delays and drops.

    with s3_bucket() as uri: ...

    trouble = Trouble(seed=1, throttle=0.05, drop=0.02, delay=0.1)
    with s3_bucket(trouble) as uri:
        trouble.burst(10)     # nothing but 503 for ten seconds
        trouble.drop = 0.5    # any field may change at any time
        trouble.calm()
        trouble.sent["GET", "runs/a/run.json"]

Both servers are threads of this process. Their requests take turns with its other Python code.
"""

import contextlib
import http.client
import io
import logging
import os
import random
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

SECRET = "hunter2"
REFUSALS = {
    "throttle": (503, "SlowDown"),
    "error": (500, "InternalError"),
    "deny": (403, "AccessDenied"),
    "invalid": (400, "InvalidRequest"),
    "forget": (404, "NoSuchUpload"),
    "full": (507, "XMinioStorageFull"),
}
DROPS = ("drop_before", "drop_in_request", "drop_after", "drop_in_response")
"""Where a connection is cut. The server has carried the request out in the last two."""


@dataclass(frozen=True)
class Request:
    method: str
    key: str
    """Within the bucket, such as `runs/a/run.json`. Empty for a listing."""
    query: dict[str, list[str]]
    headers: Message


@dataclass
class Trouble:
    """What the proxy does to requests, and what it has seen. Rates are shares of all requests."""

    seed: int = 0
    throttle: float = 0.0
    drop: float = 0.0
    """Divided evenly among `DROPS`."""
    delay: float = 0.0
    delay_s: float = 0.2
    """The longest delay."""
    bursts: float = 0.0
    """The rate of requests that begin a burst of `burst_s`."""
    burst_s: float = 10.0
    rule: Callable[[Request], str | None] | None = None
    """Places a fault: it sees each request first, and may return one of `REFUSALS` or `DROPS`."""
    by_key: bool = True
    """False counts all under the key "", so that the counts do not grow in a run of hours."""

    direct: str = field(default="", init=False)
    """The URI of the same folder, past the proxy."""
    requests: Counter[tuple[str, str]] = field(default_factory=Counter, init=False)
    """By (method, key)."""
    sent: Counter[tuple[str, str]] = field(default_factory=Counter, init=False)
    """Bytes of the server's bodies that went to clients, by (method, key)."""
    received: Counter[tuple[str, str]] = field(default_factory=Counter, init=False)
    """Bytes of clients' bodies, by (method, key)."""
    faults: Counter[str] = field(default_factory=Counter, init=False)

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed)
        self._lock = threading.Lock()
        self._burst_ends = 0.0

    def burst(self, seconds: float) -> None:
        """Throttle every request for that long."""
        self._burst_ends = time.monotonic() + seconds

    def calm(self) -> None:
        """End all trouble. Counting goes on."""
        self.throttle = self.drop = self.delay = self.bursts = self._burst_ends = 0.0
        self.rule = None

    def reset_counts(self) -> None:
        with self._lock:
            for counter in (self.requests, self.sent, self.received, self.faults):
                counter.clear()

    def _count(self, counter: Counter[tuple[str, str]], request: Request, amount: int) -> None:
        with self._lock:
            counter[request.method, request.key if self.by_key else ""] += amount

    def _draw(self, request: Request) -> tuple[str | None, float]:
        """The request's fault, and its delay in seconds."""
        rule = self.rule
        fault = rule(request) if rule else None
        with self._lock:
            draw = self._random.random
            if time.monotonic() >= self._burst_ends and draw() < self.bursts:
                self.burst(self.burst_s)
                self.faults["burst"] += 1
            if not fault and (time.monotonic() < self._burst_ends or draw() < self.throttle):
                fault = "throttle"
            if not fault and draw() < self.drop:
                fault = self._random.choice(DROPS)
            delay_s = draw() * self.delay_s if draw() < self.delay else 0.0
            self.faults.update(filter(None, [fault, "delay" if delay_s else None]))
        return fault, delay_s


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "_Proxy"

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        try:
            with contextlib.suppress(OSError, http.client.HTTPException):  # clients are killed
                super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def log_message(self, *_: object) -> None:
        pass

    def _serve(self) -> None:
        trouble = self.server.trouble
        url = urlsplit(self.path)
        key = unquote(url.path).lstrip("/").partition("/")[2]
        query = parse_qs(url.query, keep_blank_values=True)
        request = Request(self.command, key, query, self.headers)
        trouble._count(trouble.requests, request, 1)
        fault, delay_s = trouble._draw(request)
        time.sleep(delay_s)
        self.close_connection |= fault in DROPS
        if fault == "drop_in_request":
            self.rfile.read(int(self.headers.get("Content-Length", 0)) // 2)
        if fault in ("drop_before", "drop_in_request"):
            return
        body = self._body()
        trouble._count(trouble.received, request, len(body))
        if fault in REFUSALS:
            status, code = REFUSALS[fault]
            data = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            self._answer(status, {"Content-Length": str(len(data))}, data)
            return
        status, headers, data = self._forward(body)
        if fault == "drop_after" or (fault == "drop_in_response" and not data):
            return
        if fault == "drop_in_response":
            data = data[: len(data) // 2]
        trouble._count(trouble.sent, request, len(data))
        self._answer(status, headers, data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _body(self) -> bytes:
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self._exactly(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline().partition(b";")[0].strip() or b"-1", 16):
            chunks.append(self._exactly(size))
            self.rfile.readline()
        while self.rfile.readline().strip():
            pass
        return b"".join(chunks)

    def _exactly(self, size: int) -> bytes:
        if size < 0 or len(data := self.rfile.read(size)) < size:
            raise ConnectionError("the client went away")
        return data

    def _forward(self, body: bytes) -> tuple[int, dict[str, str], bytes]:
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        with contextlib.closing(upstream):
            upstream.request(self.command, self.path, body, _end_to_end(self.headers))
            response = upstream.getresponse()
            data = response.read()
        headers = _end_to_end(response.headers)
        if self.command != "HEAD":
            headers["Content-Length"] = str(len(data))
        return response.status, headers, data

    def _answer(self, status: int, headers: dict[str, str], data: bytes) -> None:
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)


def _end_to_end(headers: Message) -> dict[str, str]:
    own = ("connection", "expect", "transfer-encoding")
    return {name.title(): value for name, value in headers.items() if name.lower() not in own}


class _Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream_port: int, trouble: Trouble) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.trouble = trouble
        self.connections: set[socket.socket] = set()

    def server_close(self) -> None:
        super().server_close()
        for connection in self.connections.copy():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def _serving(server) -> Iterator[int]:
    thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
    thread.start()
    try:
        yield server.server_address[1]
    finally:
        server.shutdown()
        thread.join()
        server.server_close()


def _moto():
    from flask import request
    from moto.core.model_instances import reset_model_data
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server
    from werkzeug.wsgi import get_input_stream

    app = create_backend_app("s3")
    turn = threading.Lock()

    @app.errorhandler(KeyError)
    def completed_twice(error):
        if "uploadId" not in request.args:
            raise error
        return "<Error><Code>NoSuchUpload</Code><Message>It is gone</Message></Error>", 404

    def serve(environ, start_response):
        # A client that is killed in the middle of a body must not store that part.
        body = get_input_stream(environ).read()
        environ |= {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
        with turn:  # moto closes an object's buffer under a reader when the object is replaced
            reset_model_data()  # else it keeps every object that it ever held, for its dashboard
            with contextlib.closing(app(environ, start_response)) as response:
                return list(response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    return make_server("127.0.0.1", 0, serve, threaded=True)


def _create(port: int, bucket: str) -> None:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("PUT", f"/{bucket}")
        status = connection.getresponse().status
        assert status == 200, f"moto answered {status}"


def _empty(bucket: str) -> None:
    """moto keeps its buckets from server to server."""
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends

    held = s3_backends[DEFAULT_ACCOUNT_ID]["aws"].get_bucket(bucket)
    for key in list(held.keys):
        held.keys.pop(key)
    for upload in list(held.multiparts):
        del held.multiparts[upload]


def _uri(port: int) -> str:
    options = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
    return f"s3://id:{SECRET}@bucket/runs?{options}"


@contextlib.contextmanager
def s3_bucket(trouble: Trouble | None = None) -> Iterator[str]:
    """Yield the URI of the empty folder `s3://bucket/runs`, with credentials and a query.

    With `trouble`, it leads through the proxy. A process has one such bucket at a time.
    """
    with contextlib.ExitStack() as stack:
        if os.environ.get("AWS_EC2_METADATA_DISABLED") != "true":
            os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
            stack.callback(os.environ.pop, "AWS_EC2_METADATA_DISABLED", None)
        port = stack.enter_context(_serving(_moto()))
        _create(port, "bucket")
        stack.callback(_empty, "bucket")
        if trouble is not None:
            trouble.direct = _uri(port)
            port = stack.enter_context(_serving(_Proxy(port, trouble)))
        yield _uri(port)
