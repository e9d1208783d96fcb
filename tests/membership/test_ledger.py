from elastic.membership.ledger import Outbox
from elastic.protocol.records import StepMark, StepRecord


def test_a_poll_may_empty_the_outbox_while_the_training_thread_reads_it():
    class Polled(Outbox):
        """Confirms all its records just after the first look at them."""

        def __getattribute__(self, name):
            value = super().__getattribute__(name)
            if name == "records":
                self.records = []
            return value

    assert not Polled(1, 1, [StepRecord(1, 1, {})]).owes_evaluation


def test_a_published_record_is_kept_until_it_is_stored():
    outbox = Outbox(1, 3, [StepRecord(step, 1, {}) for step in (1, 2, 3)])
    outbox.confirm(StepMark(1, 1))
    assert outbox.due(StepMark(1, 3)) == []
    assert [record.step for record in outbox.due(StepMark(1, 1))] == [2, 3]


def test_an_evaluation_stays_owed_though_a_peer_has_published_it():
    outbox = Outbox(1, 1, [StepRecord(1, 1, {}), StepRecord(2, 1, {}, complete=False)])
    outbox.confirm(StepMark(1, 2))
    assert outbox.owes_evaluation
    outbox.add_evaluation({"eval_loss": 1.0})
    outbox.settle(2)
    assert outbox.due(StepMark(1, 2)) == []
    outbox.confirm(StepMark(1, 2))
    assert outbox.records == []
