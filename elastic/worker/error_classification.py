"""Whose fault an exception is: the Task's or ours ends the run, the machine's only this worker."""

import re
import sys
import traceback
from concurrent.futures.process import BrokenProcessPool

from elastic import errors
from elastic.protocol.worker import WorkerSpec
from elastic.util import descriptors
from elastic.util.credentials import without_credentials
from elastic.worker.blame import is_our_bug
from elastic.worker.mailbox import Mailbox

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")
_STICKY = ("CUDA error", "CUDNN_STATUS_EXECUTION_FAILED", "CUBLAS_STATUS_EXECUTION_FAILED")
_DEVICE_ASSERT = "device-side assert triggered"
"""The whole phrase, since torch's advice under any CUDA error names "device-side assertions"."""
_TRANSPORT = re.compile(
    r"gloo/transport|NCCL ([Ee]rror|timeout|communicator was aborted|Async Error|"
    r"operation timed out|\w+ failed)"
)


def lost_sibling(error: BaseException) -> bool:
    """Whether a collective of torch's failed, which is how a sibling's death reaches user code."""
    return isinstance(error, RuntimeError) and bool(_TRANSPORT.search(str(error)))


def asserted_on_device(error: BaseException) -> bool:
    """Whether a kernel failed an assert. cuBLAS and NCCL report that in other words."""
    torch = sys.modules.get("torch")
    if _DEVICE_ASSERT not in str(error) and torch and torch.cuda.is_initialized():
        try:
            torch.cuda.current_stream().query()
        except RuntimeError as sticky:
            error = sticky
    return _DEVICE_ASSERT in str(error)


def report_failure(mailbox: Mailbox, spec: WorkerSpec, error: BaseException) -> None:
    """Put the error into the status: as `fatal` if it is the machine's, else as `error`."""
    phase, _ = mailbox.phases.read()
    text = without_credentials("".join(traceback.format_exception(error)).rstrip())
    runtime = str(error) if isinstance(error, RuntimeError) else ""
    out_of_memory = isinstance(error, MemoryError) or any(s in runtime for s in _OUT_OF_MEMORY)
    where = f"worker {mailbox.status.worker}, in '{phase}' after step {mailbox.step}"
    if spec.evaluation:
        where = f"worker {mailbox.status.worker}, in '{phase}' of evaluate()"
    lack = ""
    if descriptors.ran_out(error):
        lack = f"\n\nWorker {mailbox.status.worker} failed because {descriptors.shortage()}"
    mailbox.phases.enter("idle")
    if isinstance(error, descriptors.OutOfDescriptors):
        mailbox.update(fatal=str(error))
    elif asserted_on_device(error):
        advice = (
            f"A CUDA kernel failed an assert on {where}. That is nearly always an index out of "
            "range: a label beyond the number of classes, or a token or position beyond an "
            "embedding. The traceback may show a later line. To see the right one, run with "
            "scaling.use_gpu set to false, or with CUDA_LAUNCH_BLOCKING=1."
        )
        mailbox.update(error=("TaskError", f"{text}\n\n{advice}"))
    elif isinstance(error, errors.ElasticError):
        mailbox.update(error=(errors.public_name(error), str(error)))
    elif out_of_memory:
        advice = (
            f"Worker {mailbox.status.worker} ran out of memory in '{phase}'. Lower "
            f"train.micro_batch_size (now {spec.config.train.micro_batch_size}): the global batch "
            "stays the same. If the model itself is too big, see train.offload_optimizer, "
            "mesh.shard and train.deterministic."
        )
        mailbox.update(error=("TaskError", f"{text}\n\n{advice}"))
    elif isinstance(error, BrokenProcessPool):
        mailbox.update(fatal="one of its loader processes died")
    elif any(sign in runtime for sign in _STICKY):
        mailbox.update(fatal=f"its CUDA context is broken:\n{text}")
    elif lack and is_our_bug(error):
        mailbox.update(fatal=descriptors.shortage())
    elif is_our_bug(error):
        message = (
            f"elastic-trainer itself failed on {where}. This is a bug of ours, not of the Task. "
            f"Please report it with this traceback:\n\n{text}"
        )
        mailbox.update(error=("ElasticError", message))
    else:
        mailbox.update(error=("TaskError", f"The Task raised on {where}:\n\n{text}{lack}"))
