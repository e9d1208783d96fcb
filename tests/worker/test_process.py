import platform
import subprocess
import sys

import pytest

FAULTS = """
import resource, sys, threading
from elastic.worker.process import tune_allocator, warm_heap

def train():
    kept = warm_heap(int(sys.argv[1]))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    tensors = [b"1" * (1 << 20) for _ in range(100)]
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

tune_allocator(sharded=False)
threading.Thread(target=train).start()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes only glibc")
def test_a_warm_heap_spares_the_first_step_its_page_faults():
    def faults(weight_bytes):
        command = [sys.executable, "-c", FAULTS, str(weight_bytes)]
        return int(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)

    assert faults(16 << 20) < faults(0) / 4
