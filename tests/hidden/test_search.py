"""Hidden state is named in the first steps of a real run, and a harmless cache never is."""

import logging

import pytest
import torch

from elastic import TaskError
from tests.support import hiding as h
from tests.support.faults import Script, events, me, resize
from tests.support.reference import assert_matches, assert_same_bits, plain_loop
from tests.support.shaking import assert_survives_shaking
from tests.support.tasks import GATED_MESH, Noisy, Regression

TRAIN = {"steps": 6, "global_batch_size": 16, "micro_batch_size": 4}


def warnings(result):
    return [event.message for event in events(result, "warning")]


@pytest.mark.parametrize("named", [*h.HIDING][::4])
def test_hidden_state_is_named_once_in_the_first_steps(fit, named):
    (warning,) = events(fit(h.HIDING[named], train=TRAIN), "warning")

    assert named in warning.message
    assert warning.step <= 1


@pytest.mark.parametrize("name", ["caches and a log", "extra state"])
def test_a_harmless_change_is_not_told_and_keeps_the_bits(fit, name):
    every_step = {"audit_every_steps": 1}

    assert warnings(assert_survives_shaking(fit, h.HARMLESS[name], faults=every_step)) == []


def test_a_log_on_the_task_and_a_timing_among_the_metrics_are_harmless(fit):
    assert warnings(fit(h.Logging(), train=TRAIN, faults={"audit_every_steps": 1})) == []


@pytest.mark.parametrize("task", [h.WarmingDecay(), h.Cooling(), h.Over(data=h.OwnGenerator)])
def test_rehearsals_leave_no_trace_in_a_run_that_was_told(fit, configure, task):
    result = fit(task, train=TRAIN, faults={"audit_every_steps": 1})

    assert_matches(result, plain_loop(task, configure(train=TRAIN), accumulate=True))


def test_rehearsing_at_every_step_changes_no_bit(fit, undisturbed):
    train = {"global_batch_size": 20, "micro_batch_size": 2}
    result = fit(Noisy(), 2, train=train, faults={"audit_every_steps": 1})

    assert_same_bits(result, undisturbed(Noisy(), train=train))
    assert warnings(result) == []


@pytest.mark.parametrize("workers", [1, 2])
def test_weights_set_from_the_first_batch_are_an_error_in_step_1(fit, workers):
    script = Script()

    with pytest.raises(TaskError, match=r"In step 1 loss\(\) changed the parameter 1\.shift"):
        fit(h.Around(layer=h.ActNorm), workers, script, train=TRAIN)
    assert script.steps == []


def test_a_drift_that_is_sure_to_come_ends_the_run_early_and_names_the_buffer(fit):
    script = Script()

    with pytest.raises(TaskError, match=r"(?s)drifted apart by step 2.*model\.1\.loads"):
        fit(h.Balanced(), 2, script, train=TRAIN | {"steps": 50})
    assert len(script.steps) <= 2


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.usefixtures("warm_libraries")
def test_a_metric_that_adds_up_in_a_submodule_is_named(fit, workers):
    found = warnings(fit(h.Accuracy(), workers, train=TRAIN))

    assert found
    assert all("model.accuracy." in each and "MulticlassAccuracy" in each for each in found)
    assert "Loss.outputs" in found[0]


@pytest.mark.parametrize("kind", [h.Records, h.LazyRecords])
def test_a_file_that_is_read_in_order_is_named(fit, tmp_path, kind):
    task = h.FromFile(kind=kind, path=h.records_file(tmp_path), seeks=False)
    (warning,) = warnings(fit(task, train=TRAIN))

    assert f"dataset().file (in {kind.__name__})" in warning


def test_loader_processes_do_not_share_a_file_offset(fit, undisturbed, tmp_path):
    train = {"steps": 40, "global_batch_size": 16, "micro_batch_size": 4}
    result = fit(h.FromFile(path=h.records_file(tmp_path)), train=train | {"loader_workers": 2})

    assert_same_bits(result, undisturbed(Regression(), train=train))
    assert warnings(result) == []


@pytest.mark.parametrize(
    ("task", "named"),
    [
        (h.Over(data=h.ByProcess), "dataset() gives other samples"),
        (h.Around(layer=h.PerProcess), "They differ in model.1.shift (in PerProcess)"),
        (h.Around(layer=h.PerProcessInBackward), "another gradient on one worker"),
    ],
)
def test_what_differs_between_workers_is_named(fit, task, named):
    (warning,) = warnings(fit(task, 2, train=TRAIN))

    assert named in warning


@pytest.mark.parametrize(
    ("sections", "script"),
    [
        ({"faults": {"audit_every_steps": 11}}, {}),
        ({"checkpoint": {"every_steps": 11}}, {}),
        ({}, {11: lambda trainer: trainer.stop()}),
        ({}, {1: resize(1), 11: resize(2)}),
    ],
    ids=["audit", "save", "stop", "join"],
)
def test_state_that_appears_late_is_named_before_it_is_lost(fit, sections, script):
    train = TRAIN | {"steps": 14, "eval_every_steps": 1}
    result = fit(h.Cooling(since=9), (1, 1 + (1 in script)), script, train=train, **sections)

    (warning,) = events(result, "warning")
    assert "self.temperature" in warning.message
    assert warning.step <= 11


@pytest.mark.parametrize(("size", "steps", "told"), [(40, 80, 64), (24, 20, 19)])
def test_state_that_matters_only_later_is_named(fit, size, steps, told):
    (warning,) = events(fit(h.FullMemory(size=size), 2, train=TRAIN | {"steps": steps}), "warning")

    assert "self.memory" in warning.message
    assert warning.step <= told


def test_another_batch_is_not_taken_for_the_rounding_of_kernels(fit):
    train = TRAIN | {"deterministic_kernels": False}
    (warning,) = warnings(fit(h.Over(data=h.Jitter), train=train))

    assert "gives another batch" in warning


def test_hidden_state_on_a_mesh_is_named(fit):
    (warning,) = warnings(fit(h.WarmingDecay(), 2, train=TRAIN, mesh={"shard": 2}))

    assert "the update depends on self.updates" in warning


def test_a_cache_on_a_mesh_is_harmless(fit, configure):
    task = h.Around(layer=h.Cached)
    result = fit(task, 2, train=TRAIN, mesh={"shard": 2}, faults={"audit_every_steps": 1})

    assert warnings(result) == []
    assert_matches(result, plain_loop(task, configure(train=TRAIN), accumulate=True))


def test_an_evaluation_set_with_its_own_generator_is_named_behind_loader_processes(fit):
    (warning,) = warnings(fit(h.NoisyEvaluation(), train=TRAIN | {"loader_workers": 1}))

    assert "eval_dataset().rng" in warning


def test_state_that_only_the_last_evaluation_changes_is_named(fit):
    class Sampling(Regression):
        draws = 0

        def loss(self, model, batch):
            self.draws += not self.progress.training
            return super().loss(model, batch) + self.draws

    (warning,) = warnings(fit(Sampling(), train=TRAIN))

    assert "self.draws" in warning


def test_a_finding_is_printed_unless_it_is_logged(fit, capsys, monkeypatch):
    fit(h.Cooling(), train=TRAIN)
    assert capsys.readouterr().err == ""

    monkeypatch.setattr(logging.root, "handlers", [])
    fit(h.Cooling(), train=TRAIN)
    assert capsys.readouterr().err.startswith("elastic: warning: Hidden state: the loss depends")


def test_a_task_can_tell_rehearsals_from_steps(fit, tmp_path):
    class Logged(h.WarmingDecay):
        def after_update(self, model):
            super().after_update(model)
            with open(tmp_path / "updates", "a") as log:
                print(self.progress.step, self.progress.rehearsal, file=log)

    fit(Logged(), train=TRAIN)

    lines = (tmp_path / "updates").read_text().splitlines()
    assert [line for line in lines if line != "2 True"] == [f"{i} False" for i in range(1, 7)]
    assert "2 True" in lines


def test_a_model_whose_weights_come_with_the_resume_is_not_rehearsed_before(fit, tmp_path):
    seen = tmp_path / "seen"

    class Blank(Regression):
        """Nothing initialises its table."""

        device = "meta"

        def model(self):
            model = super().model()
            model.table = torch.nn.Parameter(torch.ones(3, device=self.device), False)
            return model

        def loss(self, model, batch):
            with seen.open("a") as file:
                print(model.table.tolist(), file=file)
            return super().loss(model, batch)

    source = fit(Blank(device="cpu"), train=TRAIN)
    fit(Blank(), train=TRAIN, run={"name": "tuned", "init_from": source.path})
    resumed = fit(Blank(), 2, train=TRAIN | {"steps": 8}, run={"name": "tuned"})

    assert resumed.metrics["step"] == 8
    assert set(seen.read_text().splitlines()) == {"[1.0, 1.0, 1.0]"}
    assert warnings(resumed) == []


@pytest.mark.slow
def test_a_counter_on_one_shard_rank_alone_holds_no_sibling_up(fit):
    class Counted(Regression):
        def setup(self, device):
            self.seen = 0

        def loss(self, model, batch):
            self.seen += me() == 1
            return super().loss(model, batch)

    result = fit(Counted(), 2, train=GATED_MESH, mesh={"shard": 2}, faults={"hang_timeout_s": 8})
    assert not events(result, "eviction")
