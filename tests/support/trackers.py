"""Trackers on local files, and reading back what they hold."""

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from elastic import MLflow, WandB
from elastic.callbacks.wandb_files import records, row_of

QUIET = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
    "WANDB_BASE_URL": "http://127.0.0.1:9",
    "WANDB_SILENT": "true",
}
"""Under these variables neither library contacts anybody."""


def quiet_variables(home):
    folders = {f"WANDB_{name}_DIR": str(home / name) for name in ("CACHE", "CONFIG", "DATA")}
    return QUIET | folders | {"NETRC": str(home / "netrc")}


def users_variables():
    """Those that may lead to a real account."""
    return [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_", "DATABRICKS_"))]


@dataclass
class Tracked:
    name: str
    state: str
    curves: dict[str, list[tuple[int, float]]]
    """Each metric's (step, value), as they were added."""

    def assert_has(self, history):
        """It has each of the history's steps once, and in order."""
        rows = history.to_pylist()
        for name in ("loss", "lr", "workers", "eval_loss"):
            expected = [(row["step"], row[name]) for row in rows if row.get(name) is not None]
            assert self.curves.get(name, []) == expected, name


class MLflowStore:
    def __init__(self, folder, uri=None):
        self.folder = Path(folder)
        self.uri = uri or self.folder.as_uri()
        self.keys = {"mlflow_uri": self.uri}

    def tracker(self, **options):
        return MLflow(self.uri, **options)

    def client(self):
        from mlflow import MlflowClient

        return MlflowClient(self.uri)

    def raw(self):
        ids = [each.experiment_id for each in self.client().search_experiments()]
        return sorted(self.client().search_runs(ids), key=lambda run: run.info.start_time)

    def runs(self):
        client = self.client()

        def curve(run, key):
            return [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, key)]

        return [
            Tracked(
                run.info.run_name,
                run.data.tags["elastic.state"],
                {key: curve(run, key) for key in run.data.metrics},
            )
            for run in self.raw()
        ]


class WandBStore:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.keys = {"wandb_mode": "offline", "wandb_dir": str(folder)}

    def tracker(self, **options):
        return WandB(mode="offline", dir=self.folder, **options)

    def runs(self):
        """As `wandb sync` would join the files: by their run's id, the oldest first."""
        runs = defaultdict(lambda: Tracked("", "running", defaultdict(list)))
        files = self.folder.glob("wandb/offline-run-*/*.wandb")
        for file in sorted(files, key=lambda file: file.stat().st_mtime_ns):
            run = runs[file.stem]
            for record in records(file):
                run.name = record.run.display_name or run.name
                for item in record.summary.update:
                    if "elastic_state" in (item.key, *item.nested_key):
                        run.state = item.value_json.strip('"')
                row = row_of(record)
                for name, value in row.items():
                    run.curves[name].append((row["_step"], value))
        return list(runs.values())
