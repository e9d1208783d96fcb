"""A stand-in for W&B's server, with as much of it as one run and its resumes need."""

import gzip
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandBServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_down = False
        self.ids = set()
        self.history = []
        self.summary = "{}"

    def answer(self, request):
        files = request.get("files", {})
        self.history += files.get("wandb-history.jsonl", {}).get("content", [])
        self.summary = files.get("wandb-summary.json", {}).get("content", [self.summary])[-1]
        operation = request.get("operationName")
        if operation == "UpsertBucket":
            self.ids.add(name := request["variables"]["name"])
            project = {"name": "project", "entity": {"name": "team"}}
            return {"upsertBucket": {"bucket": {"id": "1", "name": name, "project": project}}}
        if operation == "RunResumeStatus":
            return {"model": {"bucket": self._resumed() if self.history else None}}
        if operation == "CreateRunFiles":
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        return {}

    def _resumed(self):
        return {
            "id": "1",
            "wandbConfig": '{"t": 1}',
            "config": "{}",
            "summaryMetrics": self.summary,
            "historyTail": json.dumps(self.history[-1:]),
            "historyLineCount": len(self.history),
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.is_down:
            self.send_error(503)
            return
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        answer = json.dumps({"data": self.server.answer(json.loads(body))})
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(answer.encode())

    def log_message(self, *_):
        """The tests' output stays their own."""
