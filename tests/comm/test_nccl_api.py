"""What the NCCL path uses of torch exists. This needs a CUDA build, but no GPU."""

import mmap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from elastic.comm import nccl

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a CUDA build of torch")


def test_the_options_make_a_non_blocking_group():
    options = nccl.options(12)
    assert (options.config.blocking, options._timeout.total_seconds()) == (0, 12)


@pytest.mark.parametrize(
    "method",
    "abort allreduce eager_connect_single_device get_error recv send _start_coalescing "  # noqa: SIM905
    "_end_coalescing _set_default_timeout "
    "_get_sequence_number_for_group".split(),
)
def test_the_backend_has(method):
    assert callable(getattr(dist.ProcessGroupNCCL, method))


def test_a_healthy_group_is_called_success():
    assert torch._C._distributed_c10d.ErrorType.SUCCESS.name == "SUCCESS"


@pytest.mark.parametrize("name", [*nccl.SETTINGS, "TORCH_NCCL_NONBLOCKING_TIMEOUT"])
def test_torch_reads_the_setting(name):
    def mentions(library):
        with open(Path(torch.__file__).parent / "lib" / library, "rb") as file:
            return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).find(name.encode()) >= 0

    assert mentions("libtorch_cuda.so") or mentions("libtorch_cpu.so")
