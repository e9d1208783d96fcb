"""What a value's spelling means: by its key's type, or under `task` by the spelling alone."""

import numbers
import os
import re
from decimal import Decimal
from typing import Any, Literal, get_args, get_origin

_DIGITS = r"[0-9]+(_[0-9]+)*"
_PREFIXED = r"0x[0-9a-fA-F]{1,32}|0o[0-7]{1,32}"
_REAL = rf"[-+]?({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})([eE][-+]?[0-9]{{1,3}})?"
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LONGEST_NUMBER = 100


class Bare(str):
    """Unquoted text, whose type its key decides: `1.10` can be a name or a number."""


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Bare) and value in ("", "~", "null", "Null", "NULL"))


def untyped(value: Any) -> Any:
    """`value` as YAML 1.2 reads it. A spelling that has a second reading stays `Bare`."""
    if isinstance(value, Bare) and len(value) > _LONGEST_NUMBER:
        return str(value)
    if not isinstance(value, Bare) or is_null(value) or other_reading(value):
        return None if is_null(value) else value
    if re.fullmatch(rf"[-+]?{_DIGITS}|{_PREFIXED}", value):
        return int(_number(value))
    if re.fullmatch(r"(?ai)[-+]?\.(inf|nan)", value):
        return float(value.replace(".", ""))
    return float(value) if re.fullmatch(_REAL, value) else _BOOLEANS.get(value.lower(), str(value))


def other_reading(text: str) -> str | None:
    """How to write what `text` may mean other than text: `no` is false in YAML 1.1."""
    if re.fullmatch(r"[-+]?[0-9]+(,[0-9]+)+(\.[0-9]+)?([eE][-+]?[0-9]+)?", text):
        return "a number with a decimal point and no comma, or a [list]"
    if re.fullmatch(r"[-+]?0[0-9]+", text):
        return str(int(text))
    words = {"yes": "true", "on": "true", "no": "false", "off": "false"}
    return "null" if text == "None" else words.get(text.lower())


def typed(value: Any, hint: Any) -> Any:
    """`value` as the type `hint` if it spells one. All else is left for pydantic to refuse."""
    kinds = (hint, *get_args(hint))
    if is_null(value) or (type(None) in kinds and isinstance(value, Bare) and value == "None"):
        return get_origin(hint)() if get_origin(hint) in (dict, list) else None
    if get_origin(hint) is dict and isinstance(value, dict):
        return {str(key): typed(item, kinds[-1]) for key, item in value.items()}
    if get_origin(hint) is list:
        return [typed(item, kinds[-1]) for item in (value if isinstance(value, list) else [value])]
    if (int in kinds or float in kinds) and not isinstance(value, bool | dict | list):
        number = _number(value)
        if int in kinds and number.is_finite() and number == number.to_integral_value():
            return int(number)
        # As text, pydantic refuses what it would otherwise convert, such as NumPy's True.
        return float(number) if float in kinds and not number.is_nan() else str(value)
    # A float or a bool has lost its spelling (1.10, no); an integer has not.
    if str in kinds and isinstance(value, str | int | os.PathLike) and not isinstance(value, bool):
        return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if isinstance(value, str) and bool in kinds and value.strip().lower() in _BOOLEANS:
        return _BOOLEANS[value.strip().lower()]
    is_choice = any(get_origin(kind) is Literal for kind in kinds)
    return value.lower() if is_choice and isinstance(value, str) else value


def _number(value: Any) -> Decimal:
    """The exact number that `value` is or spells, or NaN."""
    if isinstance(value, numbers.Real):
        return Decimal(int(value) if isinstance(value, numbers.Integral) else float(value))
    text = value.strip() if isinstance(value, str) and len(value.strip()) <= _LONGEST_NUMBER else ""
    if re.fullmatch(_PREFIXED, text):
        return Decimal(int(text, 0))
    if re.fullmatch(r"(?i)\+?\.?inf(inity)?", text):
        return Decimal("inf")
    return Decimal(text if re.fullmatch(_REAL, text) else "nan")
