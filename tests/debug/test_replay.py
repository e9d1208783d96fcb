import math
import os
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import elastic
from elastic import ConfigError, TaskError
from elastic.cli import main
from elastic.config import load_config
from elastic.data.sampler import Sampler
from elastic.rundir.settings import FILE
from tests.support.faults import Fault, events
from tests.support.reference import plain_loop
from tests.support.shaking import shaken
from tests.support.tasks import Noisy, Regression, Tokens, table

pytestmark = pytest.mark.filterwarnings("error:.*replay")
BAD = 17


def content(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_replays(task, result, steps):
    for step in steps:
        replayed = elastic.replay(task, result.path, step)
        row = result.history.to_pylist()[step - 1]
        assert repr((replayed.loss, replayed.grad_norm)) == repr((row["loss"], row["grad_norm"]))
        assert (replayed.matches, replayed.skipped, replayed.notes) == (True, row["skipped"], [])


def step_of(sample):
    sampler = Sampler(50, 20, 20, shuffle_seed=0)
    return next(step for step in (1, 2, 3) if sample in sampler.samples(step, 0))


def test_every_step_of_a_shaken_run_has_its_bits_and_the_run_is_only_read(fit):
    result = shaken(fit, Noisy(), checkpoint={"every_steps": 5, "keep": 4})
    before = content(result.path)
    assert_replays(Noisy(), result, range(1, 13))
    assert content(result.path) == before
    assert callable(elastic.replay)


class Stretched(Noisy):
    def scheduler(self, optimizer):
        total = self.progress.total_steps
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)


def test_each_step_gets_the_settings_that_it_had_through_resumes_and_a_fork(fit):
    sizes = {"global_batch_size": 20, "micro_batch_size": 4}
    fits = [
        {"steps": 2, "precision": "fp16"},
        {"steps": 4, "precision": "bf16", "clip_norm": 0.1, "clip_norm_type": math.inf},
        {"steps": 7, "micro_batch_size": 2, "lr_scale": 0.5, "skip_steps": [1, 6]},
    ]
    for train in fits:
        source = fit(Stretched(), run={"name": "a"}, train=sizes | train, checkpoint={"keep": 1})
    train = sizes | {"steps": 10, "clip_value": 0.01}
    fork = fit(Stretched(), run={"fork_from": source.path}, train=train, checkpoint={"keep": 1})
    shutil.rmtree(source.path)
    assert_replays(Stretched(), fork, [1, 3, 6, 7, 10])  # with no checkpoint left before them
    left_out = elastic.replay(Stretched(), fork, 6)
    assert left_out.skipped and math.isnan(left_out.loss) and left_out.micro_batches == []
    assert len(elastic.replay(Stretched(), fork, 5).micro_batches) == 10


class Exotic(Noisy):
    def optimizer(self, model):
        import pytorch_optimizer
        import schedulefree

        if self.optimizer_name == "SOAP":
            return pytorch_optimizer.SOAP(model.parameters(), precondition_frequency=2)
        return schedulefree.AdamWScheduleFree(model.parameters())

    def scheduler(self, optimizer):
        return None

    def after_update(self, model):
        model[1].train(self.progress.step < 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SOAP", "schedulefree"])
def test_modes_and_strides_pass_from_one_span_of_settings_to_the_next(fit, name):
    task = Exotic(optimizer_name=name)
    for steps in (5, 9):
        train = {"steps": steps, "micro_batch_size": 4, "eval_every_steps": 2}
        result = fit(task, run={"name": "a"}, train=train, checkpoint={"keep": 1})
    assert_replays(task, result, [9])


@pytest.mark.slow
def test_a_rollback_to_before_the_resume_replaces_the_settings_of_those_steps(fit):
    sections = {"run": {"name": "a"}, "checkpoint": {"every_steps": 2}}
    first = fit(Regression(), train={"steps": 4}, **sections)

    def damage():
        next(Path(first.path).glob("checkpoints/step-00000004-*/state.json")).write_text("")

    faults = [Fault(0, 4, "compute", damage), Fault(0, 5, "compute")]
    result = fit(Regression(faults=faults), train={"steps": 6, "precision": "bf16"}, **sections)
    assert [event.step for event in events(result, "rollback")] == [2]
    assert_replays(Regression(), result, [2, 3, 4, 6])


def test_micro_batches_are_those_of_a_plain_loop(fit, configure):
    train = {"steps": 4, "precision": "fp32"}
    task = Regression()
    replayed = elastic.replay(task, fit(task, train=train), 4)
    model = plain_loop(task, configure(train=train | {"steps": 3})).model
    indices = [index for each in replayed.micro_batches for index in each.indices]
    assert indices == Sampler(50, 20, 20, shuffle_seed=0).samples(4, 0)
    for each in replayed.micro_batches:
        x, y = task.dataset()[each.indices]
        assert torch.equal(each.batch[0], x)
        loss = F.mse_loss(model(x), y)
        norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))
        assert (each.loss, each.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    x, y = replayed.worst.batch
    alone = dict(zip(replayed.worst.indices, (model(x) - y).square()[:, 0].tolist(), strict=True))
    assert replayed.worst.sample_losses == pytest.approx(alone, rel=1e-3)


class Poisoned(Noisy):
    rows, label = 50, 1000.0

    def dataset(self):
        data = super().dataset()
        data.tensors[1][BAD] = float(self.label)
        return data


@pytest.mark.parametrize("label", ["1000", "nan"])
def test_the_command_names_the_sample_also_behind_batchnorm(fit, capsys, label):
    result = fit(Poisoned(label=label), train={"steps": 3, "micro_batch_size": 5})
    assert main(["replay", result.path, str(step_of(BAD))]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].endswith("(the history's bits)")
    micro_batch, sample = (line.split() for line in lines if line.endswith("<- worst"))
    assert str(BAD) in micro_batch[4:]
    assert sample[0] == str(BAD)
    assert main(["replay", result.path, "3", "task.label=1"]) == 0
    assert f"label was '{label}', and is now 1." in capsys.readouterr().out


class Unreadable(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        if index == BAD:
            raise KeyError("no such record")
        return super().__getitem__(index)


class Failing(Regression):
    def dataset(self):
        return Unreadable(*table(50).tensors)


def test_the_step_that_raised_raises_the_tasks_own_error_and_names_the_sample(fit, tmp_path):
    with pytest.raises(TaskError):
        fit(Failing(), run={"name": "a"}, train={"loader_workers": 1})
    with pytest.raises(KeyError, match="no such record") as raised:
        elastic.replay(Failing(), tmp_path / "a", step_of(BAD))
    assert traceback.extract_tb(raised.tb)[-1].name == "__getitem__"
    assert f"[{BAD}] also raise KeyError alone" in raised.value.__notes__[0]
    with pytest.raises(KeyError, match=f"In step {step_of(BAD)}, on the way to step 9"):
        elastic.replay(Failing(), tmp_path / "a", 9)
    assert elastic.replay(Regression(), tmp_path / "a", 9).matches is None


def test_a_live_run_replays_steps_that_it_has_not_stored_yet(fit):
    replays = []

    def look(trainer):
        trainer.checkpoint()
        replays.extend(elastic.replay(Regression(), trainer.path, step) for step in (4, 6))

    result = fit(Regression(), 1, {4: look}, train={"steps": 6, "eval_every_steps": 4})
    assert [each.matches for each in replays] == [True, None]
    assert replays[1].loss == result.metrics["loss"]


def test_a_run_on_a_mesh_replays_up_to_rounding_and_says_so(fit):
    train = {"steps": 4, "micro_batch_size": 5}
    result = fit(Tokens(), 2, mesh={"shard": 2}, train=train, checkpoint={"every_steps": 2})
    with pytest.warns(UserWarning) as warned:
        replayed = elastic.replay(Tokens(), result, 4)
    assert "mesh.shard 2" in str(warned[0].message) and "up to rounding" in replayed.notes[0]
    row = result.metrics
    assert (replayed.loss, replayed.grad_norm) == pytest.approx(
        (row["loss"], row["grad_norm"]), 1e-5
    )


@pytest.mark.slow
def test_weights_that_a_checkpoint_leaves_out_come_from_init_from(fit):
    class Tuned(Regression):
        def model(self):
            model = super().model()
            model[0].requires_grad_(False)
            return model

    run = {"init_from": fit(Regression(), train={"steps": 2}).path}
    result = fit(Tuned(), run=run, checkpoint={"every_steps": 6, "exclude": ["0.*"]})
    assert_replays(Tuned(), result, [3, 8])


def test_a_run_folder_of_format_1_replays(fit, tmp_path):
    released = Path(__file__).parents[1] / "state" / "format-1"
    expected = fit(Regression(), train={"steps": 3}).history["loss"][1].as_py()
    shutil.copytree(released, tmp_path / "a")
    fit(Regression(), run={"name": "a"}, train={"steps": 5, "precision": "bf16"})
    assert load_config(tmp_path / "a" / "config.yaml").train.precision == "bf16"
    for folder in (released, tmp_path / "a"):
        with pytest.MonkeyPatch.context() as patch:  # the folder was written on another machine
            patch.setattr("warnings.warn", lambda *_, **__: None)
            assert elastic.replay(Regression(), folder, 2).loss == expected


def test_a_mismatch_says_where_it_began_and_why(fit):
    result = fit(Regression(lr=0.02), train={"deterministic": False}, checkpoint={"every_steps": 6})
    record = Path(result.path, FILE)
    record.write_text(record.read_text().replace("hardware: ", "hardware: Z80 "))
    with pytest.warns(UserWarning):
        replayed = elastic.replay(Regression(lr=0.5), result, 4)
        shorter = elastic.replay(Regression(rows=40), result, 8)
    assert replayed.matches is False
    for words in ("history at step 2", "lr was 0.02, and is now 0.5", "Z80", "train.deterministic"):
        assert words in " ".join(replayed.notes)
    assert "dataset() had 50 samples, and now has 40" in " ".join(shorter.notes)

    with pytest.raises(ConfigError, match=r"with this Task: parameter 0.weight was float32\[24"):
        elastic.replay(Noisy(), result, 8)
    for step, words in [(0, "from 1"), (2.5, "whole numbers"), (13, "finished at step 12")]:
        with pytest.raises(ConfigError, match=words):
            elastic.replay(Regression(), result, step)
    with pytest.raises(ConfigError, match="no folder of a run"):
        elastic.replay(Regression(), f"{result.path}/checkpoints", 1)


SCRIPT = """
import torch
from elastic import ElasticTrainer
from tests.support.tasks import Regression

class Words(Regression):
    def __init__(self, count):
        self.count, self.last = count, count - 1

    def dataset(self):
        order = [float(word) for word in {str(number) for number in range(self.count)}]
        return [(torch.full((8,), number), torch.ones(1)) for number in order]

if __name__ == "__main__":
    train = {"steps": 2, "global_batch_size": 4, "micro_batch_size": 2}
    ElasticTrainer(Words(40), {"run": {"name": "a", "local": True}, "train": train}).fit()
"""


@pytest.mark.slow
def test_the_command_takes_a_scripts_task_under_the_runs_hash_seed(tmp_path):
    def python(hash_seed, *arguments):
        variables = {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": str(Path(__file__).parents[2])}
        command = [sys.executable, *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    (tmp_path / "words.py").write_text(SCRIPT)
    python("7", "words.py")
    command = ["-m", "elastic", "replay", "runs/a", "2"]
    assert "Add task._target_=" in python("8", *command)
    assert "(the history's bits)" in python("8", *command, "task._target_=words.Words")
    program = "import elastic, words; elastic.replay(words.Words(40), 'runs/a', 2)"
    assert "start Python with PYTHONHASHSEED=7" in python("8", "-c", program)


class Plateau(Regression):
    def optimizer(self, model):
        self.made = super().optimizer(model)
        return self.made

    def eval_metrics(self, outputs):
        self.made.param_groups[0]["lr"] /= 2
        return {}


def test_an_evaluation_that_lowers_the_rate_is_replayed_too(fit):
    result = fit(Plateau(), train={"eval_every_steps": 3}, checkpoint={"every_steps": 6})

    assert_replays(Plateau(), result, [5, 11])
