"""OmegaConf's evaluator of `${...}`, held to limits and watched for values from the environment.

A DictConfig expands references with no bound, so the config is never put into one. OmegaConf
parses and evaluates each value, and calls back for the keys and resolvers that it names.
"""

import functools
import re
from typing import Any

from omegaconf import OmegaConf, errors, grammar_parser, grammar_visitor

from elastic.config.scalars import untyped
from elastic.config.tree import Budget, KeyPath, Places, Resolved, dotted, key_in, map_leaves

MAX_CHAIN = 64
MAX_CALLS = 1_000
MAX_CALL_LENGTH = 4_096

_CALLS = f"passes the limit of {MAX_CALLS:,} resolver calls of {MAX_CALL_LENGTH:,} characters each."
_CALL = re.compile(r"(?<!\\)\$\{\s*(?!_key:)([\w.-]+)\s*:(?=([^,}]*))")
_LONG_CALL = re.compile(rf"(?<!\\)\$\{{(?>\{{[^{{}}]*\}}|[^}}]){{{MAX_CALL_LENGTH + 1}}}")
_REFERENCE = re.compile(r"""(?<!\\)((?:\\\\)*)\$\{((?:[^${}:'"\\]|\$\{[^{}]*\})++)\}""")


def escape(value: Any) -> Any:
    """`value` written so that OmegaConf resolves it to itself."""
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


class Interpolator(grammar_visitor.GrammarVisitor):
    """Resolves values against `roots`: a config, then the defaults of the keys it leaves out."""

    def __init__(self, roots: list[Any], places: Places) -> None:
        super().__init__(self._look_up, self._call, memo=None)
        self._roots = roots
        self._error = places.error
        self._budget = Budget(places)
        self._forecast = Budget(places)
        self._parse: Any = functools.cache(grammar_parser.parse)
        self._done: dict[KeyPath, Any] = {}
        self._calls = 0
        # For each value under way, and each `${...}` in it: the key, the text and what it has read.
        self._stack: list[tuple[KeyPath, str, dict[Any, Any]]] = []

    def resolve(self, value: Any, path: KeyPath) -> Any:
        if not isinstance(value, str) or "${" not in value:
            return value
        if path in (chain := [key for key, source, _ in self._stack if not source]):
            loop = " -> ".join(map(dotted, [*chain[chain.index(path) :], path]))
            raise self._error(path, f"refers to itself ({loop}).")
        if path not in self._done:
            self._stack.append((path, "", {}))
            try:
                self._done[path] = self._evaluate(value, path)
            except errors.GrammarParseError:
                problem = r"has a `${` that never closes or is malformed. For text, write `\${`."
                raise self._error(path, problem) from None
            except RecursionError:
                raise self._error(path, f"passes the limit of {MAX_CHAIN} chained keys.") from None
            self._stack.pop()
        return self._done[path]

    def _evaluate(self, text: str, path: KeyPath) -> Any:
        # Parsing a long text takes seconds, so what is plainly too much is refused before it.
        if len(_CALL.findall(text)) > MAX_CALLS or _LONG_CALL.search(text):
            raise self._error(path, _CALLS)
        for _, key in _REFERENCE.findall(text) if len(text) > 200 else ():
            self._forecast.copy(self._look_up(key), path)
        tree = self._parse(_with_odd_keys_quoted(text)).text()
        if not isinstance(result := self.visit(tree), str):
            return result
        self._budget.spend(path, text)
        _, _, parts = self._stack[-1]
        if not all(isinstance(part, Resolved) for part in parts.values()):
            raise self._error(path, "puts a whole list or section inside text. Name one value.")
        shown = {piece: part.written or escape(str(part)) for piece, part in parts.items()}
        written = "".join(shown.get(piece, piece.getText()) for piece in tree.children)
        return Resolved(result, written if any(part.written for part in parts.values()) else None)

    def visitInterpolation(self, ctx: Any) -> Any:
        """Called by OmegaConf for each `${...}`. One that is part of a key becomes text."""
        path, outer, read = self._stack[-1]
        self._stack.append((path, source := ctx.getText(), {}))
        if len(self._stack) + len(path) > MAX_CHAIN:
            raise RecursionError  # `resolve` reports it, as it does one from OmegaConf's parser.
        call = _CALL.match(source)
        value = self._look_up(call[2].strip(" '\"")) if call and call[1] == "oc.select" else None
        if value is None and (value := super().visitInterpolation(ctx)) is None:
            name = source[2:-1] if re.fullmatch(r"\$\{\w+\}", source) else "NAME"
            hint = f"which is no key of the config. For a variable, write ${{oc.env:{name}}}"
            raise self._error(path, f"refers to {source[:80]}, {hint}.")
        self._stack.pop()
        read[ctx] = self._budget.copy(value, path)
        return str(read[ctx]) if outer else read[ctx]

    def _look_up(self, key: Any, _memo: Any = None) -> Any:
        """The resolved value of a dotted key, which leading dots make relative, or None."""
        key = getattr(key, "raw", key).strip()  # OmegaConf 2.3 passes text, and 2.4 an object.
        dots = len(key) - len(key.lstrip("."))
        start = self._stack[-1][0][:-dots] if dots else ()
        for node in self._roots:
            path: KeyPath = ()
            for name in (*start, *re.findall(r"[^.\[\]]+", key)):
                if (name := key_in(node := self.resolve(node, path), name)) is None:
                    break
                node = node[name]
                path = (*path, name)
            else:
                return Resolved.of(map_leaves(node, self.resolve, path))
        return None

    def _call(self, name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> Any:
        """Runs a resolver in a DictConfig that holds only what its arguments refer to."""
        path, source, read = self._stack[-1]
        if not _CALL.match(source):
            return self._look_up(args[0]) if name == "_key" else None
        leaves: list[Resolved] = []
        map_leaves(list(read.values()), lambda leaf, _: leaves.append(Resolved.of(leaf)))
        scope = {"call": source}
        for n, (inner, value) in enumerate(read.items()):
            scope[f"_{n}"] = map_leaves(value, lambda v, _: escape(untyped(Resolved.of(v).value)))
            scope["call"] = scope["call"].replace(inner.getText(), f"${{_{n}}}", 1)
        self._calls += 1
        length = len(source[2:-1]) + sum(len(str(leaf)) + 1 for leaf in leaves)
        if self._calls > MAX_CALLS or length > MAX_CALL_LENGTH:
            raise self._error(path, _CALLS)
        from_env = any(leaf.written for leaf in leaves)
        try:
            if OmegaConf.is_config(value := OmegaConf.create(scope).call):
                value = OmegaConf.to_container(value, resolve=True)
        except errors.OmegaConfBaseException as error:
            reason = str(error).partition("\n")[0].rpartition("interpolation: ")[2].strip('"')
            # A resolver's error may quote its arguments.
            reason = f"check the variables in {source[:80]}" if from_env else reason
            hint = ". Set it, or give a default: ${oc.env:NAME,default}" if name == "oc.env" else ""
            raise self._error(path, f"cannot be resolved by {name}: {reason}{hint}.") from None
        hidden = from_env or name == "oc.env"
        return Resolved(value, source) if hidden else Resolved.of(self._budget.copy(value, path))


def _with_odd_keys_quoted(text: str) -> str:
    """Keys as in `${a b}`, `${a_${b}}` and `${oc.select:a[0]}` fit the grammar only in quotes."""
    selected = r"""(?a)(?<!\\)(\$\{oc\.select:)(?![\w.]+[,}])([^,}'"$]++)(?!\$)"""
    text = re.sub(selected, r"\1'\2'", text)
    odd = re.compile(r"\S\s+\S|[()]|[^.\[\s]\$|\}[^.\[\]\s]|\w\.\.|\.$").search
    return _REFERENCE.sub(lambda at: f"{at[1]}${{_key:'{at[2]}'}}" if odd(at[2]) else at[0], text)
