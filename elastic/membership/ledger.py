"""How finished steps reach the history: once each, in order, and from one lineage only."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile

from elastic.protocol.records import StateId, StepMark, StepRecord, as_evaluation


@dataclass
class Outbox:
    """A worker's records that are not yet in the run's folder.

    Every member keeps all of them, and a joiner gets them with the state, so they live as long as
    the state does.
    """

    lineage: int = 0
    final: int = 0
    """The last step that no later plan can undo."""
    records: list[StepRecord] = field(default_factory=list)
    state: StateId = field(default_factory=StateId)
    """The state that the records lead up to."""

    def copy(self) -> "Outbox":
        return replace(self, records=list(self.records))

    def add(self, record: StepRecord) -> None:
        """Add a finished step. Its vote has made the step before it final."""
        self.settle(record.step - 1)
        self.records.append(record)
        self.state = StateId(record.generation, record.step)

    def settle(self, step: int) -> None:
        """Call once a vote has ended that every member cast after applying `step`."""
        self.final = step

    @property
    def owes_evaluation(self) -> bool:
        return any(not record.complete for record in self.records[-1:])  # a poll may empty the list

    def evaluate_again(self, step: int, generation: int) -> None:
        """Owe an evaluation of `step`, whose row an earlier lineage has published."""
        record = StepRecord(step, generation, {"step": step}, complete=False, evaluation_only=True)
        self.records.append(record)

    def add_evaluation(self, columns: Mapping[str, float | str]) -> None:
        if self.owes_evaluation:
            last = self.records[-1]
            self.records[-1] = replace(last, row=last.row | as_evaluation(columns), complete=True)

    def give_up_evaluation(self) -> None:
        """The run ends, so the last step's row goes out as it is."""
        if self.owes_evaluation:
            last = self.records.pop()
            self.records += [] if last.evaluation_only else [replace(last, complete=True)]

    def due(self, published: StepMark) -> list[StepRecord]:
        """The records that may be published, and have not been."""
        sent = published.step if published.lineage == self.lineage else 0
        newer = takewhile(lambda r: r.step > sent or r.evaluation_only, reversed(self.records))
        return [record for record in newer if record.step <= self.final and record.complete][::-1]

    def confirm(self, stored: StepMark) -> None:
        if stored.lineage == self.lineage and self.records and self.records[0].step <= stored.step:
            # The mark does not move for an evaluation alone, so only a later step confirms one.
            # An evaluation that a peer has published is still owed here, for a Schedule's sake.
            self.records = [
                r
                for r in self.records
                if r.step + r.evaluation_only > stored.step or not r.complete
            ]


class Ledger:
    """The supervisor's gate to the history."""

    def __init__(self) -> None:
        self.mark = StepMark()
        self._evaluated_again: StepMark | None = None

    def restart(self, lineage: int, step: int) -> None:
        """From now on, whatever an older lineage sends is void."""
        self.mark = StepMark(lineage, step)

    def accept(self, lineage: int, records: list[StepRecord]) -> list[StepRecord]:
        """Return the records that are new: several workers may send the same ones."""
        if lineage != self.mark.lineage:
            return []
        new = [record for record in records if record.step > self.mark.step]
        for record in new:
            if record.step != self.mark.step + 1:
                raise AssertionError(f"step {record.step} arrived after step {self.mark.step}")
            self.mark = StepMark(lineage, record.step)
        return new

    def accept_evaluation(self, lineage: int, records: list[StepRecord]) -> StepRecord | None:
        """Return a new evaluation of the last published step, the first time that it comes."""
        for record in records:
            mark = StepMark(lineage, record.step)
            if record.evaluation_only and mark == self.mark and mark != self._evaluated_again:
                self._evaluated_again = mark
                return record
        return None
