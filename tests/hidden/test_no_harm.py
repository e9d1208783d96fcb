"""The search for hidden state neither changes a sound Task's result, nor warns about it."""

import pytest
import torch

from elastic.step.hidden import fingerprint
from tests.hidden import sound_tasks as s
from tests.support.faults import events
from tests.support.hiding import Around
from tests.support.reference import assert_same_bits
from tests.support.tasks import Regression

TRAIN = {"steps": 70, "global_batch_size": 16, "micro_batch_size": 4}
OFTEN = {"audit_every_steps": 1, "startup_timeout_s": 20, "max_failures": 0}


@pytest.fixture(scope="module")
def plain(undisturbed, tmp_path_factory):
    folder = s.write_shards(tmp_path_factory.mktemp("shards"))
    return undisturbed(s.FromShards(kind=s.Shards, folder=folder), train=TRAIN)


@pytest.mark.parametrize("kind", [*s.Shards.__subclasses__(), s.SlotsInALongList, s.SlotsOnDisk])
def test_a_dataset_with_a_cache_gives_the_same_samples(fit, plain, kind, tmp_path):
    folder = s.write_shards(tmp_path)
    result = fit(s.FromShards(kind=kind, folder=folder), train=TRAIN, faults=OFTEN)

    assert_same_bits(result, plain)
    assert events(result, "warning") == []


def test_a_log_that_is_opened_late_is_opened_once(fit, tmp_path):
    fit(s.OpensItsLogLate(path=tmp_path / "log"), train=TRAIN, faults=OFTEN)

    assert (tmp_path / "log").read_text().split() == [str(step) for step in range(1, 71)]


@pytest.mark.parametrize("kind", [s.MakesAFolderOnce, s.CachesByStep, s.GrowsItsTable])
def test_a_cache_or_a_flag_on_the_task_is_harmless(fit, kind, tmp_path):
    result = fit(kind(folder=tmp_path), train=TRAIN, faults=OFTEN)

    assert result.metrics["step"] == 70
    assert events(result, "warning") == []


def test_a_rehearsed_evaluation_does_not_round_merged_weights(fit):
    task = Around(layer=s.MergedInEvalMode)
    result = fit(task, train=TRAIN, faults=OFTEN)

    assert_same_bits(result, fit(task, train=TRAIN, run={"name": "seldom"}))
    assert events(result, "warning") == []


def test_a_sample_that_refers_to_all_others_is_digested_without_them():
    def digest(number, others):
        frame = s.Frame(torch.tensor(number), s.Video([]))
        frame.video.frames += [frame, *(s.Frame(other, frame.video) for other in range(others))]
        return fingerprint.fingerprint([frame])

    assert digest(1, 3) == digest(1, 4) != digest(2, 4)


def test_a_registry_that_loads_its_entries_on_demand_loads_none(fit):
    class Registry(dict):
        def items(self):
            raise ImportError("an entry needs a package that is missing")

    class Registering(Regression):
        def setup(self, device):
            self.registry = Registry(loaded=1)

    task = Registering()

    assert fit(task, train=TRAIN | {"steps": 4}, faults=OFTEN).metrics["step"] == 4
