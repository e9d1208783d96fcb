"""What the fork server imports once, so that no worker has to."""

import gc

import pytest  # noqa: F401
import ray.cloudpickle  # noqa: F401
import torch._dynamo
import torch.distributed.tensor.parallel  # noqa: F401

import elastic.step.sharding
import elastic.worker.lifecycle  # noqa: F401
import tests.support.local  # noqa: F401

gc.freeze()
