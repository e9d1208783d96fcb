import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch import nn

from elastic import CheckpointError, ConfigError, ElasticTrainer, Loss, Task, TaskError
from elastic.cli import main
from tests.support.tasks import Tokens

LOCAL = {"train": {"steps": 2}, "run": {"local": True}}


class Saving(nn.Linear):
    def save_pretrained(self, folder):
        (Path(folder) / "parts").mkdir()
        (Path(folder) / "parts/weight.json").write_text(json.dumps(self.weight.tolist()))


class Adapted(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.base = Saving(width, 1).requires_grad_(False)
        self.delta = nn.Parameter(torch.zeros(1, width))

    def forward(self, x):
        return self.base(x) + x @ self.delta.T

    def save_pretrained(self, folder):
        (Path(folder) / "delta.json").write_text(json.dumps(self.delta.tolist()))

    def merge_and_unload(self):
        self.base.weight += self.delta.detach()
        return self.base


class Line(Task):
    def __init__(self, width=3, adapted=False):
        self.width = width
        self.adapted = adapted

    def model(self):
        return Adapted(self.width) if self.adapted else Saving(self.width, 1)

    def optimizer(self, model):
        return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)

    def dataset(self):
        return torch.randn(64, self.width)

    def loss(self, model, batch):
        return (model(batch) - batch[:, :1]).square().mean()


class Labelled(Line):
    def setup(self, device):
        self.label = f"{self.width} wide"

    def export_model(self, model, folder):
        super().export_model(model, folder)
        (Path(folder) / "label.txt").write_text(self.label)


class Tagger(Line):
    def setup(self, device):
        self.labels = " ".join(set("abcdefghijklmnop"))

    def eval_dataset(self):
        return self.dataset()

    def eval_metrics(self, outputs):
        return {"labels": self.labels}

    def export_model(self, model, folder):
        if self.width == 1:
            raise ConfigError("Too narrow")
        if self.width == 2:
            raise KeyError("colour")
        (Path(folder) / "labels.txt").write_text(self.labels)


def written(folder, name="parts/weight.json"):
    return torch.tensor(json.loads((folder / name).read_text()))


def rewrite_task(result, section):
    file = Path(result.path) / "config.yaml"
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | {"task": section}))


def test_a_sharded_run_becomes_one_file_with_every_key(fit, tmp_path, capsys):
    result = fit(Tokens(), 2, mesh={"shard": 2}, train={"steps": 2, "micro_batch_size": 5})
    assert main(["export", result.path, str(tmp_path / "out")]) == 0
    (file,) = (tmp_path / "out").iterdir()
    assert capsys.readouterr() == (f"{file}\n", "")
    torch.testing.assert_close(load_file(file), result.state_dict(), rtol=0, atol=0)
    Tokens().model().load_state_dict(load_file(file))
    result.export(tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == file.read_bytes()
    assert main(["export", result.path, str(tmp_path / "merged"), "--merge"]) == 2
    assert "no adapter" in capsys.readouterr().err


def test_nothing_is_overwritten_and_a_wrong_run_is_named(tmp_path, capsys):
    (tmp_path / "mine.txt").write_text("keep")
    assert main(["export", "runs/any", str(tmp_path)]) == 2
    assert "new or empty" in capsys.readouterr().err
    assert main(["export", str(tmp_path / "absent"), str(tmp_path / "out")]) == 1
    assert "absent is no checkpoint" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_a_task_writes_its_own_format(fit, tmp_path):
    result = fit(Labelled(5), **LOCAL)
    assert main(["export", result.path, str(tmp_path / "command")]) == 0
    result.export(tmp_path / "python")
    for out in (tmp_path / "command", tmp_path / "python"):
        assert torch.equal(written(out), result.state_dict()["weight"])
        assert (out / "label.txt").read_text() == "5 wide"
    with pytest.raises(ConfigError, match="no adapter"):
        result.export(tmp_path / "merged", merge=True)
    with pytest.raises(ConfigError, match="new or empty"):
        result.export(tmp_path / "python")


def test_an_adapter_is_merged_into_the_base_that_it_was_trained_on(fit, tmp_path, capsys):
    result = fit(Line(adapted=True), checkpoint={"exclude": ["base.*"]}, **LOCAL)
    weights = result.state_dict()
    assert weights["delta"].any()
    best = Path(result.path) / "best"
    shutil.copytree(Path(result.path) / "checkpoints", best / "checkpoints")
    assert main(["export", str(best), str(tmp_path / "adapter")]) == 0
    assert torch.equal(written(tmp_path / "adapter", "delta.json"), weights["delta"])
    assert main(["export", result.path, str(tmp_path / "merged"), "--merge"]) == 0
    assert torch.equal(written(tmp_path / "merged"), weights["base.weight"] + weights["delta"])

    assert main(["export", result.path, str(tmp_path / "other"), "task.width=4"]) == 2
    assert "other values" in capsys.readouterr().err
    result._task.width = 4
    with pytest.raises(CheckpointError, match="other values"):
        result.export(tmp_path / "other")
    assert not list((tmp_path / "other").iterdir())


def test_a_task_that_cannot_be_built_again_gives_its_bare_weights(fit, tmp_path, capsys):
    class Local(Line):
        pass

    result = fit(Local(4), **LOCAL)
    assert main(["export", result.path, str(tmp_path / "bare")]) == 0
    assert "task._target_=" in capsys.readouterr().err
    bare = load_file(tmp_path / "bare/model.safetensors")
    torch.testing.assert_close(bare, result.state_dict(), rtol=0, atol=0)
    named = f"task._target_={__name__}.Line"
    assert main(["export", result.path, str(tmp_path / "named"), named]) == 0
    assert torch.equal(written(tmp_path / "named"), bare["weight"])
    assert main(["export", result.path, str(tmp_path / "other"), named, "task.adapted=true"]) == 2
    assert "do not fit" in capsys.readouterr().err


def test_code_that_a_run_brings_along_needs_trust(fit, tmp_path, capsys, monkeypatch):
    result = fit(Line(), **LOCAL)
    run = Path(result.path)
    ran = tmp_path / "ran"
    (run / "brought.py").write_text(f"open({str(ran)!r}, 'w').close()\nfrom {__name__} import Line")
    monkeypatch.chdir(run)
    monkeypatch.setattr("sys.path", list(sys.path))
    for number, section in enumerate(
        [
            {"_target_": "os.mkdir", "path": str(ran)},
            {"_target_": f"{__name__}.Line", "trust_remote_code": True},
            {"_target_": "brought.Line"},
        ]
    ):
        rewrite_task(result, section)
        assert main(["export", ".", str(tmp_path / str(number))]) == 0
        assert "--trust-code" in capsys.readouterr().err
        assert (tmp_path / str(number) / "model.safetensors").exists()
        assert not ran.exists()
    assert main(["export", ".", str(tmp_path / "trusted"), "--trust-code"]) == 0
    assert torch.equal(written(tmp_path / "trusted"), result.state_dict()["weight"])


@pytest.mark.parametrize("way", ["method", pytest.param("command", marks=pytest.mark.slow)])
def test_labels_from_a_set_are_exported_in_the_workers_order(way, fit, tmp_path):
    result = fit(Tagger(), 1, train={"steps": 2})
    if way == "method":
        result.export(tmp_path / "out")
    else:
        command = [sys.executable, "-m", "elastic", "export", result.path, tmp_path / "out"]
        variables = os.environ | {"PYTHONHASHSEED": "5"}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=100)
        assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "out/labels.txt").read_text() == result.metrics["eval_labels"]


@pytest.mark.slow
def test_an_export_in_another_process_raises_its_error(fit, tmp_path):
    with pytest.raises(ConfigError, match="Too narrow"):
        fit(Tagger(1), 1, train={"steps": 2}).export(tmp_path / "out")
    with pytest.raises(TaskError, match="KeyError: 'colour'"):
        fit(Tagger(2), 1, train={"steps": 2}).export(tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


class Ordered(Line):
    def model(self):
        model = Adapted(self.width)
        model.base.weight.copy_(torch.tensor([ord(each) / 100 for each in set("abcdefghijkl")]))
        return model

    def loss(self, model, batch):
        seen = {f"w{index}": each for index, each in enumerate(model.base.weight[0])}
        return Loss(super().loss(model, batch), metrics=seen)


@pytest.mark.slow
def test_weights_that_were_left_out_are_rebuilt_in_the_workers_order(fit, monkeypatch, tmp_path):
    result = fit(Ordered(12), 1, train={"steps": 1}, checkpoint={"exclude": ["base.*"]})
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])  # scripts add Path objects
    trained = [result.metrics[f"w{index}"] for index in range(12)]
    assert result.state_dict()["base.weight"][0].tolist() == pytest.approx(trained)


class Shared(Tagger):
    def __init__(self, rows):
        super().__init__()
        self._rows = rows

    def dataset(self):
        import ray

        return ray.get(self._rows)


@pytest.mark.slow
def test_a_task_that_holds_a_ray_object_is_exported(ray_cluster, configure, tmp_path):
    import ray

    task = Shared(ray.put(torch.randn(64, 3)))
    result = ElasticTrainer(task, configure(1, train={"steps": 2})).fit()
    result.export(tmp_path / "out")
    assert (tmp_path / "out/labels.txt").read_text() == result.metrics["eval_labels"]
