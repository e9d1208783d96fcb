"""Real actors, on one cluster for the module."""

import argparse
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import ray
import torch
from torch.utils.data import TensorDataset

from actors.worker import gpu_index
from elastic import ClusterError, ConfigError, ElasticTrainer, Loss
from elastic.cli import main
from elastic.ray_backend import internals
from elastic.ray_backend.metrics import RunMetrics
from elastic.rundir.history import read_history
from elastic.rundir.storage import Folder
from elastic.status import RunStatus
from elastic.util import private_names
from tests.support.drivers import actors, leftovers
from tests.support.faults import Script, events, kill, members, resize, settled, until
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Noisy, Regression, Tokens, table

pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    until(lambda: not leftovers(), "the actors to end")
    until(lambda: ray.available_resources().get("CPU") == 6, "the resources to be free")


def test_kills_a_freeze_and_a_dead_coordinator_leave_the_bits_and_the_survivor(
    configure, fit, capfd
):
    pids = []

    def kill_coordinator(trainer):
        (coordinator,) = until(lambda: actors("ElasticCoordinator"))
        coordinator.kill()

    def freeze_youngest(trainer):
        victim = members(trainer)[-1]
        os.kill(victim.pid, signal.SIGSTOP)
        until(lambda: victim.id not in [w.id for w in trainer.status().workers], "the eviction")

    def note(trainer):
        pids.append([worker.pid for worker in members(trainer)])

    script = Script(
        {
            2: [settled(3), note],
            4: resize(2),
            6: [kill_coordinator, kill(0), settled(2)],
            8: freeze_youngest,
            10: note,
        }
    )
    config = configure((1, 3), train=GATED, faults={"silence_timeout_s": 6})
    result = ElasticTrainer(Noisy(), config, [script]).fit()
    assert_same_bits(result, fit(Noisy(), train=GATED))
    assert script.steps == list(range(1, 13))
    assert pids[1][0] == pids[0][1]
    kinds = [event.kind for event in result.events]
    assert [kinds.count(kind) for kind in ("coordinator", "death", "eviction")] == [1, 1, 1]
    assert "A worker died" not in "".join(capfd.readouterr())


@pytest.mark.slow
def test_on_a_full_cluster_a_drained_shard_makes_room_for_its_replacement(
    configure, fit, monkeypatch
):
    # Each worker that is sent to a node is also asked for again, as if that node had been full.
    monkeypatch.setattr("elastic.ray_backend.pool._PATIENCE_S", 0)

    def drain(trainer):
        with pytest.raises(ConfigError, match="only node"):
            trainer.drain(members(trainer)[0].address)
        trainer.drain(0)
        until(lambda: [w.id for w in members(trainer)] == [1, 2], "the replacement")

    half = {"resources_per_worker": {"memory": ray.cluster_resources()["memory"] // 2}}
    sections = {"train": GATED, "mesh": {"shard": 2}}
    config = configure(2, scaling=half, **sections)
    result = ElasticTrainer(Tokens(), config, [Script({4: drain})]).fit()
    assert [event.step for event in events(result, "resume")] == [4]
    assert not events(result, "death")
    assert_same_bits(result, fit(Tokens(), 2, **sections))


@pytest.mark.parametrize(
    ("scaling", "missing"),
    [({"use_gpu": True}, "GPU"), ({"resources_per_worker": {"ssdd": 1}}, "ssdd")],
)
def test_a_resource_that_no_node_has(configure, monkeypatch, scaling, missing):
    if missing in ray.cluster_resources():
        pytest.skip(f"needs a machine without a {missing}")
    config = configure(scaling=scaling, faults={"startup_timeout_s": 7})
    with pytest.raises(ClusterError, match=f"This machine cannot hold.*No node has {missing}"):
        ElasticTrainer(Noisy(), config).fit()
    if missing == "GPU":
        return
    # Any other cluster might yet grow, so the run waits.
    monkeypatch.setattr("elastic.ray_backend.connect.is_embedded", lambda: False)
    script = Script()
    with pytest.raises(ClusterError, match=r"startup_timeout_s.*needs CPU: 1, ssdd: 1.*has CPU: 6"):
        ElasticTrainer(Noisy(), config, [script]).fit()
    (waiting,) = (event for event in script.events if event.kind == "waiting")
    assert "No node has ssdd" in waiting.message


def test_elastic_train_runs_a_task_from_the_current_folder(tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.py").write_text(
        "from elastic.recipes import TextGPT\nclass Mine(TextGPT): ..."
    )
    monkeypatch.chdir(tmp_path)
    # As under the `elastic` script, the current folder is not on the path by itself.
    monkeypatch.setattr(sys, "path", [path for path in sys.path if os.path.isabs(path)])
    config = Path(__file__).parents[2] / "conf/text_gpt.yaml"
    overrides = ["task._target_=mine.Mine", f"task.path={argparse.__file__}", "train.steps=3"]
    assert main(["train", str(config), *overrides, "scaling.max_workers=1", "run.name=first"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"^step 3/3  loss \S+ .*eval_loss", output, re.M)
    assert "\x1b" not in output
    assert Path(output.splitlines()[-1].removeprefix("Report: ")).exists()
    assert len(read_history(Folder.at(tmp_path / "runs/first"))) == 3


class Words(Regression):
    """Numbers its labels in the order of a set."""

    def dataset(self):
        x, _ = table(50).tensors
        numbers = {word: i for i, word in enumerate({f"word {i}" for i in range(50)})}
        return TensorDataset(x, torch.tensor([[numbers[f"word {i}"] / 50] for i in range(50)]))

    def loss(self, model, batch):
        return Loss(super().loss(model, batch), metrics={"hash": hash("word") % 2**20})


def test_workers_and_resumes_share_one_hash_seed_under_any_name(configure, monkeypatch):
    ask = [sys.executable, "-c", "print(hash('word') % 2**20)"]
    expected = int(subprocess.check_output(ask, env={"PYTHONHASHSEED": "7"}))
    # The first step's checkpoint claims a seed that this process does not have.
    monkeypatch.setattr("elastic.driver.local_host.own_hash_seed", lambda: 7)
    first = configure(run={"name": "modèle", "local": True}, train={"steps": 1})
    ElasticTrainer(Words(), first).fit()
    config = configure(2, run={"name": "modèle"}, train={"steps": 4, "eval_every_steps": 2})
    result = ElasticTrainer(Words(), config).fit()
    assert result.history["workers"].to_pylist() == [1, 2, 2, 2]
    assert result.history["hash"].to_pylist()[1:] == pytest.approx([expected] * 3, abs=0.01)
    assert any("samples of dataset() differ" in e.message for e in events(result, "warning"))


def test_metrics_take_any_name_and_their_failure_is_logged_once(monkeypatch, caplog):
    status = RunStatus("training", "", 1, 2, 0.5, 1.0, 1, 1, 0.0, 1.0, ())
    metrics = RunMetrics("modèle")
    metrics.update(status)
    assert "metrics" not in caplog.text
    monkeypatch.setattr("ray.util.metrics.Gauge.set", None)
    for _ in range(2):
        metrics.update(status)
    assert caplog.text.count("metrics of this run") == 1


def test_an_embedded_ray_refuses_a_client_with_another_token():
    ask = "import sys, ray; print(ray._raylet.GcsClient(address=sys.argv[1]).get_all_node_info())"
    command = [sys.executable, "-c", ask, ray.get_runtime_context().gcs_address]
    stranger = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 64}
    done = subprocess.run(
        command, env=os.environ | stranger, capture_output=True, text=True, timeout=120
    )
    assert done.returncode
    assert "token" in done.stderr.lower()


def test_rays_private_parts_are_where_we_expect_them():
    assert internals.draining_nodes() == set()
    assert internals.token_resource()
    assert internals.free_resources().keys() == {ray.get_runtime_context().get_node_id()}
    assert not private_names._warned


def test_a_gpu_is_picked_by_its_place_among_the_visible_ones():
    assert gpu_index(2, None) == 2
    assert gpu_index("5", "4, 5") == 1
    assert gpu_index("GPU-b", "GPU-a,GPU-b") == 1
