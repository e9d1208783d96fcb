"""A joint loss, a loss for each optimizer, and sums: in each precision, on meshes, and replayed."""

import contextlib
import itertools

import pytest
import torch

import elastic
from elastic import ElasticTrainer
from elastic.comm.group import GroupBroken
from elastic.config import load_config
from elastic.state.snapshot import capture, digest
from elastic.worker.solo import open_solo
from tests.support.faults import Fault, events, settled
from tests.support.kinds import EVEN, TRAIN, ActorCritic, Contrastive, Counting
from tests.support.reference import assert_matches, assert_same_bits, plain_loop

KINDS = [Contrastive, ActorCritic, Counting]
CLIPPED = EVEN | {"clip_norm": 2.0}
slow = pytest.mark.slow


def reference_of(task, config):
    return plain_loop(task, config, accumulate=not isinstance(task, Contrastive))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 2e-5), ("bf16", 0.02), ("fp16", None)]
)
def test_a_local_run_is_the_plain_loop_and_three_workers_and_a_replay_have_its_bits(
    fit, configure, kind, precision, tolerance
):
    train = CLIPPED | {"precision": precision}
    config = configure(train=train, run={"local": True})
    local = ElasticTrainer(kind(), config).fit()
    if precision == "fp16":  # it first has to find its scale
        assert not all(local.history["skipped"].to_pylist())
    else:
        assert_matches(local, reference_of(kind(), config), tolerance)
    assert events(local, "warning") == []
    assert_same_bits(fit(kind(), 3, train=train), local)
    assert elastic.replay(kind(), local, 6).matches


@pytest.mark.parametrize("kind", KINDS)
def test_fp16_under_a_loss_scale_is_the_plain_loop(configure, kind, monkeypatch):
    monkeypatch.setattr("elastic.step.precision.INITIAL_SCALE", 256.0)
    config = configure(train=CLIPPED | {"precision": "fp16"}, run={"local": True})
    assert_matches(ElasticTrainer(kind(), config).fit(), reference_of(kind(), config), 4e-3)


@pytest.mark.parametrize(
    ("kind", "shard", "tensor", "precision"),
    [
        (Contrastive, 2, 1, "fp32"),
        (ActorCritic, 2, 1, "fp32"),
        (Counting, 2, 1, "fp32"),
        *(
            pytest.param(kind, *rest, marks=slow)
            for kind in KINDS[:2]
            for rest in [(1, 2, "fp32"), (2, 2, "fp32"), (3, 1, "fp32"), (2, 1, "bf16")]
        ),
    ],
)
def test_a_mesh_is_the_plain_loop(fit, configure, kind, shard, tensor, precision):
    train = CLIPPED | {"precision": precision}
    result = fit(kind(), shard * tensor, train=train, mesh={"shard": shard, "tensor": tensor})
    tolerance = 2e-5 if precision == "fp32" else 0.02
    assert_matches(result, reference_of(kind(), configure(train=train)), tolerance)
    assert events(result, "warning") == []
    alone = ElasticTrainer(kind(), configure(train=train, run={"local": True})).fit()
    assert result.metrics["eval_loss"] == pytest.approx(alone.metrics["eval_loss"], 10 * tolerance)


@pytest.mark.parametrize(
    ("kind", "phase", "nth", "shard"),
    [
        (Contrastive, "vote", 2, 1),  # as the embeddings are exchanged
        (Contrastive, "compute", 6, 1),  # in the second pass
        pytest.param(Counting, "compute", 3, 1, marks=slow),
        pytest.param(Contrastive, "compute", 1, 2, marks=slow),
        pytest.param(ActorCritic, "compute", 2, 1, marks=slow),
        pytest.param(ActorCritic, "reduce", 1, 2, marks=slow),
        pytest.param(Counting, "vote", 1, 2, marks=slow),
    ],
)
def test_a_kill_within_a_step_keeps_the_bits(fit, undisturbed, kind, phase, nth, shard):
    sections = {"train": EVEN | {"eval_every_steps": 2}, "mesh": {"shard": shard}}
    task = kind(dropout=0.2, faults=[Fault(1, 3, phase, nth=nth)])
    result = fit(task, (shard, 2 * shard), {2: settled(2 * shard)}, **sections)
    assert_same_bits(result, undisturbed(kind(dropout=0.2), shard, **sections))
    assert not events(result, "rollback")


@pytest.mark.parametrize(("kind", "passes"), [(Contrastive, 11), (ActorCritic, 4), (Counting, 4)])
def test_a_survivor_that_may_keep_a_part_of_its_attempt_gets_the_same_bits(kind, passes):
    def digest_after(checks):
        def check():
            if next(checks, None) == passes:
                raise GroupBroken("a peer is lost")

        with open_solo(kind(), load_config({"train": TRAIN})) as solo:
            solo.step()
            solo.groups.control.check = check
            with contextlib.suppress(GroupBroken):
                solo.step()
            if solo.context.state.step == 1:
                solo.context.abandon_step()
                assert solo.context.attempt.used
                solo.step()
            return digest(capture(solo.context.state))

    checks = itertools.count()
    assert digest_after(checks) == digest_after(iter(()))
    assert next(checks) > passes


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_compiled(fit, configure, kind):
    result = fit(kind(), 2, train=CLIPPED | {"compile": True})
    assert_matches(result, reference_of(kind(), configure(train=CLIPPED)), 1e-4)
    assert events(result, "warning") == []


@pytest.mark.parametrize("kind", KINDS)
def test_check_passes(kind):
    with torch.random.fork_rng():
        assert elastic.testing.check(kind(dropout=0.2), {"train": TRAIN}) is None
