"""A cloud's metadata service on loopback, which refuses what the real one refuses."""

import contextlib
import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

MACHINE = "trainers_1"
"""This machine's name on Azure."""


def azure_event(kind, machine=MACHINE, not_before="Mon, 19 Sep 2016 18:29:47 GMT"):
    return {
        "EventType": kind,
        "ResourceType": "VirtualMachine",
        "Resources": [machine],
        "EventStatus": "Scheduled" if not_before else "Started",
        "NotBefore": not_before,
    }


class MetadataService:
    def __init__(self, cloud):
        self.url = ""
        self.requests = []
        """The (method, path) of each."""
        self.tokens = set()
        """AWS's valid tokens. Clear it to let them expire."""
        self.events = []
        """Azure's, beside the one that `preempt` adds."""
        self.override = None
        """If set, a function of the request handler that answers in the cloud's place."""
        self._answer = getattr(self, f"_{cloud}")
        self._preempted = False
        self._asked = threading.Condition()

    def preempt(self):
        self._preempted = True

    def await_requests(self, count):
        """Returns once `count` more requests have come."""
        with self._asked:
            goal = len(self.requests) + count
            assert self._asked.wait_for(lambda: len(self.requests) >= goal, 30), "nobody polls"

    def serve(self, request):
        url = urlsplit(request.path)
        with self._asked:
            self.requests.append((request.command, url.path))
            self._asked.notify_all()
        with contextlib.suppress(ConnectionError):  # the client may have given up
            if override := self.override:
                override(request)
            else:
                query = parse_qs(url.query)
                request.reply(*self._answer(request.command, url.path, query, request.headers))

    def _aws(self, method, path, query, headers):
        if (method, path) == ("PUT", "/latest/api/token"):
            if not 1 <= int(headers.get("X-aws-ec2-metadata-token-ttl-seconds", 0)) <= 21600:
                return 400, ""
            self.tokens.add(token := secrets.token_urlsafe())
            return 200, token
        if headers["X-aws-ec2-metadata-token"] not in self.tokens:
            return 401, ""
        if self._preempted and (method, path) == ("GET", "/latest/meta-data/spot/instance-action"):
            return 200, json.dumps({"action": "terminate", "time": "2017-09-18T08:22:00Z"})
        return 404, "<html>Not Found</html>"

    def _gcp(self, method, path, query, headers):
        if headers["Metadata-Flavor"] != "Google":
            return 403, ""
        if (method, path) == ("GET", "/computeMetadata/v1/instance/preempted"):
            return 200, "TRUE" if self._preempted else "FALSE"
        return 404, ""

    def _azure(self, method, path, query, headers):
        if method != "GET" or headers["Metadata"] != "true" or "api-version" not in query:
            return 400, ""
        if path == "/metadata/instance/compute/name":
            return (200, MACHINE) if query.get("format") == ["text"] else (400, "")
        if path == "/metadata/scheduledevents":
            events = self.events + [azure_event("Preempt")] * self._preempted
            return 200, json.dumps({"DocumentIncarnation": len(events), "Events": events})
        return 404, ""


@contextlib.contextmanager
def metadata_service(cloud):
    """Give its `.url` as `faults.preemption_endpoint`. `.preempt()` posts the notice."""
    service = MetadataService(cloud)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            service.serve(self)

        do_PUT = do_POST = do_GET

        def reply(self, status, body="", **headers):
            self.send_response(status)
            for name, value in {"Content-Length": len(body.encode()), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        service.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield service
        finally:
            server.shutdown()
