"""Whose fault an exception is: the user's ends the run, the machine's costs this process."""

import traceback
from concurrent.futures.process import BrokenProcessPool

from elastic.credentials import without_credentials
from elastic.errors import ElasticError
from elastic.worker.desk import Desk
from elastic.worker.messages import Job

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")
_STICKY = ("CUDA error", "CUDNN_STATUS_EXECUTION_FAILED", "CUBLAS_STATUS_EXECUTION_FAILED")
_TRANSPORT = (
    "gloo/transport",
    "NCCL communicator was aborted",
    "NCCL error",
    "NCCL Error",
    "NCCL timeout",
)


def lost_sibling(error: BaseException) -> bool:
    """A sibling's death surfaces in torch's own collectives, inside the user's code."""
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _TRANSPORT)


def report_failure(desk: Desk, job: Job, error: BaseException) -> None:
    phase, _ = desk.pulse.read()
    text = without_credentials("".join(traceback.format_exception(error)).rstrip())
    runtime = str(error) if isinstance(error, RuntimeError) else ""
    out_of_memory = isinstance(error, MemoryError) or any(s in runtime for s in _OUT_OF_MEMORY)
    desk.pulse.enter("idle")
    if isinstance(error, ElasticError):
        desk.update(error=(type(error).__name__, str(error)))
    elif out_of_memory:
        advice = (
            f"Worker {desk.status.worker} ran out of memory in '{phase}'. Lower "
            f"train.micro_batch_size (now {job.config.train.micro_batch_size}): the global batch "
            "stays the same. If the model itself is too big, see train.offload_optimizer, "
            "mesh.shard and train.deterministic."
        )
        desk.update(error=("TaskError", f"{text}\n\n{advice}"))
    elif isinstance(error, BrokenProcessPool):
        desk.update(fatal="one of its loader processes died")
    elif any(sign in runtime for sign in _STICKY):
        desk.update(fatal=f"its CUDA context is broken:\n{text}")
    else:
        where = f"worker {desk.status.worker}, in '{phase}' after step {desk.step}"
        desk.update(error=("TaskError", f"The Task raised on {where}:\n\n{text}"))
