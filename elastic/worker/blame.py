"""Telling an exception that the Task has caused from a bug of this package, by its traceback."""

import pickle
import re
import sys
import traceback

from elastic.task import JointTask

_PLUMBING = ("numpy", "pyarrow", "safetensors", "xxhash", "psutil", "fsspec", "torch.distributed")
"""Libraries that this package calls for its own ends. Their frames say nothing either way."""
_ON_A_MESH = ("torch.distributed.fsdp", "torch.distributed.tensor")
_TASK_CODE = ("elastic.adapters", "elastic.recipes", "elastic.tables", "elastic.task")
_READERS = (
    "elastic.data.source",
    "elastic.data.datasets",
    "elastic.data.batches",
    "elastic.data.loader",
    "elastic.data.iterables",
    "elastic.data.copies",
    "elastic.data.digest",
    "elastic.data.eval_sets",
    "elastic.data.opener",
    "elastic.data.packed",
    "elastic.data.planned",
    "elastic.data.read_ahead",
    "elastic.data.records",
    "elastic.data.spooled",
    "elastic.ray_backend.ray_data",
    "elastic.step.loss_stats",
    "elastic.step.loss_weight",
    "elastic.step.evaluate",
    "elastic.step.eval_outputs",
    "elastic.step.joint",
    "elastic.step.schedule_checks",
    "elastic.step.sums",
    "elastic.step.task_checks",
)
"""They index and convert whatever the Task returns, which may fail without a frame of its own."""
_TENSOR_WORK = (
    "elastic.step",
    "elastic.state",
    "elastic.worker.build",
    "elastic.worker.materialize",
)
_WRONG_CALL = re.compile(r"([\w.<>]+)\(\) (takes|missing|got) ")


def is_our_bug(error: BaseException) -> bool:
    """False if the Task's code, or its model, optimizer or data, may have caused the error."""
    modules = [f.f_globals.get("__name__", "") for f, _ in traceback.walk_tb(error.__traceback__)]
    telling = [name for name in modules if not _is_neutral(name)]
    if any(
        _within(name, _TASK_CODE) or not _within(name, ("elastic", "torch")) for name in telling
    ):
        return False
    if not telling or _within(innermost := telling[-1], ("torch", *_READERS)):
        return False  # as in backward, an optimizer's step or default_collate
    if isinstance(error, TypeError) and (call := _WRONG_CALL.match(str(error))):
        return not _is_called_on_the_tasks_behalf(call[1].rpartition(".")[2])
    if isinstance(error, pickle.PickleError) or "pickle" in str(error):
        return False
    # torch's kernels raise it, without a frame, for a dtype or a layout that they do not take.
    return not (isinstance(error, RuntimeError) and _within(innermost, _TENSOR_WORK))


def _is_called_on_the_tasks_behalf(function: str) -> bool:
    """Whether it is a method of a Task, or of what a Task makes."""
    theirs = ("step", "zero_grad", "state_dict", "load_state_dict", "train", "eval", "<lambda>")
    return function in theirs or (hasattr(JointTask, function) and not function.startswith("_"))


def _is_neutral(module: str) -> bool:
    if _within(module, _PLUMBING):
        return not _within(module, _ON_A_MESH)
    # A module of the user's may have the name of one in the standard library, but not its folder.
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or sys.base_prefix
    return package in sys.stdlib_module_names and file.startswith(sys.base_prefix)


def _within(module: str, packages: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)
