"""The commands and the gRPC calls against a real `fit()`, which decides what it accepts."""

import json

import grpc
import pytest

from elastic.cli import main
from elastic.control import control_pb2 as pb
from elastic.control.client import Client
from elastic.control.control_pb2_grpc import ControlStub
from elastic.control.endpoint import read_endpoint
from elastic.rundir import checkpoints
from elastic.rundir.storage import Folder
from tests.support.faults import events, members, until


@pytest.fixture
def elastic(training, capsys):
    def call(command, *more, code=0):
        assert main([command, str(training.run), *map(str, more)]) == code
        return "".join(capsys.readouterr())

    return call


def test_a_run_is_steered_from_its_folder(training, elastic):
    trainer = training.trainer
    status = json.loads(elastic("status", "--json"))
    assert (status["state"], status["total_steps"]) == ("training", 10**8)

    assert elastic("drain", 0) == "Leaving at the next step boundary: worker 0.\n"
    until(lambda: 0 not in [w.id for w in trainer.status().workers], "the drain")
    elastic("scale", 1)
    until(lambda: len(members(trainer)) == 1, "one worker")

    assert checkpoints.verify(Folder.at(elastic("checkpoint").strip()))
    assert elastic("stop").startswith(f"{training.run}: stopped")
    result = training.fitting.result()
    assert training.requests() == ["Worker 0 is being drained", "Going to 1 worker, on request"]
    assert not events(result, "death")
    assert json.loads(elastic("status", "--json"))["step"] == result.metrics["step"]
    assert not {"control.json", "control.token"} & set(training.run.names())


@pytest.mark.parametrize(("prefix", "worker"), [("12345678", 0), ("bb", 1)])
def test_a_node_is_drained_by_a_prefix_of_its_id(training, elastic, prefix, worker):
    assert elastic("drain", prefix) == f"Leaving at the next step boundary: worker {worker}.\n"
    assert training.requests() == [f"Node {training.NODES[worker][:12]} is being drained"]


def test_a_refused_command_changes_nothing(training, elastic, tmp_path):
    (tmp_path / "wrong").write_text("0123abcd\n")
    (tmp_path / "notes").write_text("two\nlines")
    for arguments, words in [
        (["scale", "3"], "allow 1 to 2"),
        (["scale", "9" * 30], "out of range"),
        (["drain", "7"], "'7' is no worker or node"),
        (["drain", "123"], "'123' is no worker or node"),  # too short to mean node 12345678...
        (["drain", "127.0.0.1"], "fits several nodes"),
        (["drain", ""], "Name a worker"),
        (["stop", "--token-file", tmp_path / "wrong"], "token is missing or wrong"),
        (["stop", "--token-file", tmp_path / "notes"], "does not hold a token"),
        (["stop", "--address", "no port"], "without TLS"),
    ]:
        assert words in elastic(*arguments, code=2)
    assert Client(training.run).status().state == "training"
    assert training.requests() == []


@pytest.mark.parametrize(
    ("method", "message", "code", "words"),
    [
        ("Drain", pb.DrainRequest(node="x" * 2**20), "RESOURCE_EXHAUSTED", "larger than max"),
        ("Drain", pb.DrainRequest(node="é" * 2000), "INVALID_ARGUMENT", "no worker or node"),
        ("Drain", pb.DrainRequest(worker=9), "INVALID_ARGUMENT", "'9' is no worker or node"),
        ("Drain", pb.DrainRequest(), "INVALID_ARGUMENT", "Name a worker or a node"),
        ("Scale", pb.ScaleRequest(workers=-1), "INVALID_ARGUMENT", "allow 1 to 2"),
    ],
    ids=["oversized", "long", "unknown", "empty", "range"],
)
def test_a_bad_request_changes_nothing(training, method, message, code, words):
    address = read_endpoint(training.run).address
    signed = [("authorization", f"Bearer {training.run.read('control.token').decode()}")]
    with (
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError) as refusal,
    ):
        getattr(ControlStub(channel), method)(message, metadata=signed, timeout=30)
    assert refusal.value.code().name == code
    assert words in refusal.value.details()
    assert Client(training.run).status().state == "training"
    assert training.requests() == []
