"""Polls a cloud's metadata service for the notice that this machine is about to be taken away."""

import contextlib
import http.client
import json
import logging
import random
import re
import socket
import threading
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

logger = logging.getLogger(__name__)

DEFAULT_ENDPOINT = "http://169.254.169.254"
"""All three clouds answer here. GCP's host name would add a DNS lookup, which has no time limit."""
POLL_S = 1.0
"""The shortest pause between polls. Up to as much again is added, so that workers spread out."""
TIMEOUT_S = 2.0
TROUBLE_AFTER_S = 30.0
MAX_BYTES = 256 << 10
_AZURE_FIRST_ANSWER_S = 130.0
_AZURE_MAINTENANCE_LEAD_S = 300.0


def watch_for_notice(
    cloud: str,
    endpoint: str | None,
    on_notice: Callable[[str], None],
    on_trouble: Callable[[str], None],
    stop: threading.Event,
) -> None:
    """Start a daemon thread that polls until a notice comes or `stop` is set. Never raises.

    That thread calls `on_notice` once, with a line that describes the notice. If polls fail for
    `TROUBLE_AFTER_S` on end, it calls `on_trouble`, once in its life, and goes on polling.
    """
    try:
        service = _SERVICES[cloud](DEFAULT_ENDPOINT if endpoint is None else endpoint)
        arguments = (service, on_notice, on_trouble, stop)
        threading.Thread(target=_watch, args=arguments, name="elastic-notices", daemon=True).start()
    except Exception as error:
        _call(on_trouble, f"Cannot watch for preemption notices: {_shown(repr(error))}.")


def _watch(
    service: "_Service",
    on_notice: Callable[[str], None],
    on_trouble: Callable[[str], None],
    stop: threading.Event,
) -> None:
    jitter = random.Random()  # the global generator belongs to the Task
    understood_at = time.monotonic()
    warned = False
    while not stop.is_set():
        try:
            notice = service.notice()
        except Exception as error:
            is_lasting = time.monotonic() - understood_at >= TROUBLE_AFTER_S
            if is_lasting and not (warned or stop.is_set()):
                warned = True
                _call(on_trouble, service.trouble(error))
        else:
            understood_at = time.monotonic()
            if notice and not stop.is_set():
                _call(on_notice, notice)
                return
        stop.wait(POLL_S * jitter.uniform(1, 2))


def _call(callback: Callable[[str], None], text: str) -> None:
    try:
        callback(text)
    except Exception:
        logger.exception("Could not pass this on: %s", text)


def _shown(value: object) -> str:
    """A service's words as one short line of ASCII, which no terminal obeys."""
    return ascii(str(value)[:120])[1:-1]


class _Service:
    name: str
    advice = ""

    def __init__(self, endpoint: str) -> None:
        self._url = urlsplit(endpoint)

    def notice(self) -> str | None:
        """Poll once. Raises if the service cannot be reached or understood."""
        raise NotImplementedError

    def trouble(self, error: Exception) -> str:
        return (
            f"Preemption notices may be missed: {self.name}'s metadata service at "
            f"{self._url.geturl()} gives no usable answer ({type(error).__name__}: "
            f"{_shown(error)}). Check faults.preemption_notices and "
            f"faults.preemption_endpoint.{self.advice}"
        )

    def _request(
        self, method: str, path: str, headers: dict[str, str], wait_s: float | None = None
    ) -> tuple[int, str]:
        """The status and the body. Unlike urllib, http.client follows no proxy or redirect."""
        kinds = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
        wait_s = wait_s or TIMEOUT_S
        connection = kinds[self._url.scheme](self._url.netloc, timeout=TIMEOUT_S)
        with contextlib.closing(connection):
            connection.connect()
            connection.sock.settimeout(wait_s)
            deadline = time.monotonic() + wait_s
            # A socket's timeout starts afresh with each byte, so it would never end a slow drip.
            cutoff = threading.Timer(wait_s, _shut_down, [connection.sock])
            cutoff.start()
            try:
                connection.request(method, path, headers=headers)
                with connection.getresponse() as response:
                    body = response.read(MAX_BYTES + 1)
            finally:
                cutoff.cancel()
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"the answer took over {wait_s:g} s")
        if len(body) > MAX_BYTES:
            raise ValueError(f"the answer has over {MAX_BYTES} bytes")
        return response.status, body.decode(errors="replace").strip()


def _shut_down(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _body(answer: tuple[int, str]) -> str:
    status, body = answer
    if status != 200:
        raise ValueError(f"HTTP status {status}")
    return body


class _Aws(_Service):
    name = "AWS"
    advice = " In a container, the instance's HttpPutResponseHopLimit must be at least 2."
    _token = ""

    def notice(self) -> str | None:
        answer = self._instance_action()
        if answer[0] == 401:  # the token has expired
            self._token = ""
            answer = self._instance_action()
        if answer[0] == 404:
            return None
        notice = json.loads(_body(answer))
        when = f" at {_shown(notice['time'])}" if "time" in notice else ""
        return f"AWS will {_shown(notice['action'])} this spot instance{when}"

    def _instance_action(self) -> tuple[int, str]:
        if not self._token:
            lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
            token = _body(self._request("PUT", "/latest/api/token", lifetime))
            if not re.fullmatch("[!-~]+", token):
                raise ValueError("the session token is malformed")
            self._token = token
        headers = {"X-aws-ec2-metadata-token": self._token}
        return self._request("GET", "/latest/meta-data/spot/instance-action", headers)


class _Gcp(_Service):
    name = "GCP"

    def notice(self) -> str | None:
        path = "/computeMetadata/v1/instance/preempted"
        preempted = _body(self._request("GET", path, {"Metadata-Flavor": "Google"}))
        if preempted not in ("TRUE", "FALSE"):
            raise ValueError(f"neither TRUE nor FALSE: {preempted}")
        return "GCP is preempting this machine" if preempted == "TRUE" else None


class _Azure(_Service):
    name = "Azure"
    _machine = ""
    _has_answered = False

    def notice(self) -> str | None:
        if not self._machine:
            self._machine = self._get("instance/compute/name?api-version=2021-02-01&format=text")
        if not self._machine:
            raise ValueError("the machine's name is empty")
        # The first request switches Scheduled Events on, which can take two minutes.
        wait_s = None if self._has_answered else _AZURE_FIRST_ANSWER_S
        events = json.loads(self._get("scheduledevents?api-version=2020-07-01", wait_s))["Events"]
        self._has_answered = True
        # The list also has the events of the other machines in a scale set.
        for event in events:
            is_ours = self._machine.lower() in [name.lower() for name in event["Resources"]]
            if is_ours and _ends_the_machine_soon(event):
                when = f", not before {_shown(start)}" if (start := event.get("NotBefore")) else ""
                return f"Azure has scheduled {event['EventType']} for this machine{when}"
        return None

    def _get(self, path: str, wait_s: float | None = None) -> str:
        return _body(self._request("GET", f"/metadata/{path}", {"Metadata": "true"}, wait_s))


def _ends_the_machine_soon(event: dict[str, Any]) -> bool:
    if event["EventType"] in ("Reboot", "Redeploy") and event.get("NotBefore"):
        # Maintenance may be days away. Once begun it has no time, and stays listed after the boot.
        left_s = parsedate_to_datetime(event["NotBefore"]).timestamp() - time.time()
        return left_s < _AZURE_MAINTENANCE_LEAD_S
    return event["EventType"] in ("Preempt", "Terminate")


_SERVICES: dict[str, type[_Service]] = {"aws": _Aws, "gcp": _Gcp, "azure": _Azure}
