"""The raw figures, kept in one JSON file that later invocations add to."""

import json
from pathlib import Path
from typing import Any

Round = dict[str, Any]
"""One trial: its figures, or an `error`, or why it was `skipped`."""


class Results:
    def __init__(self, path: Path) -> None:
        self._path = path
        stored = json.loads(path.read_text()) if path.exists() else {}
        self.invocations: list[dict[str, Any]] = stored.get("invocations", [])
        self.experiments: dict[str, dict[str, list[Round]]] = stored.get("experiments", {})

    def begin(self, **conditions: Any) -> None:
        self.invocations.append(conditions)

    def add(self, experiment: str, contender: str, outcome: Round) -> None:
        """Store one round. It replaces rounds of earlier invocations, which measured other code."""
        invocation = len(self.invocations) - 1
        kept = [
            old for old in self.rounds(experiment, contender) if old["invocation"] == invocation
        ]
        kept.append({"invocation": invocation, **outcome})
        self.experiments.setdefault(experiment, {})[contender] = kept
        partial = self._path.with_suffix(".partial")
        partial.write_text(
            json.dumps({"invocations": self.invocations, "experiments": self.experiments})
        )
        partial.replace(self._path)

    def rounds(self, experiment: str, contender: str) -> list[Round]:
        return self.experiments.get(experiment, {}).get(contender, [])
