"""Each kind of source through a whole run: 18 rows, in steps of 4, 4, 4, 4 and 2."""

import threading
from dataclasses import dataclass
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from elastic import ElasticError, ElasticTrainer, Loss, Task, TaskError
from elastic.data import read_table
from elastic.data.datasets import as_indexable, opening_data
from tests.support.faults import kill, resize

TRAIN = {"epochs": 2, "global_batch_size": 4, "micro_batch_size": 1, "eval_every_steps": 2}


@dataclass
class Rows(Task):
    folder: str

    def model(self):
        return torch.nn.Linear(1, 1)

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.001)

    def dataset(self):
        return read_table(self.folder)

    def eval_dataset(self):
        return [{"n": 0}]

    def loss(self, model, batch):
        value = model(batch["n"].float()[:, None]).square().mean()
        return Loss(value, metrics={"bit": (2.0 ** batch["n"].double()).mean()})


class HuggingFaceRows(Rows):
    def dataset(self):
        import datasets

        return datasets.Dataset(pq.read_table(self.folder)).shuffle(seed=0)


class RayRows(Rows):
    def dataset(self):
        import ray.data

        return ray.data.range(18, override_num_blocks=2).map(lambda row: {"n": row["id"]})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "rows").mkdir()
    for index, rows in enumerate([range(1), range(0), range(1, 18)]):
        pq.write_table(pa.table({"n": pa.array(rows, "int64")}), tmp_path / f"rows/{index}.parquet")
    return str(tmp_path / "rows")


def assert_once_an_epoch(result):
    # Eighteen powers of two add up to 2**18 - 1 only if they all differ.
    means = result.history["bit"].to_pylist()
    sums = [round(mean * size) for mean, size in zip(means, [4, 4, 4, 4, 2] * 2, strict=True)]
    assert [sum(sums[:5]), sum(sums[5:])] == [2**18 - 1] * 2


@pytest.mark.parametrize("loader_workers", [0, 1])
def test_parquet_files_of_1_0_and_17_rows_while_workers_leave(fit, folder, loader_workers):
    script = {2: [resize(3), resize(2)], 6: kill(0)}
    result = fit(Rows(folder), (1, 3), script, train=TRAIN | {"loader_workers": loader_workers})
    assert result.history["workers"][2].as_py() == 2
    assert_once_an_epoch(result)


def test_a_hugging_face_dataset_while_a_worker_leaves(fit, folder):
    result = fit(HuggingFaceRows(folder), (1, 2), {2: [resize(2), resize(1)]}, train=TRAIN)
    assert result.metrics["workers"] == 1
    assert_once_an_epoch(result)


def test_a_resume_on_changed_rows_is_refused(fit, folder):
    fit(Rows(folder), run={"name": "same"}, train=TRAIN | {"epochs": 1})
    pq.write_table(pa.table({"n": [5]}), f"{folder}/0.parquet")
    with pytest.raises(
        ElasticError, match=r"Cannot resume .*: dataset\(\) was 18 samples, content"
    ):
        fit(Rows(folder), run={"name": "same"}, train=TRAIN)


@pytest.mark.usefixtures("ray_cluster")
class TestRayData:
    @pytest.mark.slow
    def test_while_the_workers_hold_every_cpu(self, configure, folder):
        import ray

        config = configure(2, train=TRAIN)
        config["scaling"]["cpus_per_worker"] = ray.cluster_resources()["CPU"] // 2
        assert_once_an_epoch(ElasticTrainer(RayRows(folder), config).fit())

    def test_tasks_reserve_no_cpu_while_data_is_opened_and_only_then(self):
        import ray

        reserved = ray.remote(lambda: ray.get_runtime_context().get_assigned_resources())
        with opening_data():
            inside = reserved.remote()
        assert [held.get("CPU") for held in ray.get([inside, reserved.remote()])] == [None, 1]

    def test_the_fingerprint_follows_the_order_and_a_run_converts_once(self, folder):
        import ray.data

        def rows(*blocks):
            return ray.data.from_numpy(
                [np.full((len(b), 2, 2), [[[n]] for n in b]) for b in blocks]
            )

        table = as_indexable(rows([0, 1], [2]), "dataset", run_id="one")
        assert [row["data"].tolist() for row in table] == [[[n, n], [n, n]] for n in range(3)]
        same, other = (as_indexable(rows(order), "dataset") for order in ([0, 1, 2], [0, 2, 1]))
        assert same.elastic_fingerprint == table.elastic_fingerprint != other.elastic_fingerprint
        # The node has this run's rows already, so a pipeline that would fail is not even run.
        assert len(as_indexable(rows([7]).map(lambda row: 1 / 0), "dataset", run_id="one")) == 3


def test_a_ray_data_pipeline_that_cannot_run_is_not_waited_for(folder, monkeypatch):
    from elastic.ray_backend import ray_data

    stuck, over = Mock(), threading.Event()
    stuck.iter_batches = lambda **_: over.wait(60) and []
    monkeypatch.setattr(ray_data, "STALL_TIMEOUT_S", 0.1)
    monkeypatch.setattr("ray.available_resources", dict)
    with pytest.raises(TaskError, match="write_parquet"):
        ray_data.convert(stuck, "Task.dataset()", None)
    over.set()
