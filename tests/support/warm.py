"""What the fork server imports once, so that no worker has to."""

import contextlib
import gc
import importlib
import multiprocessing.popen_forkserver  # noqa: F401

import numpy.ctypeslib  # noqa: F401
import pytest  # noqa: F401
import ray.cloudpickle  # noqa: F401
import torch._dynamo
import torch.distributed.tensor.parallel  # noqa: F401

import elastic.step.sharding
import elastic.worker.lifecycle
import elastic.worker.profiling  # noqa: F401
import tests.support.local
import tests.support.reference
import tests.support.tasks  # noqa: F401

# torch and the product import these at first use. Not every torch has both.
for name in ("torch.distributed.tensor.debug", "torch.profiler._cupti_monitor"):
    with contextlib.suppress(ImportError):
        importlib.import_module(name)

gc.freeze()
