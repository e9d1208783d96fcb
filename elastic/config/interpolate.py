"""Resolves `${...}` once, within limits, and notes what came from the environment.

OmegaConf expands references with no bound, so they are followed here. Resolvers (`oc.env`, or
one that the user registered) stay OmegaConf's, and are called one at a time.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from elastic.config.scalars import as_untyped
from elastic.config.schema import Config
from elastic.config.tree import Budget, KeyPath, Leaf, Places, dotted, key_in, leaves, to_tree
from elastic.errors import ConfigError

MAX_CHAIN = 64
MAX_CALLS = 1_000
MAX_CALL_LENGTH = 4_096

_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
_CALL = re.compile(r"\s*([A-Za-z_][\w.-]*)\s*:")


def escape(text: str) -> str:
    """Text that resolves to `text`."""
    return _OPENING.sub(lambda found: found[1] * 2 + "\\${", text)


class Interpolator:
    def __init__(self, root: Any, places: Places) -> None:
        self._root, self._places = root, places
        self._budget = Budget(places)
        self._defaults = to_tree(Config(), Budget(places))
        self._done: dict[KeyPath, Any] = {}
        self._chain: list[KeyPath] = []
        self._calls = 0

    def resolve(self, node: Any, path: KeyPath) -> Any:
        if isinstance(node, Leaf):
            if node.resolved or not isinstance(node.value, str) or "${" not in node.value:
                return node
            if path in self._chain:
                loop = " -> ".join(map(dotted, [*self._chain[self._chain.index(path) :], path]))
                raise self._error(path, f"refers to itself ({loop})")
        if path not in self._done:
            self._enter(path)
            if isinstance(node, Leaf):
                self._done[path] = self._expand(node.value, path)
            elif isinstance(node, dict):
                self._done[path] = {k: self.resolve(v, (*path, k)) for k, v in node.items()}
            else:
                self._done[path] = [self.resolve(v, (*path, i)) for i, v in enumerate(node)]
            self._chain.pop()
        return self._done[path]

    def _enter(self, path: KeyPath) -> None:
        self._chain.append(path)
        if len(self._chain) > MAX_CHAIN:
            raise self._error(path, f"passes the limit of {MAX_CHAIN} chained references")

    def _expand(self, text: str, path: KeyPath) -> Any:
        parts = []
        for piece, is_interpolation in self._pieces(text, path):
            part = self._evaluate(piece, path) if is_interpolation else Leaf(piece)
            parts.append(to_tree(part, self._budget, path))
        if len(parts) == 1 and not isinstance(parts[0], Leaf):
            return parts[0]
        if len(parts) == 1:
            return replace(parts[0], resolved=True)
        if not all(isinstance(part, Leaf) for part in parts):
            raise self._error(path, "puts a whole list or section inside text. Name one value")
        written = "".join(part.written or escape(str(part.value)) for part in parts)
        return Leaf(
            "".join(str(part.value) for part in parts),
            resolved=True,
            written=written if any(part.written for part in parts) else None,
        )

    def _pieces(self, text: str, path: KeyPath) -> Iterator[tuple[str, bool]]:
        """Plain text, and the insides of the outermost interpolations."""
        at = 0
        while found := _OPENING.search(text, at):
            pairs, escaped = divmod(len(found[1]), 2)
            if plain := text[at : found.start()] + "\\" * pairs + "${" * escaped:
                yield plain, False
            at = found.end()
            if not escaped:
                end = _closing_brace(text, at)
                if end is None:
                    raise self._error(path, r"has a `${` that never closes. For text, write `\${`")
                yield text[at:end], True
                at = end + 1
        if text[at:]:
            yield text[at:], False

    def _evaluate(self, inside: str, path: KeyPath) -> Any:
        self._enter(path)
        if call := _CALL.match(inside):
            result = self._call(call[1], inside, path)
        else:
            name = self._expand(inside, path) if inside else None
            result = self._follow(str(name.value), path) if isinstance(name, Leaf) else None
            if result is None:
                hint = f"${{oc.env:{inside}}}" if re.fullmatch(r"\w+", inside) else "${oc.env:NAME}"
                raise self._error(
                    path,
                    f"refers to ${{{inside[:80]}}}, which is no key of the config. An environment "
                    f"variable is written {hint}",
                )
        self._chain.pop()
        return result

    def _follow(self, name: str, path: KeyPath) -> Any:
        name = name.strip()
        dots = len(name) - len(name.lstrip("."))
        names = (*(path[:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", name))
        for node in (self._root, self._defaults):
            here: KeyPath = ()
            for part in names:
                node = self.resolve(node, here) if isinstance(node, Leaf) else node
                if (key := key_in(node, part)) is None:
                    break
                node, here = node[key], (*here, key)
            else:
                return self.resolve(node, here)
        return None

    def _call(self, name: str, inside: str, path: KeyPath) -> Any:
        if name == "oc.select":
            key = inside.partition(":")[2].partition(",")[0].strip(" '\"")
            if (selected := self._follow(key, path)) is not None:
                return selected
        arguments: dict[str, Any] = {}
        call = written = ""
        from_env, length = name == "oc.env", len(inside)
        for piece, is_interpolation in self._pieces(inside, path):
            if not is_interpolation:
                call, written = call + escape(piece), written + escape(piece)
                continue
            argument = to_tree(self._evaluate(piece, path), self._budget, path)
            from_env |= any(leaf.written for _, leaf in leaves(argument))
            length += sum(len(str(leaf.value)) + 1 for _, leaf in leaves(argument))
            call, written = f"{call}${{_{len(arguments)}}}", f"{written}${{{piece}}}"
            arguments[f"_{len(arguments)}"] = _argument(argument)
        self._calls += 1
        if self._calls > MAX_CALLS or length > MAX_CALL_LENGTH:
            raise self._error(
                path,
                f"passes the limit of {MAX_CALLS:,} resolver calls of {MAX_CALL_LENGTH:,} "
                "characters each",
            )
        try:
            scope = OmegaConf.create({**arguments, "value": f"${{{call}}}"})
            value = scope.value
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
        except (OmegaConfBaseException, RecursionError) as error:
            reason = str(error).partition("\n")[0].rpartition("interpolation: ")[2].strip('"')
            hint = ". Set it, or give a default: ${oc.env:NAME,default}" if name == "oc.env" else ""
            raise self._error(path, f"cannot be resolved by {name}: {reason}{hint}") from None
        if from_env:
            return Leaf(value, resolved=True, written=f"${{{written}}}")
        return to_tree(value, self._budget, path)

    def _error(self, path: KeyPath, problem: str) -> ConfigError:
        return self._places.error(path, f"{dotted(path)} {problem}.")


def _closing_brace(text: str, start: int) -> int | None:
    depth, quote, at = 1, "", start
    while at < len(text):
        character = text[at]
        if character == "\\":
            at += 1
        elif quote:
            quote = "" if character == quote else quote
        elif character in "'\"":
            quote = character
        elif character in "{}":
            depth += 1 if character == "{" else -1
            if depth == 0:
                return at
        at += 1
    return None


def _argument(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _argument(item) for key, item in node.items()}
    if isinstance(node, list):
        return [_argument(item) for item in node]
    try:
        value = as_untyped(node)
    except ValueError:
        value = node.value
    return escape(value) if isinstance(value, str) else value
