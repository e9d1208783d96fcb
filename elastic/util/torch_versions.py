"""All that differs between the supported releases of torch.

`dist.ProcessGroupNCCL` is one of two implementations: since 2.15 the default is a rewrite. Groups
are rebuilt on both, and the rewrite's `reconfigure` is not used. It is experimental, it keeps one
store for life while ours moves with the members, and it leaves a call in progress as exposed to the
abort as a new group does.
"""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

from elastic.util.private_names import if_still_there

NEWEST_TESTED = "2.16"


def untested_version(version: str = torch.__version__) -> str:
    """A warning for a torch that is newer than the newest tested one, or else ""."""
    if TorchVersion(".".join(version.split(".")[:2])) <= NEWEST_TESTED:
        return ""
    return (
        f"torch {version} is newer than {NEWEST_TESTED}, the newest that elastic-trainer was "
        f"tested with. If training or a recovery fails, try torch {NEWEST_TESTED}"
    )


def set_timeout(backend: Any, seconds: float) -> None:
    """Set the timeout of a Gloo or NCCL backend's later calls."""
    setter = getattr(backend, "set_timeout", None) or backend._set_default_timeout
    setter(timedelta(seconds=seconds))


def all_gather(output: torch.Tensor, part: torch.Tensor, group: Any) -> None:
    """`all_gather_into_tensor`, which torch 2.13 deprecated for `all_gather_single`."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(output, part, group=group)


def policy_of(unit: Any) -> Any:
    """A sharded module's `MixedPrecisionPolicy`."""
    with if_still_there("torch", "A mesh gathers its parameters in float32."):
        return unit._get_fsdp_state()._mp_policy
    return None
