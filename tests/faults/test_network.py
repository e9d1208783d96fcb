import os
import shutil
import subprocess
import sys

import pytest

from tests.support.network import FENCE


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ("ip", "nft", "unshare"))),
    reason="needs root, iproute2 and nftables",
)
@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param("network_scenario", id="a cut, a partition that heals and a node's death"),
        pytest.param("silence_scenario", id="a silent node, and what is not taken for one"),
    ],
)
def test_the_bits_hold_through(tmp_path, scenario):
    command = [*FENCE, sys.executable, "-m", f"tests.faults.{scenario}", str(tmp_path)]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=800)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "same bits" in ran.stdout
