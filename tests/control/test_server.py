import json
import os
import shutil
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from pyarrow import fs

from elastic.config import ControlConfig
from elastic.control import control_pb2 as pb
from elastic.control.client import Client, Unreachable
from elastic.control.control_pb2_grpc import ControlStub
from elastic.control.endpoint import read_endpoint
from elastic.control.server import SERVICE, serve
from elastic.control.service import WAITING_SAVES
from elastic.errors import CheckpointError, ClusterError, ConfigError
from elastic.rundir.storage import Folder
from tests.support.tls import certificate

ROOT = Path(__file__).parents[2]
PROTO = "elastic/control/control.proto"


@pytest.fixture
def channel(live):
    with grpc.insecure_channel(read_endpoint(live).address, [("grpc.enable_http_proxy", 0)]) as c:
        yield c


def signed(run):
    return [("authorization", f"Bearer {run.read('control.token').decode()}")]


def test_every_call_reaches_the_controls(live, controls):
    client = Client(live)
    assert client.status() == controls.now
    controls.change(loss=None)
    assert client.status().loss is None
    client.scale(2)
    assert client.drain(0) == client.drain("bb") == [0, 2]
    assert client.checkpoint() == "/runs/a/checkpoints/120"
    client.stop()
    assert controls.calls == [("scale", 2), ("drain", 0), ("drain", "bb"), ("stop",)]


@pytest.mark.parametrize("header", [None, "", "Bearer ", "Bearer " + "0" * 64])
def test_no_call_works_without_the_token(channel, controls, header):
    metadata = [] if header is None else [("authorization", header)]
    calls = [(health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest())]
    for method in pb.DESCRIPTOR.services_by_name["Control"].methods:
        request = getattr(pb, method.input_type.name)()
        calls.append((getattr(ControlStub(channel), method.name), request))
    for call, request in calls:
        with pytest.raises(grpc.RpcError) as refusal:
            call(request, metadata=metadata, timeout=30)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        assert "token is missing or wrong" in refusal.value.details()
    assert controls.calls == []


def test_a_long_refusal_is_cut_to_fit_its_header(live, controls):
    def refuse(target):
        raise ConfigError("é" * 20_000)

    controls.drain = refuse
    with pytest.raises(ConfigError, match=r"^é{1000}$"):
        Client(live).drain(0)


@pytest.mark.parametrize("service", ["", SERVICE])
def test_health(live, channel, service):
    request = health_pb2.HealthCheckRequest(service=service)
    reply = health_pb2_grpc.HealthStub(channel).Check(request, metadata=signed(live), timeout=30)
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_slow_saves_leave_room_for_other_calls(live, controls):
    client = Client(live)
    controls.may_save.clear()
    with ThreadPoolExecutor(WAITING_SAVES) as pool:
        saves = [pool.submit(client.checkpoint) for _ in range(WAITING_SAVES)]
        for _ in saves:
            assert controls.saving.acquire(timeout=30)
        with pytest.raises(ClusterError, match="already wait"):
            client.checkpoint()
        client.stop()
        controls.may_save.set()
        assert {save.result() for save in saves} == {"/runs/a/checkpoints/120"}
    controls.may_save.clear()
    with pytest.raises(CheckpointError, match="--timeout"):
        client.checkpoint(0.2)
    controls.may_save.set()


def test_it_listens_on_loopback_alone_and_leaves_nothing(controls, run):
    def listening():
        found = psutil.Process().net_connections()
        return {c.laddr.ip for c in found if c.status == "LISTEN" and c.laddr.port == port}

    with serve(controls, run, ControlConfig()):
        port = int(read_endpoint(run).address.rpartition(":")[2])
        assert {ip.removeprefix("::ffff:") for ip in listening()} == {"127.0.0.1"}
        assert stat.S_IMODE(os.stat(f"{run}/control.token").st_mode) == 0o600
        assert run.read("control.token") not in run.read("control.json")
    assert run.names() == []
    assert listening() == set()


def test_disabled(controls, run):
    with serve(controls, run, ControlConfig(enabled=False)):
        assert run.names() == []
        with pytest.raises(Unreachable, match=r"control\.enabled"):
            Client(run).status()


def test_the_token_stays_out_of_a_bucket(controls, tmp_path, state_home):
    (tmp_path / "bucket/a").mkdir(parents=True)
    bucket = fs.SubTreeFileSystem(str(tmp_path / "bucket"), fs.LocalFileSystem())
    run = Folder(bucket, "a", "s3://bucket/a")
    with serve(controls, run, ControlConfig()):
        assert run.names() == ["control.json"]
        [token] = (state_home / "elastic").iterdir()
        assert stat.S_IMODE(token.stat().st_mode) == 0o600
        assert Client(run).status() == controls.now
    assert run.names() == []
    assert not token.exists()


def test_the_token_stays_off_a_filesystem_without_modes(controls, run, state_home, monkeypatch):
    create = os.open

    def mounted(path, flags, mode=0o777):
        descriptor = create(path, flags, mode)
        if str(path).endswith("/control.token"):
            os.fchmod(descriptor, 0o644)
        return descriptor

    monkeypatch.setattr(os, "open", mounted)
    with serve(controls, run, ControlConfig()):
        assert run.names() == ["control.json"]
        assert Client(run).status() == controls.now
    assert list((state_home / "elastic").iterdir()) == []


def test_a_run_that_lost_its_folder_leaves_its_successor_alone(controls, run):
    old = serve(controls, run, ControlConfig())
    old.__enter__()
    with serve(controls, run, ControlConfig()):
        old.__exit__(None, None, None)
        assert Client(run).status() == controls.now


def test_a_port_in_use(live, controls, tmp_path):
    config = ControlConfig(port=int(read_endpoint(live).address.rpartition(":")[2]))
    with pytest.raises(ConfigError, match=r"control\.port"):
        serve(controls, Folder.at(tmp_path / "other"), config).__enter__()


def test_a_loopback_address_of_another_machine_is_not_called(live, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "laptop")
    with pytest.raises(Unreachable, match="Run this command there"):
        Client(live).status()
    assert Client(live, address=read_endpoint(live).address).status().step == 120


@pytest.mark.parametrize("issued", [False, True], ids=["self-signed", "issued"])
def test_tls(controls, run, tmp_path, issued):
    both = certificate(tmp_path / "both.pem", issued)
    with serve(controls, run, ControlConfig(tls_cert=both, tls_key=both)):
        assert b"PRIVATE" not in run.read("control.json")
        assert Client(run).status() == controls.now
        endpoint = json.loads(run.read("control.json"))
        other = Path(certificate(tmp_path / "other.pem", issued)).read_text()
        for trusted in (None, other.partition("-----BEGIN PRIVATE")[0]):
            run.write("control.json", json.dumps({**endpoint, "certificate": trusted}).encode())
            with pytest.raises(Unreachable):
                Client(run).status()


def test_any_other_address_needs_tls(controls, run, tmp_path):
    one, other = (certificate(tmp_path / name, False) for name in ("one", "other"))
    for config, words in [
        (ControlConfig(host="0.0.0.0"), "needs both"),
        (ControlConfig(tls_cert=one), "needs both"),
        (ControlConfig(tls_cert=one, tls_key=other), "its unencrypted private key"),
        (ControlConfig(tls_cert=one, tls_key=str(tmp_path / "none")), "No such file"),
    ]:
        with pytest.raises(ConfigError, match=words):
            serve(controls, run, config).__enter__()
    assert run.names() == []


def test_the_stubs_are_current(tmp_path):
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpc_python")]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, PROTO]
    subprocess.run(protoc, cwd=ROOT, check=True)
    # In another process, as protobuf takes a file's description only once.
    dump = "from control_pb2 import DESCRIPTOR; print(DESCRIPTOR.serialized_pb.hex())"
    fresh = subprocess.check_output([sys.executable, "-c", dump], cwd=tmp_path / "elastic/control")
    assert bytes.fromhex(fresh.decode()) == pb.DESCRIPTOR.serialized_pb


def test_the_stubs_come_from_the_oldest_generator():
    """A newer one writes a check that refuses every grpcio and protobuf before its own."""
    for stub in ("control_pb2.py", "control_pb2_grpc.py"):
        assert "version" not in (ROOT / PROTO).with_name(stub).read_text().lower(), (
            f"See the top of {PROTO}"
        )


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_drives_it_from_the_proto(live, controls):
    def grpcurl(method, body, token):
        options = ["-plaintext", "-expand-headers", "-H", "authorization: Bearer ${TOKEN}"]
        target = [read_endpoint(live).address, f"{SERVICE}/{method}"]
        command = ["grpcurl", *options, "-proto", PROTO, "-d", body, *target]
        environment = {**os.environ, "TOKEN": token}
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, timeout=60)

    token = live.read("control.token").decode()
    assert json.loads(grpcurl("Status", "{}", token).stdout)["step"] == "120"
    assert grpcurl("Scale", '{"workers": 2}', token).returncode == 0
    assert b"Unauthenticated" in grpcurl("Stop", "{}", "wrong").stderr
    assert controls.calls == [("scale", 2)]
