"""Shards in whole runs."""

import os

import pytest
import torch

from elastic import ElasticError, Task
from elastic.data.shards import Shards
from elastic.rundir.storage import Folder
from tests.data.shards.samples import files, ids, write
from tests.support.s3 import Trouble, s3_bucket
from tests.support.shaking import assert_survives_shaking

pytestmark = pytest.mark.slow


class Numbers(Task):
    def __init__(self, uri, cache):
        self.uri = uri
        self.cache = cache

    def setup(self, device):
        os.environ["ELASTIC_CACHE_DIR"] = self.cache
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

    def model(self):
        return torch.nn.Linear(1, 1)

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), 0.01)

    def dataset(self):
        return Shards(self.uri, ["id"], cache_gb=1e-4, lanes=4, window=2)[10:]

    def eval_dataset(self):
        return Shards(self.uri, ["id"], cache_gb=1e-4)[:10]

    def loss(self, model, batch):
        numbers = batch["id"].float()[:, None] / 100
        return (model(numbers) - numbers.sin()).square().mean()


@pytest.mark.parametrize(("kind", "loader_workers"), [("parquet", 2), ("jsonl.gz", 0)])
def test_a_shaken_run_from_a_store_that_drops_requests(fit, tmp_path, kind, loader_workers):
    trouble = Trouble(drop=0.02, throttle=0.02)
    with s3_bucket(trouble) as uri:
        for name, data in files(kind, [3] * 33):
            Folder.at(trouble.direct).write(name, data)
        task = Numbers(uri, str(tmp_path / "cache"))
        result = assert_survives_shaking(fit, task, train={"loader_workers": loader_workers})
    assert result.metrics["epoch"] == 1 and trouble.faults
    assert list(tmp_path.glob(".shard-indexes/*"))


def test_a_ray_data_pipeline_that_is_written_once(ray_cluster, folder):
    import ray.data

    pipeline = ray.data.range(20_000, override_num_blocks=8).map(lambda row: row | {"x": "x" * 99})
    pipeline.write_parquet(str(folder), row_group_size=500)
    shards = Shards(folder)
    assert sorted(ids(shards)) == list(range(20_000))
    assert shards[0].keys() == {"id", "x"}
    assert max(shards._files.blocks().manifest.sizes) < 100_000


def test_a_resume_refuses_another_layout_and_shows_the_old_one(fit, folder, tmp_path):
    class Windowed(Numbers):
        def dataset(self):
            return Shards(self.uri, ["id"], lanes=4, window=self.window)

    task = Windowed(str(write(folder, "jsonl.gz", [3] * 33)), str(tmp_path / "cache"))
    task.window = 2
    fit(task, run={"name": "a"}, train={"steps": 2})
    task.window = 3
    with pytest.raises(ElasticError, match="33 blocks with lanes=4 and window=2"):
        fit(task, run={"name": "a"}, train={"steps": 4})
