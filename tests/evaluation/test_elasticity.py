"""`trainer.evaluate()` while workers come and go, and while the run itself trains."""

import os
import shutil
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import ray
import torch

from elastic import ClusterError, ConfigError, ElasticError, ElasticTrainer, Loss, TaskError
from elastic.protocol.states import Directive
from elastic.rundir.storage import Folder
from tests.conftest import small_config
from tests.evaluation.scoring import Evaluator, Long, Predicting, assert_same, eval_columns
from tests.support.drivers import cluster_variables, forget_token, leftovers
from tests.support.faults import Fault, Script, mailbox, members, until
from tests.support.local import FORKS, LocalTrainer
from tests.support.ports import free_port


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The folder of a run of `Long`, and its undisturbed evaluation."""
    sections = {"train": {"steps": 2}}
    config = small_config("long", tmp_path_factory.mktemp("long"), True, 1, sections)
    trainer = Evaluator(Long(), config)
    result = trainer.fit()
    evaluation = trainer.evaluate()
    assert evaluation.metrics == eval_columns(result.metrics)
    assert evaluation.outputs["row"].tolist() == list(range(900))
    return result.path, evaluation


def in_round_two(worker, action=None):
    return Fault(worker, None, "evaluate", nth=40, **{"action": action} if action else {})


def await_pause():
    until(lambda: mailbox().assignment.directive > Directive.RUN, "a pause")


def repeats(log):
    return sum(count - 1 for count in Counter(log.read_text().split()).values())


@contextmanager
def evaluating(trainer, checkpoint):
    """Yields the future, once the first round is scored."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(trainer.evaluate, checkpoint)
        until(lambda: future.done() or (trainer._session and trainer.status().step), "a round")
        yield future


def test_only_a_killed_workers_own_scores_are_made_again(run, evaluate, tmp_path):
    task = Long(faults=[in_round_two(0)], log=tmp_path / "log")
    assert_same(evaluate(task, run[0], 2), run[1])
    assert 0 < repeats(task.log) < 32


@pytest.mark.parametrize(
    ("workers", "faults", "sections"),
    [
        (2, [in_round_two(0), in_round_two(1)], {}),
        (2, [Fault(0, None, "save")], {}),
        (1, [Fault(n, None, "evaluate", nth=40 * (n + 1)) for n in range(2)], {"max_failures": 1}),
    ],
    ids=["all workers", "the one that writes the result", "each further than the last"],
)
def test_kills_change_no_bit(workers, faults, sections, run, evaluate):
    assert_same(evaluate(Long(faults=faults), run[0], workers, faults=sections), run[1])


def test_a_replica_may_lose_a_shard(trained, evaluate):
    task = Predicting(faults=[Fault(1, None, "evaluate", nth=3)])
    evaluation = evaluate(task, trained.path, 2, mesh={"shard": 2}, train={"global_batch_size": 6})
    assert evaluation.metrics == eval_columns(trained.metrics)
    assert evaluation.outputs["row"].tolist() == list(range(7))


def test_a_crash_at_one_sample_ends_it(run, evaluate):
    with pytest.raises(ClusterError, match="without getting past 32 scored micro-batches"):
        evaluate(Long(faults=[in_round_two(None)]), run[0], faults={"max_failures": 1})


def test_a_new_coordinator_lets_a_joiner_in_and_nothing_is_repeated(run, configure, tmp_path):
    task = Long(faults=[in_round_two(0, await_pause)], log=tmp_path / "log")
    trainer = Evaluator(task, configure((1, 2)), capacity=1)
    with evaluating(trainer, run[0]) as future:
        assert (trainer.status().step, trainer.status().total_steps) == (32, 300)
        with pytest.raises(ConfigError, match="no checkpoint to write"):
            trainer.checkpoint()
        trainer.cluster.kill_coordinator()
        trainer.cluster.resize(2)
        until(lambda: future.done() or len(members(trainer)) == 2, "the join")
    assert_same(future.result(), run[1])
    assert repeats(task.log) == 0


def test_the_last_worker_makes_way_when_it_is_drained(run, configure):
    trainer = Evaluator(Long(faults=[in_round_two(0, await_pause)]), configure(), capacity=1)
    with evaluating(trainer, run[0]) as future:
        assert trainer.drain(0) == [0]
    assert_same(future.result(), run[1])


def test_a_stop_raises(run, configure):
    trainer = Evaluator(Long(faults=[in_round_two(0, await_pause)]), configure())
    with evaluating(trainer, run[0]) as future:
        trainer.stop()
    with pytest.raises(ElasticError, match="stopped before its end"):
        future.result()


def interrupt(pid):
    os.kill(pid, signal.SIGINT)
    until(lambda: getattr(mailbox(), "closed", False), "the end")


@pytest.mark.parametrize("local", [False, True])
def test_ctrl_c_raises(local, run, evaluate, tmp_path):
    task = Long(faults=[in_round_two(0, partial(interrupt, os.getpid()))], log=tmp_path / "log")
    with pytest.raises(KeyboardInterrupt):
        evaluate(task, run[0], run={"local": local})
    assert len(task.log.read_text().split()) <= (40 if local else 64)  # a round has 32


def test_ctrl_c_ends_the_copy_of_the_checkpoint(run, configure, monkeypatch):
    copied = []

    def copy(folder, name, source):
        copied.append(name)
        os.kill(os.getpid(), signal.SIGINT)
        until(lambda: trainer._session._is_signalled, "the signal")

    monkeypatch.setattr(Folder, "copy", copy)
    with pytest.raises(KeyboardInterrupt):
        (trainer := Evaluator(Long(), configure())).evaluate(run[0])
    assert len(copied) == 1


def test_the_tasks_error_is_raised(run, evaluate):
    class Failing(Long):
        def loss(self, model, batch):
            assert 700 not in batch[2], "a bad sample"
            return super().loss(model, batch)

    with pytest.raises(TaskError, match=r"(?s)of evaluate\(\).*a bad sample"):
        evaluate(Failing(), run[0], 2)


def test_a_live_run_may_prune_the_checkpoint_and_keeps_its_port(configure):
    config = configure(
        train={"eval_every_steps": 4},
        checkpoint={"keep": 1},
        control={"port": free_port()},
    )

    def look(trainer):
        path = trainer.checkpoint()

        class Late(Evaluator):
            def _open_host(self, hash_seed):
                shutil.rmtree(path)
                return super()._open_host(hash_seed)

        evaluations.append(Late(Predicting(), config).evaluate())

    evaluations = []
    result = LocalTrainer(Predicting(), config, [Script({4: look})]).fit()
    assert evaluations[0].metrics == eval_columns(result.history.to_pylist()[3])


def test_a_checkpoint_that_is_pruned_during_the_copy_gives_way_to_the_newer_one(
    trained, evaluate, tmp_path, monkeypatch, caplog
):
    *_, older, newer = sorted(Path(trained.path).glob("checkpoints/*"))
    saved = tmp_path / "live" / "checkpoints"
    shutil.copytree(older, saved / older.name)
    copy = Folder.copy

    def pruned_meanwhile(folder, name, source):
        copy(folder, name, source)
        if source.name == older.name:
            shutil.copytree(newer, saved / newer.name)
            shutil.rmtree(saved / older.name)

    monkeypatch.setattr(Folder, "copy", pruned_meanwhile)
    evaluation = evaluate(Predicting(), saved.parent, run={"local": True})
    assert evaluation.metrics == eval_columns(trained.metrics)
    assert caplog.text == ""


@pytest.mark.slow
def test_on_ray_with_a_kill_and_large_outputs(run, configure, ray_cluster, tmp_path):
    class Large(Long):
        def loss(self, model, batch):
            loss = super().loss(model, batch)
            wide = batch[2][:, None].float().expand(-1, 1 << 16)  # 236 MB in all
            return Loss(loss.value, loss.weight, loss.metrics, {**loss.outputs, "wide": wide})

    evaluation = ElasticTrainer(Large(faults=[in_round_two(0)]), configure(2)).evaluate(run[0])
    assert torch.equal(evaluation.outputs.pop("wide")[:, -1], torch.arange(900.0))
    assert_same(evaluation, run[1])
    assert not list(tmp_path.iterdir())
    until(lambda: not leftovers(), "the actors to go")


def drive(variables, task, config, checkpoint):
    os.environ.update(variables)
    ray._raylet.Config.initialize("")  # as in `tests.support.drivers`
    forget_token()
    ElasticTrainer(task, config).evaluate(checkpoint)


@pytest.mark.slow
def test_on_ray_nothing_outlives_a_killed_driver(run, configure, ray_cluster, tmp_path):
    task = Long(faults=[in_round_two(0, await_pause)], log=tmp_path / "log")
    driver = FORKS.Process(target=drive, args=(cluster_variables(), task, configure(), run[0]))
    driver.start()
    until(task.log.exists, "the first score")
    driver.kill()
    driver.join()
    until(lambda: not leftovers(), "the actors to go")
    assert os.listdir(tmp_path) == ["log"]
