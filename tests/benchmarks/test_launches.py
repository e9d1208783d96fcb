"""The step on the meta device, which stands for a GPU: its launches and its waits."""

import pytest

from benchmarks.gpt2 import GPT2, TINY
from benchmarks.launches import ConvNet, ours, plain_loop


@pytest.mark.parametrize(
    "task",
    [GPT2(**TINY), GPT2(**TINY, counts_tokens=True), ConvNet(layers=6)],
    ids=["a number for a weight", "a tensor for a weight", "BatchNorm, a metric and sums"],
)
def test_one_wait_and_about_a_plain_loop_s_launches(task):
    counts = ours(task, micro_batches=4)
    assert counts.waits == {"confirm": 1}
    assert counts.launches["copy to the host"] == 1
    assert counts.launches.total() <= 1.1 * plain_loop(task, micro_batches=4).launches.total()
