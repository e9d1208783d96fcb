"""The coordinator dies at awkward moments, and its successor goes on from the journal."""

import pyarrow.parquet as pq
import pytest

from elastic import ClusterError
from elastic.cli import main
from elastic.coordinator.supervisor import Supervisor
from elastic.protocol.inbox import Halt
from elastic.rundir import checkpoints
from elastic.rundir.history import read_events
from elastic.rundir.keeper import CheckpointKeeper
from elastic.rundir.storage import Folder
from elastic.rundir.writer import RunWriter
from tests.support.faults import Script, events, kill, resize, settled, until
from tests.support.local import LocalTrainer
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Noisy
from tests.support.tls import certificate


@pytest.fixture
def shared_memory():
    return True


def replace(trainer):
    trainer.cluster.kill_coordinator()


def test_rows_and_events_that_were_not_yet_stored_are_stored_once(survives):
    def check_service(trainer):
        assert main(["scale", trainer.path, "1"]) == 0

    script = {2: settled(2), 4: replace, 6: [replace, check_service, settled(1)], 12: replace}
    result = survives(Noisy(), (1, 2), script)
    assert len(events(result, "coordinator")) == 3
    assert pq.read_table(f"{result.path}/history") == result.history
    assert read_events(Folder.at(result.path)) == result.events
    assert not events(result, "warning")


def test_a_successor_that_cannot_use_the_services_settings_serves_on_loopback(
    fit, baseline, tmp_path
):
    pem = tmp_path / "both.pem"
    tls = dict.fromkeys(["tls_cert", "tls_key"], certificate(pem, issued=False))

    def lose_key(_):
        pem.unlink()

    def check_service(trainer):
        assert main(["checkpoint", trainer.path]) == 0

    result = fit(Noisy(), 1, {4: [lose_key, replace], 6: check_service}, train=GATED, control=tls)
    assert_same_bits(result, baseline)
    (warning,) = events(result, "warning")
    assert "loopback address instead" in warning.message


@pytest.mark.parametrize("step", [4, 12])
@pytest.mark.parametrize(
    ("owner", "name"), [(RunWriter, "commit"), (checkpoints, "prune")], ids=["before", "after"]
)
def test_a_death_around_a_manifest(configure, baseline, monkeypatch, step, owner, name):
    original, died = getattr(owner, name), []

    def dying(*arguments):
        saving = arguments[1][0].name if owner is RunWriter else arguments[1]
        if died or saving.step != step:
            return original(*arguments)
        died.append(trainer.cluster.link.owner)
        died[0].halt()

    monkeypatch.setattr(owner, name, dying)
    config = configure(train=GATED, checkpoint={"every_steps": 4})
    script = Script()
    trainer = LocalTrainer(Noisy(), config, [script])
    result = trainer.fit()
    assert_same_bits(result, baseline)
    assert [event.step for event in events(result, "checkpoint")] == [4, 8, 12]
    assert (script.steps, len(events(result, "coordinator"))) == (list(range(1, 13)), 1)


def test_a_death_while_the_run_goes_back_to_a_checkpoint(fit, baseline, monkeypatch):
    find = CheckpointKeeper.find

    def lose_all(trainer):
        def dying(keeper):
            monkeypatch.setattr(CheckpointKeeper, "find", find)
            trainer.cluster.link.owner.halt()
            return find(keeper)

        monkeypatch.setattr(CheckpointKeeper, "find", dying)
        kill(0)(trainer)

    script = Script({4: lambda trainer: trainer.checkpoint(), 6: lose_all})
    result = fit(Noisy(), 1, script, train=GATED)
    assert_same_bits(result, baseline)
    assert script.steps == [*range(1, 7), *range(5, 13)]
    assert [e.step for e in events(result, "rollback")] == [4]


def test_a_size_that_was_asked_for_outlives_the_coordinator(survives):
    def check(trainer):
        until(lambda: trainer.status().generation)
        assert trainer.status().target_workers == 1

    result = survives(Noisy(), (1, 2), {2: [settled(2), resize(1), replace], 4: check})
    assert result.history["workers"].to_pylist()[2:] == [1] * 10


def test_coordinators_that_keep_dying_end_the_run_after_a_save(fit, monkeypatch, tmp_path):
    take_over = Supervisor.take_over

    def doomed(supervisor):
        take_over(supervisor)
        if not supervisor.decisions.state.failure:
            supervisor._inbox.put(Halt())

    def begin(trainer):
        monkeypatch.setattr(Supervisor, "take_over", doomed)
        replace(trainer)
        until(lambda: trainer.status().state == "stopping")

    with pytest.raises(ClusterError, match="coordinator was lost 3 times in a row"):
        fit(Noisy(), 1, {4: begin}, train=GATED, faults={"max_failures": 1})
    assert list(tmp_path.glob("*/checkpoints/step-00000004-*/manifest.json"))
