"""Calling a function beside the driver, in a process that can reach the driver's Ray objects."""

import os
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from elastic.errors import ClusterError
from elastic.util.hash_seed import VARIABLE
from elastic.util.other_process import outcome_of, unwrapped


def call_as_ray_task(hash_seed: int, call: Callable[[], Any]) -> Any:
    """As `call_under_hash_seed`, on this node and in this working folder."""
    node = ray.get_runtime_context().get_node_id()
    task = ray.remote(max_calls=1)(_call_in).options(
        num_cpus=0,
        max_retries=0,
        runtime_env={"env_vars": {VARIABLE: str(hash_seed)}},
        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
    )
    pending = task.remote(os.getcwd(), call)
    try:
        return unwrapped(ray.get(pending))
    except RayError as error:
        raise ClusterError(f"Ray could not build the run's model again: {error}") from None
    except KeyboardInterrupt:  # only then: cancelling a task as it ends crashes Ray's driver
        ray.cancel(pending, force=True)
        raise


def _call_in(folder: str, call: Callable[[], Any]) -> Any:
    os.chdir(folder)
    return outcome_of(call)
