"""`MLflow`: a run's history, settings and end, in an MLflow store."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from filelock import FileLock

from elastic.callbacks.sender import described
from elastic.callbacks.tracked_run import Mark, Row, TrackedRun, digest, metrics_of
from elastic.callbacks.tracker import Tracker, require_lasting
from elastic.errors import ConfigError
from elastic.protocol.records import storable
from elastic.util.printable import printable
from elastic.util.serial import within

_ID_TAG = "elastic.run_id"
_LAST = "workers"
"""Every row has this metric. It is sent last, so its step is that of the last whole row."""
_STATUS = {"finished": "FINISHED", "stopped": "FINISHED", "failed": "FAILED"}
_NAME_BYTES = 200
_VALUE_CHARACTERS = 6000
_LOOKUP_S = 3.0
"""The longest that a run's start waits to learn of its experiment."""


class MLflow(Tracker):
    """Keeps one MLflow run for one of ours, with each step once.

    `uri` is by default MLflow's own choice, such as MLFLOW_TRACKING_URI. `experiment` is by default
    that of `mlflow.set_experiment`, MLFLOW_EXPERIMENT_ID or MLFLOW_EXPERIMENT_NAME, or else
    "elastic". `name` is by default that of the run's folder.
    """

    _library = "mlflow"

    def __init__(
        self,
        uri: str | os.PathLike[str] | None = None,
        experiment: str | None = None,
        *,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        timeout_s: float = 30.0,
    ) -> None:
        super().__init__(name, tags, timeout_s)
        self.uri = None if uri is None else os.fspath(uri)
        self.experiment = experiment

    def _check(self) -> None:
        from mlflow.exceptions import MlflowException

        if path := _local_path(self._store()):
            advice = (
                "Give an absolute path or a server as its `uri` (track.mlflow_uri in a config)."
            )
            require_lasting("MLflow", path, advice)
        # MLflow would print a link to the run, with the URI's password in it.
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        # A database that is down or slow is no mistake in the settings. The sender warns of it.
        try:
            client = within(self.timeout_s, self._new_client)
        except Exception as error:
            is_busy = isinstance(error, TimeoutError) or "database is locked" in str(error)
            is_broken = _is_sqlite(self._store()) and not is_busy
            if not (is_broken or isinstance(error, MlflowException | ImportError)):
                return
            raise ConfigError(
                f"MLflow cannot use its store. {described(error)}. Give another as its `uri` "
                "(track.mlflow_uri in a config). For a database, install elastic-trainer[mlflow]."
            ) from None
        try:
            within(min(self.timeout_s, _LOOKUP_S), lambda: self._find_experiment(client))
        except ConfigError:
            raise
        except Exception:
            return

    def _store(self) -> str:
        from mlflow import get_tracking_uri

        return self.uri or get_tracking_uri()

    def _new_client(self) -> Any:
        from mlflow import MlflowClient

        if not _is_sqlite(store := self._store()):
            return MlflowClient(self.uri)
        # The first client makes the tables. Two at once, as in a sweep, break the file for good.
        with FileLock(f"{_local_path(store)}.lock", timeout=self.timeout_s):
            return MlflowClient(self.uri)

    def _experiment_name(self) -> str:
        return self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "elastic"

    def _find_experiment(self, client: Any) -> str | None:
        """Its id, or None if it is yet to be made. Raises ConfigError if it takes no runs."""
        from mlflow.exceptions import MlflowException

        advice = "name another as `experiment` (track.project in a config)."
        # mlflow.set_experiment() sets that variable.
        if not self.experiment and (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            try:
                found = client.get_experiment(chosen)
            except MlflowException as error:
                if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                    raise
                raise ConfigError(
                    f"MLflow's store has no experiment with the id {printable(chosen)}, which "
                    f"mlflow.set_experiment() or MLFLOW_EXPERIMENT_ID chose. Unset that, or "
                    f"{advice}"
                ) from None
        elif (found := client.get_experiment_by_name(self._experiment_name())) is None:
            return None
        if found.lifecycle_stage == "deleted":
            raise ConfigError(
                f"MLflow's experiment {found.name!r} is deleted, and takes no runs. Restore it "
                f"with `mlflow experiments restore -x {found.experiment_id}`, or {advice}"
            )
        return found.experiment_id

    def _connect(self, warn: Callable[[str], None]) -> "_Connection":
        return _Connection(self, warn)


class _Connection:
    """It uses a client of its own, so MLflow's active run stays the user's."""

    def __init__(self, tracker: MLflow, warn: Callable[[str], None]) -> None:
        self._tracker = tracker
        self._warn = warn
        self._lacks_text = False

    def open(self, run: TrackedRun) -> Mark:
        self._client = client = self._tracker._new_client()
        experiment = self._experiment()
        tags = {_ID_TAG: run.id}
        found = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run.id}'")
        held = found[0] if found else client.create_run(experiment, tags=tags)
        self._id = held.info.run_id
        # A new name replaces the old one. Without one, a name given in MLflow stays.
        name = self._tracker.name or (None if held.data.params else run.folder.name)
        client.update_run(self._id, "RUNNING", name)
        self._describe(run, held.data.params, held.data.tags)
        newest = {metric.key: metric for metric in held.data.to_proto().metrics}
        self._steps = {key: metric.step for key, metric in newest.items()}
        self._keys: dict[str, str] = {}
        step = self._steps.get(_LAST, 0)
        return Mark(step, newest["loss"].value if self._steps.get("loss") == step else None)

    def send(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        metrics = []
        texts = {}
        for row in rows:
            step = row["step"]
            for name, value in sorted(metrics_of(row).items(), key=lambda item: item[0] == _LAST):
                if isinstance(value, str):
                    texts[f"text/{_flat_name(name)}/step-{step:08d}.txt"] = storable(value)
                # A file store may have taken a part of a batch.
                elif step > self._steps[key := self._key(name)]:
                    metrics.append(Metric(key, float(value), int(1000 * row["time"]), step))
        trouble = self._send_texts(texts)
        self._client.log_batch(self._id, metrics, synchronous=True)
        if trouble and not self._lacks_text:
            self._lacks_text = True
            self._warn(
                f"MLflow takes numbers, but its artifact store has refused text ({trouble}). "
                "The history has that text"
            )

    def close(self, state: str) -> None:
        if state in _STATUS:
            self._client.set_tag(self._id, "elastic.state", state, synchronous=True)
            self._client.set_terminated(self._id, _STATUS[state])

    def _experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        if found := self._tracker._find_experiment(self._client):
            return found
        try:
            return self._client.create_experiment(self._tracker._experiment_name())
        except MlflowException:
            if found := self._tracker._find_experiment(self._client):  # another trial was quicker
                return found
            raise

    def _describe(self, run: TrackedRun, params: dict[str, str], old_tags: dict[str, str]) -> None:
        from mlflow.entities import Param, RunTag

        settings = {_flat_name(key): _cut(value) for key, value in _leaves("", run.settings)}
        tags = {_flat_name(key): _cut(value) for key, value in self._tracker.tags.items()}
        tags |= {"elastic.folder": _cut(run.folder), "elastic.state": "running"}
        # MLflow's params cannot change, and a resume's settings can.
        for key, value in settings.items():
            if params.get(key, value) != value or f"now.{key}" in old_tags:
                tags[f"now.{key}"] = value
        self._client.log_batch(
            self._id,
            params=[Param(key, value) for key, value in settings.items() if key not in params],
            tags=[RunTag(key, value) for key, value in tags.items()],
            synchronous=True,
        )

    def _key(self, name: str) -> str:
        """The metric's name in MLflow. Slashes stay if a file store can have them as folders."""
        if name not in self._keys:
            fits = all(part == _flat_name(part) for part in name.split("/"))
            fits = fits and len(name.encode()) <= _NAME_BYTES
            clashes = any(
                name.startswith(f"{other}/") or other.startswith(f"{name}/")
                for other in {*self._steps, _LAST}
            )
            self._keys[name] = name if fits and not clashes else _renamed(name)
            self._steps.setdefault(self._keys[name], 0)
        return self._keys[name]

    def _send_texts(self, texts: dict[str, str]) -> str | None:
        """Artifacts may lie in a store of their own, whose trouble must not hold up the numbers."""
        try:
            for file, text in texts.items():
                self._client.log_text(self._id, text, file)
        except Exception as error:
            return described(error)
        return None


def _is_sqlite(uri: str) -> bool:
    return uri.startswith(("sqlite:", "sqlite+"))


def _local_path(uri: str) -> str | None:
    """The file or folder of a store that is one."""
    scheme, colon, rest = uri.partition(":")
    if _is_sqlite(uri):
        return unquote(rest.removeprefix("///").partition("?")[0])
    if scheme == "file":
        return unquote(urlsplit(uri).path)
    return None if colon or uri.startswith("databricks") else uri


def _flat_name(name: str) -> str:
    """`name`, if MLflow takes it as a key and as one part of a path."""
    fits = re.fullmatch(r"(?!\.\.|\.\Z)[\w.\- ]+", name) and len(name.encode()) <= _NAME_BYTES
    return name if fits else _renamed(name)


def _renamed(name: str) -> str:
    """The digest keeps `acc@1` and `acc#1` apart."""
    plain = re.sub(r"^\.|[^\w.\- ]", "_", name).encode()[:_NAME_BYTES].decode(errors="ignore")
    return f"{plain}-{digest(name, 6)}"


def _cut(value: object) -> str:
    return storable(str(value))[:_VALUE_CHARACTERS]


def _leaves(prefix: str, section: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _leaves(f"{prefix}{key}.", value)
        else:
            yield f"{prefix}{key}", value
