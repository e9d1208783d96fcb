"""A Ray head without CPUs, under Ray's real autoscaler, whose nodes are local processes."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from elastic.ray_backend.connect import quiet_environment
from tests.support import faults, raylets
from tests.support.ports import agent_ports, free_port

NODES = 3
_HEAD_ID = "f" * 51 + "00000"  # what the provider calls its head
# Orphans stay below this process, so that `close` finds all that the cluster started and no more.
_KEEPER = """
import ctypes, os, subprocess, sys
PR_SET_CHILD_SUBREAPER = 36
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
code = subprocess.call([sys.executable, "raylets.py", *sys.argv[1:]])
print("ray start exited with", code, flush=True)
try:
    while True:
        os.wait()
except ChildProcessError:
    pass
"""


until = partial(faults.until, timeout_s=240, every_s=0.3)


def _listens(port):
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", port)) == 0


class Autoscaled:
    """Up to three nodes of one CPU each, removed after three idle seconds."""

    def __init__(self):
        self.home = Path(tempfile.mkdtemp(prefix="ray"))  # short: socket paths hold 107 bytes
        gcs, dashboard, client = (free_port() for _ in range(3))
        self._ports = agent_ports()
        self.gcs, self.url = f"127.0.0.1:{gcs}", f"http://127.0.0.1:{dashboard}"
        self._token = secrets.token_hex(32)
        (self.home / "token").write_text(self._token)
        self.environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
            **quiet_environment(self.home),
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
            "RAY_TMPDIR": str(self.home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.home / "token"),
        }
        self.environment.pop("RAY_AUTH_TOKEN", None)
        (self.home / "autoscaler.yaml").write_text(json.dumps(_config(self.gcs)))
        options = {
            "num-cpus": 0,
            "port": gcs,
            "dashboard-port": dashboard,
            "ray-client-server-port": client,
            "dashboard-agent-grpc-port": self._ports["metrics_agent_port"],
            "dashboard-agent-listen-port": self._ports["dashboard_agent_listen_port"],
            "metrics-export-port": self._ports["metrics_export_port"],
            "runtime-env-agent-port": self._ports["runtime_env_agent_port"],
            "min-worker-port": 0,
            "max-worker-port": 0,
            "object-store-memory": 100_000_000,
            "autoscaling-config": self.home / "autoscaler.yaml",
        }
        start = ["start", "--head", *(f"--{k}={v}" for k, v in options.items())]
        for module in (Path(__file__).with_name("local_nodes.py"), raylets.__file__):
            shutil.copy(module, self.home)
        head = {
            "PYTHONPATH": os.pathsep.join([str(self.home), os.environ.get("PYTHONPATH", "")]),
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": _HEAD_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _HEAD_ID,
            "RAY_worker_niceness": "0",  # at Ray's 15, workers starve beside other tests
            "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "200",
            "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "200",
            "RAY_agent_register_timeout_ms": "200000",
            "RAY_metrics_report_interval_ms": "1000",
        }
        with open(self.home / "head.log", "w") as log:
            self._keeper = psutil.Popen(
                [sys.executable, "-c", _KEEPER, *start],
                env={**self.environment, **head},
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def wait_until_up(self):
        """Until the head takes jobs. `ray start` returns before the agents that run them listen."""
        log = self.home / "head.log"
        until(lambda: "ray start exited" in log.read_text(), "the head")
        assert "ray start exited with 0" in log.read_text(), log.read_text()
        until(lambda: all(map(_listens, self._ports.values())), "the head's agents")

    def close(self):
        def gone():
            if self._keeper.poll() is not None:
                return True
            _kill(self._keeper.children(recursive=True))

        until(gone, "the cluster's processes to end")
        shutil.rmtree(self.home, ignore_errors=True)

    def run(self, *command, cwd=None, **variables):
        """A user's command; its two outputs are joined in `stdout`."""
        return subprocess.run(
            [str(word) for word in command],
            env={**self.environment, **variables},
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=240,
        )

    def call(self, path, method="GET"):
        return self._request(method, self.url + path).json()

    def metrics(self, run):
        """What Prometheus would scrape of this run from the head."""
        port = self._ports["metrics_export_port"]
        text = self._request("GET", f"http://127.0.0.1:{port}/metrics").text
        return {
            sample.name: sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.labels.get("run") == run
        }

    def _request(self, method, url):
        with requests.Session() as session:
            session.trust_env = False
            session.headers["authorization"] = f"Bearer {self._token}"
            reply = session.request(method, url, timeout=120)
        reply.raise_for_status()
        return reply

    def nodes(self):
        """The ids of the live worker nodes."""
        return {n["node_id"] for n in self._list("nodes") if n["state"] == "ALIVE"} - {_HEAD_ID}

    def demand(self):
        """The actors and placement groups that are alive or wanted."""
        return [
            item
            for item in self._list("actors") + self._list("placement_groups")
            if item["state"] not in ("DEAD", "REMOVED")
        ]

    def lose(self, node):
        """Kill a node and all on it at once, as the loss of a machine does."""
        for process in self._keeper.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.name() == "raylet" and f"--node_id={node}" in process.cmdline():
                    return _kill([process, *process.children(recursive=True)])
        raise AssertionError(f"No process of this cluster is node {node}")

    def _list(self, kind):
        return self.call(f"/api/v0/{kind}?limit=1000")["data"]["result"]["result"]


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _config(gcs):
    no_commands = ["initialization", "setup", "head_setup", "worker_setup"]
    no_commands += ["head_start_ray", "worker_start_ray"]
    return {
        "cluster_name": "tests",
        "max_workers": NODES,
        "idle_timeout_minutes": 0.05,
        "upscaling_speed": 1.0,
        "provider": {
            # Not "fake_multinode", whose file of defaults is missing from Ray's wheel.
            "type": "external",
            "module": "local_nodes.LocalNodes",
            "gcs_address": gcs,
            "head_node_id": _HEAD_ID,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
            "agent_ports": [agent_ports() for _ in range(10 * NODES)],
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "cpu": {
                "resources": {"CPU": 1, "object_store_memory": 100_000_000},
                "node_config": {},
                "min_workers": 0,
                "max_workers": NODES,
            },
        },
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in no_commands},
    }
