"""What a single value means. Each function raises ValueError with what to write instead."""

import math
import numbers
import os
import re
from decimal import Decimal
from typing import Any

from elastic.config.tree import Leaf

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_PREFIXED = re.compile(r"0x[0-9a-fA-F]{1,32}|0o[0-7]{1,32}")
_REAL = re.compile(
    rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]{{1,3}})?"
)
_SPECIAL = re.compile(r"[-+]?\.(?:inf|nan)", re.IGNORECASE)
_WITH_COMMA = re.compile(r"[-+]?[0-9]+(?:,[0-9]+)+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LONGEST_NUMBER = 100


def is_null(node: Any) -> bool:
    if not isinstance(node, Leaf):
        return False
    return node.value is None or (node.bare and node.value in ("", "~", "null", "Null", "NULL"))


def as_bool(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.strip().lower() in _BOOLEANS:
        return _BOOLEANS[value.strip().lower()]
    raise ValueError("true or false")


def as_int(value: Any) -> int:
    number = _number(value)
    if number is None or not number.is_finite() or number != number.to_integral_value():
        raise ValueError("a whole number" + _comma_hint(value))
    return int(number)


def as_float(value: Any) -> float:
    number = _number(value)
    if number is None or number.is_nan():
        raise ValueError("a number" + _comma_hint(value))
    return float(number)


def as_str(value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    # A float or a bool has lost its spelling (1.10, no); an integer has not.
    if isinstance(value, str) or (isinstance(value, int) and not isinstance(value, bool)):
        return str(value)
    raise ValueError("text (put it in quotes)")


def as_untyped(leaf: Leaf) -> Any:
    """A value that no schema describes, by YAML 1.2. What YAML 1.1 reads otherwise is refused."""
    text = leaf.value
    if is_null(leaf):
        return None
    if not leaf.bare or len(text) > _LONGEST_NUMBER:
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text.lower() in _BOOLEANS:
        raise ValueError(str(_BOOLEANS[text.lower()]).lower())
    if text == "None":
        raise ValueError("null")
    if _WITH_COMMA.fullmatch(text):
        raise ValueError("a number with a decimal point and no comma, or a [list]")
    if re.fullmatch(r"[-+]?0[0-9]+", text):
        raise ValueError(str(int(text)))
    if _INTEGER.fullmatch(text) or _PREFIXED.fullmatch(text):
        return as_int(text)
    if _SPECIAL.fullmatch(text):
        return float(text.replace(".", ""))
    return float(text) if _REAL.fullmatch(text) else text


def _number(value: Any) -> Decimal | None:
    if isinstance(value, bool):
        return None
    if isinstance(value, numbers.Integral):
        return Decimal(int(value))
    if isinstance(value, numbers.Real):
        return Decimal(float(value))
    if not isinstance(value, str) or len(text := value.strip()) > _LONGEST_NUMBER:
        return None
    if _PREFIXED.fullmatch(text):
        return Decimal(int(text, 0))
    if re.fullmatch(r"\+?\.?inf(inity)?", text, re.IGNORECASE):
        return Decimal(math.inf)
    return Decimal(text) if _REAL.fullmatch(text) else None


def _comma_hint(value: Any) -> str:
    return " (with no comma)" if isinstance(value, str) and "," in value else ""
