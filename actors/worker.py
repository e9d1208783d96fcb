"""The worker's actor."""

import os

import ray

from elastic.protocol.membership import Assignment
from elastic.protocol.pings import Ping
from elastic.protocol.worker import Heartbeat, Receipt, Requests, WorkerSpec
from elastic.ray_backend.worker_lease import WorkerLease
from elastic.worker.worker import Worker


def gpu_index(assigned: int | str, visible: str | None) -> int:
    """Ray names a GPU as CUDA_VISIBLE_DEVICES does; torch counts the entries of that list."""
    names = [name.strip() for name in visible.split(",")] if visible else []
    return names.index(str(assigned)) if names else int(assigned)


def _coordinator_class() -> type:
    from actors.coordinator import ElasticCoordinator  # too slow to import in every worker

    return ElasticCoordinator


class ElasticWorker:
    def __init__(self, number: int, spec: WorkerSpec) -> None:
        gpu = None
        if spec.use_gpu:
            gpu = gpu_index(ray.get_gpu_ids()[0], os.environ.get("CUDA_VISIBLE_DEVICES"))
        node = ray.get_runtime_context().get_node_id()
        self._worker = Worker(number, spec, node, ray.util.get_node_ip_address(), gpu)
        self._lease = WorkerLease(spec.fit_id, spec.rules, _coordinator_class)

    def poll(self, receipt: Receipt) -> Heartbeat:
        self._lease.renew()
        return self._worker.poll(receipt)

    # This method gets a thread of its own, since a poll is nearly always waiting.
    @ray.method(concurrency_group="tell")
    def tell(self, message: Assignment | Requests | Ping) -> None:
        self._worker.tell(message)
