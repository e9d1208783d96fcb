"""Reads YAML, as people save it, into a tree whose unquoted scalars are still text."""

import re
from collections.abc import Callable
from typing import Any

import yaml

from elastic.config.scalars import Bare, is_null
from elastic.config.tree import MAX_BYTES, MAX_DEPTH, Budget, KeyPath, Places, dotted
from elastic.errors import ConfigError
from elastic.util.text import decode

_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufffe\uffff]")
_ODD_SPACE = "[\xa0\u2000-\u200b\u202f\u3000\ufeff]"
_UNREADABLE = "\U0010fffd"  # Marks a byte of an unknown code page, which only a comment may hold.
_RETYPE = "this line holds a non-breaking or invisible space. Retype its spaces."
# The usual causes of a syntax error, by the look of its line and, below that, PyYAML's message.
_CAUSES = {
    r"^ *\t": "this line is indented with a tab, and others with spaces. Indent with spaces.",
    _ODD_SPACE: _RETYPE,
    r"\\.*\n.*quoted": "a backslash starts an escape in double quotes. Use single quotes.",
    r"\n.*nesting depth": f"the config nests deeper than the limit of {MAX_DEPTH} levels.",
}


def read_yaml_file(path: str, places: Places) -> Any:
    places[()] = path
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            advice = "Keep bulk data in a file that the Task opens."
            raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. {advice}")
        text = decode(data, path)
    except UnicodeError:
        text = re.sub("[\udc80-\udcff]", _UNREADABLE, data.decode(errors="surrogateescape"))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read the config {path}: {reason}.") from None
    text = re.sub("\r{1,63}+\n|\r", "\n", text).lstrip("\ufeff").rstrip("\x1a\x00")
    return YamlReader(places, lambda line: f"{path}, line {line + 1}").read(text, ())


class YamlReader:
    """Builds a tree from PyYAML's events, so that limits hold before anything large exists."""

    def __init__(self, places: Places, place_of_line: Callable[[int], str]) -> None:
        self._budget = Budget(places)
        self._place_of_line = place_of_line
        self._anchors: dict[Any, Any] = {}
        self._line = 0

    def read(self, text: str, path: KeyPath) -> Any:
        """The tree of the one document in `text`, which will sit at `path` in the config."""
        if found := _CONTROL.search(text):
            self._line = text.count("\n", 0, found.start())
            raise self._error(f"YAML cannot hold the control character {found[0]!a}. Remove it.")
        # Editors leave tabs on blank lines and before comments, where YAML forbids them.
        text = re.sub(r"(?m)^ *\t[ \t]*(?=#|$)", "", text)
        # Tabs alone leave no doubt about depth. Beside spaces, or in a block of text, they do.
        if not re.search(r"(?m)^ +[^ #\n]|\s[|>][-+0-9]{0,2}[ \t]*(#|$)", text):
            text = re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text)
        self._events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        nodes = (event for event in self._events if isinstance(event, yaml.NodeEvent))
        # The parser gives an empty document an empty, unquoted scalar.
        documents = (n for n in nodes if getattr(n, "value", True) or getattr(n, "style", None))
        try:
            tree = self._node(first, path) if (first := next(documents, None)) else {}
            if second := next(documents, None):
                self._line = second.start_mark.line
                raise self._error("a second YAML document starts here. Remove the `---`.")
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text) from None
        except (yaml.YAMLError, UnicodeError):
            raise self._error("this is not valid Unicode text. Retype it.") from None
        return tree

    def _node(self, event: Any, path: KeyPath) -> Any:
        self._line = event.start_mark.line
        if isinstance(event, yaml.AliasEvent):
            if (name := event.anchor) not in self._anchors:
                raise self._error(f"no finished &{name} comes before *{name}. For text, quote it.")
            return self._budget.copy(self._anchors[name], path)
        self._budget.spend(path, getattr(event, "value", None))
        kind = (event.tag or "").removeprefix("tag:yaml.org,2002:")
        if kind not in ("", "!", "str", "int", "float", "bool", "null", "map", "seq"):
            raise self._error(f"the tag {event.tag} is not supported. Give a plain value.")
        node: Any = []
        if isinstance(event, yaml.ScalarEvent):
            bare = kind in ("int", "float", "bool", "null") or not (kind or event.style)
            node = Bare(self._text(event)) if bare else self._text(event)
        elif isinstance(event, yaml.MappingStartEvent):
            node = self._mapping(path)
        else:
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                node.append(self._node(item, (*path, len(node))))
        self._anchors[event.anchor] = node
        return node

    def _mapping(self, path: KeyPath) -> dict[Any, Any]:
        places = self._budget.places
        own: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            self._line = event.start_mark.line
            if not isinstance(event, yaml.ScalarEvent) or len(event.value) > 1024:
                raise self._error("a key must be a word. If this is text, quote it.")
            is_number = not event.style and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", event.value)
            key = int(event.value) if is_number else self._text(event)
            here = (*path, key)
            if key in own:
                raise self._error(f"{dotted(here)} is given twice (also {places[here]}). Keep one.")
            places[here] = self._place_of_line(self._line)
            value = self._node(next(self._events), here)
            if key != "<<" or event.style:
                own[key] = value
                continue
            for part in value if isinstance(value, list) else [value]:
                if not isinstance(part, dict) and not is_null(part):
                    raise places.error(here, "takes a mapping, or a list of mappings.")
                merged = merged if is_null(part) else part | merged
        return merged | own

    def _text(self, event: Any) -> str:
        if _UNREADABLE in event.value:
            raise self._error("this is not Unicode or Western text. Save the file as UTF-8.")
        unquoted = "" if event.style else event.value
        if re.match("[\u201c\u201d\u201e\u2018\u2019]", unquoted):
            raise self._error("YAML takes no curly quotes. Use straight ones.")
        if re.search(rf"^{_ODD_SPACE}|{_ODD_SPACE}\Z|:\xa0", unquoted):
            raise self._error(_RETYPE)
        return event.value

    def _syntax_error(self, error: Any, text: str) -> ConfigError:
        self._line = (error.problem_mark or error.context_mark).line
        line = text.split("\n")[: self._line + 1][-1] + f"\n{error.context} {error.problem}"
        causes = (cause for look, cause in _CAUSES.items() if re.search(look, line))
        begun = error.context_mark and f" ({error.context} from line {error.context_mark.line + 1})"
        return self._error(
            next(causes, None)
            or f"not valid YAML: {error.problem}{begun or ''}. Check the indentation and the space "
            "after each colon, and quote a value that holds `: ` or starts with a sign like * or {."
        )

    def _error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self._place_of_line(self._line)}: {problem}")
