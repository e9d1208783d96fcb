"""What workers read from a bucket, counted at a proxy, and the files that a run leaves."""

import os
import pickle
import stat
from pathlib import Path

import pytest
import torch
from safetensors.torch import save
from torch import nn

from elastic import CheckpointError, KeepBest, load_weights
from elastic.cli import main
from elastic.config import load_config
from elastic.rundir import checkpoints
from elastic.rundir.pinning import pin_init_from
from elastic.rundir.storage import Folder
from elastic.state.loading import initialize
from elastic.state.tensor_files import mapped_tensors, write_file
from elastic.state.tensor_ranges import open_regions
from tests.support.local import LocalTrainer
from tests.support.s3 import Trouble, s3_bucket
from tests.support.tasks import Regression


class Wide(Regression):
    def model(self):
        return nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 512), nn.Linear(512, 1))

    def scheduler(self, optimizer):
        return None


@pytest.fixture
def trouble():
    return Trouble()


@pytest.fixture
def uri(trouble):
    with s3_bucket(trouble) as uri:
        yield uri


def times_read(trouble, checkpoint):
    """How often the checkpoint's tensor files went through the proxy, in all."""
    files = checkpoints.tensor_files(checkpoint, ("model", "training"))
    keys = [f"{checkpoint.path.removeprefix('bucket/')}/{name}" for name in files]
    size = sum(checkpoint.filesystem.get_file_info(f"bucket/{key}").size for key in keys)
    return sum(trouble.sent["GET", key] for key in keys) / size


@pytest.mark.parametrize("first_shards", [1, 2])
def test_the_workers_of_a_replica_together_read_a_checkpoint_once(fit, uri, trouble, first_shards):
    def train(shards, steps, **run):
        sizes = {"steps": steps, "micro_batch_size": 5}
        return fit(Wide(), shards, mesh={"shard": shards}, train=sizes, run=run)

    saved = train(first_shards, 1, name="run", storage_path=uri).state_dict()
    home = Folder.at(uri) / "run" / "checkpoints"
    (name,) = home.names()
    trouble.reset_counts()
    frozen = {"steps": 2, "micro_batch_size": 5, "lr_scale": 1e-30}
    resumed = fit(
        Wide(), 2, mesh={"shard": 2}, train=frozen, run={"name": "run", "storage_path": uri}
    )
    assert 2 <= times_read(trouble, home / name) < 2.1  # one is the driver's verification
    torch.testing.assert_close(resumed.state_dict(), saved, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128])
def test_only_the_rows_of_a_region_are_fetched(uri, trouble, dtype):
    folder = Folder.at(uri)
    shard = torch.randn(400, 300).to(dtype)
    parts = '{"w": {"shape": [800, 600], "offset": [400, 300]}}'
    with folder.writing("a") as path:
        write_file({"w": shard}, path, {"parts": parts})
    for rows, columns, expected in [
        (slice(300, 500), slice(0, 600), slice(0, 100)),
        (slice(700, 800), slice(300, 600), slice(300, 400)),
        (slice(0, 800), slice(0, 300), slice(0, 0)),
        (slice(0, 400), slice(0, 600), slice(0, 0)),
    ]:
        trouble.reset_counts()
        with open_regions(folder, "a", {"w": (rows, columns)}.get) as file:
            assert torch.equal(dict(mapped_tensors(file))["w"][expected], shard[expected])
        assert 0 < trouble.sent["GET", "runs/a"] - shard[expected].nbytes < 300  # the header


@pytest.mark.parametrize("content", [b"", b"\xff" * 100, save({"w": torch.ones(9)})[:-1]], ids=len)
def test_a_damaged_file_in_a_bucket_is_named(uri, content):
    Folder.at(uri).write("w.safetensors", content)
    with pytest.raises(CheckpointError, match="Cannot read s3://bucket/runs"):
        load_weights(uri.replace("?", "/w.safetensors?"))


def store(run, step):
    """A checkpoint of one Linear, all of whose weights are `step`."""
    checkpoint = run / "checkpoints" / f"step-{step:08d}-gen-1-{step}"
    files = {
        "model.safetensors": save({"weight": torch.full((64, 64), float(step))}),
        "state.json": b'{"model": {"dict": [["weight", {"tensor": "model/weight"}]]}}',
    }
    for name, data in files.items():
        checkpoint.write(name, data)
    sums = {name: checkpoints.checksum([data]) for name, data in files.items()}
    checkpoints.write_manifest(checkpoint, {"files": sums})
    return checkpoint


def test_a_pinned_init_from_is_the_verified_checkpoint_and_is_read_once(uri, trouble, configure):
    def pinned(location):
        config = load_config(configure(run={"init_from": location}))
        sent = pickle.loads(pickle.dumps(pin_init_from(config)))
        assert sent == config
        return sent.run.init_from

    def loaded(location):
        trouble.reset_counts()
        model = nn.Linear(64, 64, bias=False)
        initialize(model, location)
        return model.weight.unique().item()

    run = Folder.at(uri)
    first = store(run, 1)
    of_run = pinned(uri)
    of_checkpoint = pinned(uri.replace("?", f"/checkpoints/{first.name}?"))
    second = store(run, 2)
    assert (loaded(of_run), times_read(trouble, first)) == (1, 1)
    assert (loaded(of_checkpoint), times_read(trouble, first)) == (1, 1)
    assert (loaded(uri), times_read(trouble, second)) == (2, 2)
    first.parent.delete(first.name)
    assert (loaded(of_run), times_read(trouble, second)) == (2, 2)


def test_the_best_is_kept_where_the_store_refuses_to_copy(configure, uri, trouble):
    trouble.rule = lambda request: "invalid" if "x-amz-copy-source" in request.headers else None
    config = configure(run={"name": "run", "storage_path": uri}, train={"steps": 1})
    result = LocalTrainer(Regression(), config, [KeepBest()]).fit()
    assert trouble.faults["invalid"]
    best = load_weights(uri.replace("?", "/run/best?"))
    torch.testing.assert_close(best, result.state_dict(), rtol=0, atol=0)


def test_checkpoints_and_exports_have_the_umasks_mode(fit, tmp_path):
    before = os.umask(0o027)
    try:
        result = fit(Regression(), train={"steps": 1}, run={"local": True})
        assert main(["export", result.path, str(tmp_path / "out")]) == 0
    finally:
        os.umask(before)
    files = [*Path(result.path).glob("checkpoints/*/*"), *(tmp_path / "out").iterdir()]
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o640] * 5
