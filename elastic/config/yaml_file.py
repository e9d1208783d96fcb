"""YAML, as people save it, to a tree whose unquoted scalars are still text."""

import re
from collections.abc import Callable
from typing import Any

import yaml

from elastic.config.scalars import is_null
from elastic.config.tree import MAX_BYTES, MAX_DEPTH, Budget, KeyPath, Leaf, Places, dotted, to_tree
from elastic.errors import ConfigError
from elastic.util.text_encoding import declared_encoding, not_western

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufffe\uffff]")
_ODD_SPACE = re.compile("[\xa0\u2000-\u200b\u202f\u3000\ufeff]")
_CURLY_QUOTES = "\u201c\u201d\u201e\u2018\u2019"


def read_yaml_file(path: str, places: Places) -> Any:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read the config {path}: {reason}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(
            f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB for a config. Keep bulk "
            "data in a file that the Task opens."
        )
    places[()] = path
    text, guessed = _decode(data, path)
    return parse_yaml(text, (), places, lambda line: f"{path}, line {line}", guessed)


def _decode(data: bytes, path: str) -> tuple[str, bool]:
    """The text, and whether its encoding is a guess."""
    declared = declared_encoding(data)
    try:
        text, guessed = data.decode(declared or "utf-8"), False
    except UnicodeDecodeError as error:
        if declared:
            line = error.object[: error.start].count(b"\n") + 1
            raise ConfigError(
                f"{path}, line {line}: the file starts as {declared} but does not go on so. "
                "Save it as UTF-8."
            ) from None
        text, guessed = data.decode("cp1252", errors="replace"), True
    text = re.sub("\r+\n|\r", "\n", text) if "\r" * 64 not in text else text.replace("\r", "\n")
    return text.lstrip("\ufeff").rstrip("\x1a\x00"), guessed


def parse_yaml(
    text: str, path: KeyPath, places: Places, place: Callable[[int], str], guessed: bool = False
) -> Any:
    """The tree of one YAML document, which will sit at `path`. `place` names a line of it."""
    if found := _CONTROL.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise ConfigError(
            f"{place(line)}: YAML cannot hold the control character U+{ord(found[0]):04X}. "
            "Remove it, and check that this is a text file."
        )
    # Editors leave tabs on blank lines and before comments, where YAML forbids them.
    text = re.sub(r"(?m)^ *\t[ \t]*(?=#|$)", "", text)
    # Tabs alone leave no doubt about depth. Beside spaces, or in a block of text, they do.
    if not re.search(r"(?m)^ +[^ #\n]|\s[|>][-+0-9]{0,2}[ \t]*(#|$)", text):
        text = re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text)
    try:
        return _Builder(text, places, place, guessed).document(path)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        number = mark.line if mark else 0
        lines = text.split("\n")
        cause = _cause(error, lines[number] if number < len(lines) else "")
        raise ConfigError(f"{place(number + 1)}: {cause}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise ConfigError(f"{place(1)}: this is not YAML: {error}") from None


def _cause(error: yaml.MarkedYAMLError, line: str) -> str:
    if re.match(r" *\t", line):
        return "this line is indented with a tab, and others with spaces. Indent with spaces."
    if _ODD_SPACE.search(line):
        return "this line holds a non-breaking or invisible space. Retype its spaces."
    if re.search(r'"[^"]*\\', line) and "quoted scalar" in (error.context or ""):
        return "a backslash starts an escape in double quotes. Put the value in single quotes."
    if "nesting depth" in (error.problem or ""):
        return f"the config nests deeper than the limit of {MAX_DEPTH} levels."
    begun = ""
    if error.context and error.context_mark:
        begun = f" ({error.context} from line {error.context_mark.line + 1})"
    return (
        f"not valid YAML: {error.problem}{begun}. Check the indentation and the space after each "
        "colon, and quote a value that holds `: ` or starts with a sign such as * or {."
    )


class _Builder:
    """Works on the parser's events, so that limits hold before anything deep or large exists."""

    def __init__(self, text: str, places: Places, place: Callable[[int], str], guessed: bool):
        self._events = yaml.parse(text, Loader=_LOADER)
        self._places, self._place, self._guessed = places, place, guessed
        self._budget = Budget(places)
        self._anchors: dict[str, Any] = {}

    def document(self, path: KeyPath) -> Any:
        tree = None
        for event in self._events:
            if not isinstance(event, yaml.NodeEvent):
                continue
            if isinstance(event, yaml.ScalarEvent) and not event.value and not event.style:
                continue
            if tree is not None:
                raise self._error(event, "a second YAML document starts here. Remove the `---`.")
            tree = self._node(event, path)
        return {} if tree is None else tree

    def _node(self, event: Any, path: KeyPath) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(
                    event,
                    f"*{event.anchor} is an alias, but no finished &{event.anchor} comes before "
                    "it. If it is text, quote it.",
                )
            return to_tree(self._anchors[str(event.anchor)], self._budget, path)
        self._budget.spend(path, getattr(event, "value", None))
        kind = (event.tag or "").removeprefix(_TAG)
        if kind not in ("", "!", "str", "int", "float", "bool", "null", "map", "seq"):
            raise self._error(event, f"the tag {event.tag} is not supported. Give a plain value.")
        node: Any
        if isinstance(event, yaml.ScalarEvent):
            bare = kind in ("int", "float", "bool", "null") or not (kind or event.style)
            node = Leaf(self._text(event), bare=bare)
        elif isinstance(event, yaml.MappingStartEvent):
            node = self._mapping(path)
        else:
            node = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                node.append(self._node(item, (*path, len(node))))
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _mapping(self, path: KeyPath) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent) or len(event.value) > 1024:
                raise self._error(event, "a key must be a word. If this is text, quote it.")
            key: Any = self._text(event)
            if not event.style and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", key):
                key = int(key)
            here = (*path, key)
            if key in own:
                raise self._error(
                    event, f"{dotted(here)} is given twice (also {self._places[here]}). Keep one."
                )
            self._places[here] = self._place(_line(event))
            value = self._node(next(self._events), here)
            if key != "<<" or event.style:
                own[key] = value
                continue
            for part in value if isinstance(value, list) else [value]:
                if isinstance(part, dict):
                    merged = part | merged
                elif not is_null(part):
                    raise self._error(event, "`<<` takes a mapping, or a list of mappings.")
        return merged | own

    def _text(self, event: Any) -> str:
        text = event.value
        if self._guessed and not_western(text) is not None:
            raise self._error(
                event, "this is neither UTF-8 nor Western Windows text. Save the file as UTF-8."
            )
        if text and not event.style:
            if text[0] in _CURLY_QUOTES:
                raise self._error(event, "YAML takes no curly quotes. Use straight ones.")
            if _ODD_SPACE.search(text[0] + text[-1]) or re.search(":\xa0", text):
                raise self._error(
                    event, "this line holds a non-breaking or invisible space. Retype its spaces."
                )
        return text

    def _error(self, event: Any, problem: str) -> ConfigError:
        return ConfigError(f"{self._place(_line(event))}: {problem}")


def _line(event: Any) -> int:
    return event.start_mark.line + 1
