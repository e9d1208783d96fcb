"""`scaling.gpus_per_worker`, on a Ray that is told that it has a GPU."""

import pytest
import ray
import torch

from elastic import ClusterError, ConfigError, ElasticTrainer
from elastic.ray_backend.connect import embedded_ray
from elastic.ray_backend.placement import capacity
from tests.support.tasks import Regression


@pytest.mark.parametrize(
    ("gpus", "each", "workers"),
    [(2, 1, 2), (2, 0.6, 2), (1, 1 / 3, 3), (1.5, 0.25, 6), (0, 0.5, 0)],
)
def test_a_workers_part_lies_on_one_gpu(gpus, each, workers):
    assert capacity({"CPU": 64, "GPU": gpus}, {"CPU": 1, "GPU": each}) == workers


@pytest.mark.parametrize("amount", [0, 2, -0.5])
def test_a_worker_takes_at_most_one_gpu(configure, amount):
    with pytest.raises(ConfigError, match=r"gpus_per_worker must be at least 0.01 and at most 1"):
        ElasticTrainer(Regression(), configure(scaling={"gpus_per_worker": amount}))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that finds no GPU")
@pytest.mark.slow
def test_ray_starts_workers_on_parts_of_a_gpu(configure):
    @ray.remote(num_cpus=0, num_gpus=0.5)
    class Neighbour:
        def ready(self):
            return True

    with embedded_ray(4, num_gpus=1):
        with pytest.raises(ClusterError, match=r"cannot hold 3 workers.*GPU: 0.5"):
            ElasticTrainer(Regression(), configure(3, scaling={"gpus_per_worker": 0.5})).fit()
        neighbour = Neighbour.remote()
        assert ray.get(neighbour.ready.remote())
        with pytest.raises(ClusterError, match=r"Ray gave a worker .* a GPU, but torch"):
            ElasticTrainer(Regression(), configure(scaling={"gpus_per_worker": 0.5})).fit()
