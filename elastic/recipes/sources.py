"""Where a text recipe's arguments say its text is: at one path, or in a mixture of sources."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import elastic.data
from elastic import ConfigError, TaskError
from elastic.recipes.arguments import converted
from elastic.util.credentials import without_credentials

Location = str | os.PathLike[str]
PathArgument = Location | Mapping[str, Location | Mapping[str, Any]]
"""A recipe's `path`. A mapping is a mixture: each name has a path, or a source's settings."""

HUB_DATASET = re.compile(r"hf://datasets/(?P<name>[\w.-]+/[\w.-]+)(@(?P<revision>[^/]+))?/?")
_KEYS = ("path", "weight", "text_field", "stream", "subset", "split")


@dataclass(frozen=True, repr=False)
class TextSource:
    path: str
    weight: float
    text_field: str
    stream: bool
    subset: str | None
    split: str | None

    def __repr__(self) -> str:
        return without_credentials(self.path)


def absolute(path: Any) -> Any:
    """`path` with each local path in it absolute: workers need not share this current folder."""
    if isinstance(path, Mapping):
        return {name: _absolute_source(source) for name, source in path.items()}
    if not path or not isinstance(path, str | os.PathLike):
        return path  # for the checks to name
    path = os.path.expanduser(path)
    return path if "://" in path else os.path.abspath(path)


def _absolute_source(source: Any) -> Any:
    if not isinstance(source, Mapping):
        return absolute(source)
    return {key: absolute(value) if key == "path" else value for key, value in source.items()}


def sources_of(task: Any, text_field: str) -> TextSource | dict[str, TextSource] | None:
    """What the recipe packs. None for a plain `path`, which it reads whole and does not pack."""
    recipe = type(task).__name__
    shared = {"text_field": text_field, "stream": bool(task.stream)}
    own = {"subset": task.subset, "split": task.split}
    if not isinstance(task.path, Mapping):
        source = _source(f"{recipe}: ", {"path": task.path, **shared, **own})
        return source if source.stream else None
    for key, value in own.items():
        if value is not None:
            raise ConfigError(f"{recipe}: path is a mixture, so {key} belongs in a source of it.")
    if not task.path or "path" in task.path:
        raise ConfigError(
            f"{recipe}: a mapping as path is a mixture, and needs a name for each source: "
            "{web: {path: ..., weight: 3}, books: {path: ..., weight: 1}}."
        )
    sources = {}
    weighed = set()
    for name, given in task.path.items():
        settings = given if isinstance(given, Mapping) else {"path": given}
        on_hub = {"stream": True} if HUB_DATASET.fullmatch(str(settings.get("path"))) else {}
        sources[name] = _source(f"{recipe}: path.{name}.", {**shared, **on_hub, **settings})
        weighed.add("weight" in settings)
    if len(weighed) > 1:
        raise ConfigError(f"{recipe}: only some sources in path have a weight. Give each one.")
    try:
        mixture = elastic.data.Mixture(sources, {n: each.weight for n, each in sources.items()})
    except TaskError as error:
        raise ConfigError(f"{recipe}: path: {str(error).removeprefix('Mixture: ')}") from None
    return mixture.sources


def _source(where: str, settings: Mapping[str, Any]) -> TextSource:
    def wrong(key: str, wanted: str) -> ConfigError:
        shown = without_credentials(repr(settings.get(key)))
        return ConfigError(f"{where}{key} is {shown}. Give {wanted}.")

    for key in settings:
        if key not in _KEYS:
            hint = " A revision goes at the path's end: NAME@REVISION." if key == "revision" else ""
            raise ConfigError(f"{where}{key} is unknown. A source takes {', '.join(_KEYS)}.{hint}")
    for key in ("path", "text_field"):
        if not settings.get(key) or not isinstance(settings[key], str | os.PathLike):
            raise wrong(key, "it as text")
    stream = converted(converted(settings["stream"], bool), int)
    if stream not in (True, False):
        raise wrong("stream", "true or false")
    for key in ("subset", "split"):
        if settings.get(key) is None:
            continue
        if not isinstance(settings[key], str):
            raise wrong(key, "it as text, in quotes if it looks like a number")
        if not (stream and HUB_DATASET.fullmatch(settings["path"])):
            raise wrong(key, "it only with stream: true and a path like hf://datasets/OWNER/NAME")
    return TextSource(
        path=settings["path"],
        weight=converted(settings.get("weight", 1), float),
        text_field=settings["text_field"],
        stream=bool(stream),
        subset=settings.get("subset"),
        split=settings.get("split"),
    )
