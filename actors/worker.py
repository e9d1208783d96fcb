"""The worker's actor."""

import os

import ray

from elastic.membership.messages import Order
from elastic.worker.messages import Job, Receipt, Report, Requests
from elastic.worker.worker import Worker

KEEP_GPUS_VISIBLE = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
"""NVLink needs to see the node's other GPUs, and a late joiner's is not known in advance."""


def gpu_index(assigned: int | str, visible: str | None) -> int:
    """Ray names a GPU as CUDA_VISIBLE_DEVICES does; torch counts the entries of that list."""
    names = [name.strip() for name in visible.split(",")] if visible else []
    return names.index(str(assigned)) if names else int(assigned)


class ElasticWorker:
    def __init__(self, number: int, job: Job) -> None:
        gpu = None
        if job.use_gpu:
            gpu = gpu_index(ray.get_gpu_ids()[0], os.environ.get("CUDA_VISIBLE_DEVICES"))
        node = ray.get_runtime_context().get_node_id()
        self._worker = Worker(number, job, node, ray.util.get_node_ip_address(), gpu)

    def poll(self, receipt: Receipt) -> Report:
        return self._worker.poll(receipt)

    # On a thread of its own, since a poll is always waiting.
    @ray.method(concurrency_group="orders")
    def tell(self, message: Order | Requests) -> None:
        self._worker.tell(message)
