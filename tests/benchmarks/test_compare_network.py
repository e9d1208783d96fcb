"""The benchmark's own network, on real namespaces."""

import subprocess
import sys

import pytest

from benchmarks.compare import network
from benchmarks.compare.processes import Processes, inherited_environment
from benchmarks.compare.trial import Trial

TRIAL = Trial("elastic", "mlp", 2, 1, workers=2, nodes=True)
# Longer than the 3 s after which a failed ARP lookup would end the wait.
CONNECT = "import socket, sys; socket.create_connection((sys.argv[1], 9), timeout=4)"


@pytest.mark.slow
def test_a_live_node_refuses_a_connection_and_a_silent_one_says_nothing(tmp_path):
    if reason := network.obstacle(TRIAL):
        pytest.skip(reason)
    processes = Processes(tmp_path / "log", inherited_environment())
    try:
        nodes = network.Network(TRIAL, processes)

        def error(source: int, target: int) -> str:
            connect = [sys.executable, "-c", CONNECT, network.address(TRIAL, target)]
            ran = subprocess.run([*nodes.inside(source), *connect], capture_output=True, text=True)
            return ran.stderr.splitlines()[-1].partition(":")[0]

        assert error(2, 1) == "ConnectionRefusedError"
        nodes.silence(1)
        assert error(2, 1) == error(network.HUB, 1) == error(1, network.HUB) == "TimeoutError"
        assert error(network.HUB, 2) == "ConnectionRefusedError"
    finally:
        processes.end()
