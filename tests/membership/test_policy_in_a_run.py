import time

from elastic import Callback
from elastic.membership import scaling_policy
from tests.support.faults import events
from tests.support.local import LocalTrainer
from tests.support.tasks import Regression


class Slow(Regression):
    def loss(self, model, batch):
        time.sleep(0.05)
        return super().loss(model, batch)


class StopWhenSettled(Callback):
    """After the trial of one worker, long enough for three measurements."""

    def __init__(self):
        self.trial_at = None

    def on_event(self, event):
        if event.kind == "scale":
            self.trial_at = self.trial_at or event.step

    def on_step(self, record):
        if self.trial_at and record["step"] == self.trial_at + 30:
            self.trainer.stop()


def test_a_worker_without_work_is_given_back(configure, monkeypatch):
    """A step is one micro-batch, so a second worker adds nothing."""
    monkeypatch.setattr(scaling_policy, "BLOCK_S", 0.01)
    config = configure(
        (1, 2),
        train={"steps": 2000, "global_batch_size": 5, "micro_batch_size": 5},
        scaling={"policy": "efficient", "min_efficiency": 1.0},
    )
    result = LocalTrainer(Slow(), config, [StopWhenSettled()]).fit()
    assert [event.workers for event in events(result, "scale")] == [1]
    assert 2 in result.history["workers"].to_pylist()
    assert result.metrics["workers"] == 1
