"""Checks a config: types and ranges with pydantic, then the rules between settings."""

import re
from collections.abc import Iterator
from dataclasses import asdict, is_dataclass
from difflib import get_close_matches
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from elastic.config.scalars import is_null, typed
from elastic.config.schema import Config
from elastic.config.tree import KeyPath, Places, dotted, find
from elastic.util.addresses import is_loopback
from elastic.util.credentials import without_credentials

# pydantic takes options for a standard dataclass only by way of a type that holds it.
_ADAPTER: Any = TypeAdapter(Config | None, config=dict(strict=True, revalidate_instances="always"))
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most"}
# Replacements for those of pydantic's words that speak of Python and not of a config.
_WORDING = {
    "an instance of .*|a valid dictionary": "`key: value` pairs, with a space after each colon",
    "a valid boolean": "true or false",
    "a valid integer": "a whole number",
    "a valid number": "a number",
    "a valid string": "text (put it in quotes)",
    "less than 922.*": "finite and below 2**63",
    "Input should be |'": "",
}
# What other trainers call a setting, where the spelling alone would not lead to it.
_SYNONYMS = {
    "train.global_batch_size": ["batch_size"],
    "train.micro_batch_size": ["gradient_accumulation_steps"],
    "train.clip_norm": ["max_grad_norm"],
    "scaling.max_workers": ["num_workers", "workers"],
    "run.storage_path": ["output_dir"],
    "track.project": ["experiment", "experiment_name"],
    "track.mlflow_uri": ["uri", "tracking_uri"],
    "task.lr": ["lr", "learning_rate"],
    "task._target_": ["_target_"],
}


def checked(tree: Any, places: Places, from_env: list[KeyPath]) -> Config:
    """The Config that a resolved tree describes. Errors hide the values under `from_env`."""
    try:
        config = _ADAPTER.validate_python(_unchecked(Config, tree, (), places))
    except ValidationError as error:
        raise places.error(*_explained(error.errors(), tree, from_env)) from None
    for key, *problem in _broken_rules(config):
        raise places.error(tuple(key.split(".")), " ".join(problem))
    return config


def range_of(section: type, key: str) -> str:
    """The range of a setting in words, which are empty if it has none."""
    field = _ADAPTER.json_schema()["$defs"][section.__name__]["properties"][key]
    ends = field.get("anyOf", [field.get("additionalProperties", field)])[0]
    return " and ".join(f"{_BOUNDS[end]} {ends[end]:,.10g}" for end in _BOUNDS if end in ends)


def _unchecked(hint: Any, value: Any, path: KeyPath, places: Places) -> Any:
    """`value` in the schema's dataclasses, with its spellings read."""
    hints = get_type_hints(hint) if is_dataclass(hint) else {}
    if not hints or not isinstance(given := {} if is_null(value) else value, dict):
        return typed(value, hint)
    for key in (key for key in given if key not in hints):
        raise places.error((*path, key), f"is not a setting. {_suggestion(key, path, hints)}")
    return hint(**{key: _unchecked(hints[key], given[key], (*path, key), places) for key in given})


def _suggestion(key: Any, section: KeyPath, siblings: dict[str, Any]) -> str:
    name = re.sub("[- ]", "_", str(key)[:100].strip().lower())
    sections = asdict(Config())
    homes = {key: f"{section}.{key}" for section, keys in sections.items() for key in keys}
    if name in homes.values() or name.startswith("task."):
        return "Write `{1}` inside the section `{0}`.".format(*name.split(".", 1))
    if name in sections and name not in siblings:
        return f"`{name}` is a section of its own: do not indent it."
    if name in homes and name not in siblings:
        return f"It belongs in another section: did you mean {homes[name]}?"
    close = [setting for setting, synonyms in _SYNONYMS.items() if name in synonyms]
    close += [dotted((*section, key)) for key in get_close_matches(name, siblings)]
    close += [homes[key] for key in get_close_matches(name, homes, cutoff=0.75)]
    listing = f"Here go: {', '.join(siblings)}. A Task's own arguments go under `task`."
    return f"Did you mean {close[0]}?" if close else listing


def _explained(faults: Any, tree: Any, from_env: list[KeyPath]) -> tuple[KeyPath, str]:
    """The key and problem of pydantic's first error. A union has one error for each member."""
    path = faults[0]["loc"][:2] if find(tree, faults[0]["loc"]) is ... else faults[0]["loc"]
    if isinstance(value := faults[0]["input"], str) and value == "???":
        return path, "is required. Give it a value."
    wanted = [fault["msg"] for fault in faults if fault["loc"][: len(path)] == path]
    if faults[0]["type"] in ("greater_than", "greater_than_equal", "less_than_equal"):
        wanted = [range_of(get_type_hints(Config)[path[0]], path[1])]
    for words, ours in _WORDING.items():
        wanted = [re.sub(words, ours, text.replace("', ", " or ")) for text in wanted]
    shown = "empty" if value is None else without_credentials(repr(value))[:80]
    if any(path[: len(key)] == key for key in from_env):
        shown = "the value from the environment"
    elif isinstance(value, dict | list) or len(path) < 2:
        shown = {"dict": "a section", "list": "a list"}.get(type(value).__name__, "a single value")
    comma = " (with no comma)" if re.fullmatch(r"'[\d.]+,.*", shown) else ""
    return path, f"must be {' or '.join(wanted)}{comma}, not {shown}."


def _broken_rules(config: Config) -> Iterator[tuple[str, ...]]:
    """The key, problem and advice for each broken rule that no type or range expresses."""
    control = config.control
    for section in ("run", "control", "track"):
        for key, value in vars(getattr(config, section)).items():
            if isinstance(value, str) and re.search(r"\A\s*\Z|[\x00-\x1f\x7f]", value):
                yield f"{section}.{key}", "is blank or holds a control character. Retype it."
    name = config.run.name or ""
    if re.search(r"[/\\?#%\ud800-\udfff]|^[.\s]|\s$", name) or len(name.encode()) > 200:
        rule = "up to 200 bytes, without / \\ ? # %, a leading dot or spaces at its ends."
        yield "run.name", "must be one folder's name:", rule, "Parents go in run.storage_path."
    if (control.tls_cert is None) != (control.tls_key is None):
        yield "control.tls_cert", "and control.tls_key go together. Give both or neither."
    if control.enabled and control.tls_cert is None and not is_loopback(control.host.lower()):
        advice = "Give control.tls_cert and control.tls_key, or use 127.0.0.1."
        yield "control.host", f"({control.host}) is open to other machines and needs TLS.", advice
    if (endpoint := config.faults.preemption_endpoint) is not None:
        key = "faults.preemption_endpoint"
        if not _is_origin(endpoint):
            yield key, "must be http://HOST or https://HOST, with at most a :PORT after it."
        if config.faults.preemption_notices is None:
            advice = "Set faults.preemption_notices to aws, gcp or azure, or remove the endpoint."
            yield key, "is given without a cloud.", advice
    track = config.track
    is_undecided = track.mlflow is None and track.wandb is None
    if is_undecided and not (track.uses_mlflow or track.uses_wandb):
        for key in (key for key in ("project", "name", "tags") if getattr(track, key)):
            yield f"track.{key}", "is given without a tracker.", "Set track.mlflow or track.wandb."

    if config.train.steps is None and config.train.epochs is None:
        yield "train", "needs a length: give train.steps or train.epochs."
    if config.train.steps and config.train.epochs:
        yield "train.steps", "and train.epochs are both given. Remove one, or set it to null."
    size = config.train.global_batch_size
    if (micro := config.train.micro_batch_size) > size:
        advice = f"A step's batch is cut into micro-batches, so use {size} or less."
        yield "train.micro_batch_size", f"({micro}) exceeds train.global_batch_size.", advice
    if (count := -(-size // micro)) % (shard := config.mesh.shard):
        problem = f"({size}) makes {count} micro-batches, no multiple of mesh.shard ({shard})."
        even = "" if size % shard else f", or a train.micro_batch_size of {size // shard}"
        yield "train.global_batch_size", problem, f"Use {_nearest(size, shard * micro)}{even}."

    if config.run.local and config.mesh.size > 1:
        problem = f"trains in one process, and this mesh needs {config.mesh.size}."
        yield "run.local", problem, "Set mesh.shard and mesh.tensor to 1 for it."
    if config.run.local and config.run.detached:
        problem = "needs a Ray cluster to train on, and run.local trains in this process."
        yield "run.detached", problem, "Switch one of them off."
    for key in ("min_workers", "max_workers"):
        if (workers := getattr(config, key)) % (replica := config.mesh.size):
            problem = f"({workers}) is no multiple of mesh.shard x mesh.tensor ({replica})."
            yield f"scaling.{key}", problem, f"Use {_nearest(workers, replica)}."
    if config.max_workers < config.min_workers:
        problem = f"({config.max_workers}) is below scaling.min_workers ({config.min_workers})."
        yield "scaling.max_workers", problem, "Raise the one or lower the other."
    own_keys = {"CPU": "scaling.cpus_per_worker", "GPU": "scaling.use_gpu and gpus_per_worker"}
    for name in config.scaling.resources_per_worker:
        key = f"scaling.resources_per_worker.{name}"
        if name.upper() in own_keys:
            yield key, f"is not a custom resource. Use {own_keys[name.upper()]}."
        if name == "object_store_memory":
            yield key, "cannot be reserved in Ray. For a worker's own bytes, use `memory`."


def _is_origin(url: str) -> bool:
    """Whether it is an HTTP URL of a host and perhaps a port, with no user, path or query."""
    found = re.fullmatch(r"(?ai)https?://(?:[\w.-]+|\[[\da-f:.]+\])(?::(\d{1,5}))?/?", url)
    return found is not None and 0 < int(found[1] or 80) < 65536


def _nearest(number: int, factor: int) -> str:
    """The multiples of `factor` on either side of `number`, in words."""
    below = number // factor * factor
    return f"{below} or {below + factor}" if below else str(factor)
