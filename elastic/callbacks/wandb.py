"""`WandB`: a run's history, settings and end, in Weights & Biases."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from elastic.callbacks.sender import described
from elastic.callbacks.tracked_run import Mark, Row, TrackedRun, metrics_of
from elastic.callbacks.tracker import Tracker, require_lasting
from elastic.callbacks.wandb_files import last_row
from elastic.errors import ConfigError
from elastic.protocol.records import storable
from elastic.util.printable import excerpt, printable
from elastic.util.private_names import if_still_there

_TEXT_CHARACTERS = 10_000
_TAG_CHARACTERS = 64
_DIR = "`dir` (track.wandb_dir in a config)"
# The command line, the console and a git remote may hold secrets. The driver's load says nothing
# about the workers'.
_NOTHING_ELSE: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class WandB(Tracker):
    """Keeps one W&B run for one of ours, with each step once.

    What is not given is W&B's own choice, such as WANDB_PROJECT or WANDB_MODE, but `name` is by
    default that of the run's folder. The key comes from `wandb login` or WANDB_API_KEY.
    """

    _library = "wandb"

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        *,
        name: str | None = None,
        group: str | None = None,
        tags: Mapping[str, Any] | None = None,
        mode: Literal["online", "offline"] | None = None,
        dir: str | os.PathLike[str] | None = None,
        timeout_s: float = 30.0,
    ) -> None:
        if mode not in ("online", "offline", None):
            raise ConfigError(f"WandB: mode is {mode!r}. Give 'online' or 'offline'.")
        super().__init__(name, tags, timeout_s)
        self.project = project
        self.entity = entity
        self.group = group
        self.mode = mode
        self.dir = None if dir is None else os.path.expanduser(dir)

    def _check(self) -> None:
        import wandb

        if tuple(map(int, wandb.__version__.split(".")[:2])) < (0, 32):
            raise ConfigError(
                f"WandB needs wandb 0.32 or later, and this is {wandb.__version__}. "
                "Upgrade it with: pip install 'elastic-trainer[wandb]'"
            )
        try:
            self._settings()
            own = wandb.setup().settings
            is_online = own.mode == "online" and self.mode != "offline"
            # Else W&B would ask for a key on the terminal, from the sender's thread.
            lacks_key = is_online and not (wandb.run or wandb.login(verify=False, prompt=False))
        except (wandb.Error, ValueError) as error:
            raise ConfigError(f"WandB cannot use its settings. {described(error)}.") from None
        if lacks_key:
            raise ConfigError(
                "WandB has no key. Run `wandb login`, or set WANDB_API_KEY; or work without a "
                "server, with mode='offline' (track.wandb_mode in a config)."
            )
        folder = self.dir or own.root_dir
        is_offline = (self.mode or own.mode) in ("offline", "dryrun")
        if is_offline:
            require_lasting("WandB", folder, f"Give an absolute path as its {_DIR}.")
        if is_offline or self.dir:
            _require_writable(folder)

    def _settings(self) -> Any:
        import wandb

        tags = [f"{key}={value}"[:_TAG_CHARACTERS] for key, value in self.tags.items()]
        given: dict[str, Any] = {
            "project": self.project,
            "entity": self.entity,
            "run_group": self.group,
            "run_tags": tuple(tags),
            "mode": self.mode,
            "root_dir": self.dir,
            "init_timeout": self.timeout_s,  # Python's exit waits for an `init` under way
            "finish_timeout": self.timeout_s,
            "finish_timeout_raises": True,
        }
        return wandb.Settings(**{k: v for k, v in given.items() if v}, **_NOTHING_ELSE)

    def _connect(self, warn: Callable[[str], None]) -> "_Connection":
        return _Connection(self)


class _Connection:
    """It has a W&B run of its own, so `wandb.run` stays the user's."""

    def __init__(self, tracker: WandB) -> None:
        self._tracker = tracker
        self._run: Any = None

    def open(self, run: TrackedRun) -> Mark:
        if self._run is None:
            self._run = self._init(run)
        settings = run.settings | {"folder": storable(str(run.folder))}
        self._run.config.update(settings, allow_val_change=True)
        step = max(0, self._run.step - 1)
        summary = self._run.summary  # after a kill, it may be behind the history
        marks = [Mark(step, _number(summary.get("loss")) if summary.get("_step") == step else None)]
        if self._run.offline:  # each `fit()` has a file of its own, and no server knows of them
            files = Path(self._run.settings.wandb_dir).glob(f"*/run-{run.id}.wandb")
            rows = filter(None, map(last_row, files))
            marks += [Mark(row["_step"], _number(row.get("loss"))) for row in rows]
        return max(marks, key=lambda mark: mark.step)

    def send(self, rows: list[Row]) -> None:
        for row in rows:
            values = {
                _key(name): excerpt(value, _TEXT_CHARACTERS) if isinstance(value, str) else value
                for name, value in metrics_of(row).items()
            }
            self._run.log(values | {"_timestamp": row["time"]}, step=row["step"], commit=True)

    def close(self, state: str) -> None:
        self._run.summary["elastic_state"] = state
        self._run.finish(exit_code=int(state == "failed"))

    def _init(self, run: TrackedRun) -> Any:
        import wandb

        try:
            return wandb.init(
                id=run.id,
                name=self._tracker.name or run.folder.name,
                resume="allow",
                reinit="create_new",
                settings=self._tracker._settings(),
            )
        except Exception:
            # W&B's helper process keeps the id of a failed `init` or a killed driver "in use".
            with if_still_there("wandb", "A W&B run that could not start is not tried again."):
                wandb.setup().assert_service().inform_finish(run.id)
            raise


def _require_writable(folder: str) -> None:
    """Else W&B would write to the temporary folder, where an offline run gets lost."""
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(
            f"WandB cannot write to {printable(folder)}: {error.strerror}. Give another {_DIR}."
        ) from None


def _key(name: str) -> str:
    """Names such as `_step` are W&B's own."""
    return storable(f"task/{name}" if name[:1] in ("", "_") else name)


def _number(value: object) -> float | None:
    return value if isinstance(value, int | float) else None
