import os
import shutil
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ("ip", "nft", "unshare"))),
    reason="needs root, iproute2 and nftables",
)
def test_a_cut_between_two_workers_a_partition_that_heals_and_a_nodes_death(tmp_path):
    # Its own network has no route out, and its process namespace ends all that it started.
    fence = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    scenario = [sys.executable, "-m", "tests.faults.network_scenario", str(tmp_path)]
    ran = subprocess.run([*fence, *scenario], capture_output=True, text=True, timeout=800)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "same bits" in ran.stdout
