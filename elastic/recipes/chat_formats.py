"""A row of any known chat format, as the messages and tools that a chat template takes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]

FIELDS = ("messages", "conversations", "instruction", "prompt", "completion")
"""Any of these marks a row as a chat."""
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
}
_READ = ("role", "from", "content", "value", "weight", "tool_calls", "function_call")


class UnusableRow(Exception):
    """Why a row cannot be trained on. Whoever knows the row's place adds it."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    answers: list[int]
    """The indices of the messages to train on."""
    tools: list[Any] | None = None
    is_text_pair: bool = False
    """A prompt and a completion that are both text, which can do without a template."""


def chat_of(row: Mapping[str, Any]) -> Chat:
    given, prompt_length = _turns(row)
    system = _text(row.get("system", ""), "system")
    messages = [_message(turn, f"message {number}") for number, turn in enumerate(given, 1)]
    answers = [
        index
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and index >= prompt_length and _counts(given[index])
    ]
    for index in answers:
        if not (messages[index]["content"].strip() or "tool_calls" in messages[index]):
            raise UnusableRow("an answer is empty")
    if system and messages[0] != {"role": "system", "content": system}:
        messages.insert(0, {"role": "system", "content": system})
        answers = [index + 1 for index in answers]
    tools = _tools(row.get("tools", row.get("functions")))
    is_pair = prompt_length == 1 and not any(isinstance(row.get(f), list) for f in FIELDS)
    return Chat(messages, answers, tools, is_pair and not (system or tools))


def _turns(row: Mapping[str, Any]) -> tuple[list[Any], int]:
    """The row's turns, and how many of them are only a prompt."""
    for field in ("messages", "conversations"):
        if field in row:
            turns = _decoded(row[field], field)
            if not turns or not isinstance(turns, list):
                raise UnusableRow(f"{field} must be a list of one message or more")
            return turns, 0
    if "prompt" in row and "completion" in row:
        prompt = _side(row, "prompt", "user")
        return prompt + _side(row, "completion", "assistant"), len(prompt)
    if "instruction" in row and "output" in row:
        history = _decoded(row.get("history") or [], "history")
        if not isinstance(history, list) or any(
            not isinstance(pair, list) or len(pair) != 2 for pair in history
        ):
            raise UnusableRow("history must be a list of pairs: a question and its answer")
        parts = [_text(row.get(field, ""), field) for field in ("instruction", "input")]
        question = "\n\n".join(part for part in parts if part.strip())
        pairs = [*history, [question, _text(row["output"], "output")]]
        roles = ("user", "assistant")
        return [{"role": r, "content": c} for p in pairs for r, c in zip(roles, p, strict=True)], 0
    raise UnusableRow(
        f"it has the fields {list(row)[:10]}, and a chat has messages, or conversations, or "
        "instruction and output, or prompt and completion"
    )


def _side(row: Mapping[str, Any], field: str, role: str) -> list[Any]:
    value = row[field]
    return value if isinstance(value, list) and value else [_turn(role, _text(value, field))]


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _counts(turn: Mapping[str, Any]) -> bool:
    """OpenAI's `weight` of 0 keeps an answer out of the loss."""
    weight = turn.get("weight")
    if weight not in (None, 0, 1):
        raise UnusableRow(f"a message's weight is {weight!r}, not 0 or 1")
    return weight != 0


def _message(turn: Any, name: str) -> Message:
    if not isinstance(turn, dict):
        raise UnusableRow(f"{name} is a {type(turn).__name__}, not an object with role and content")
    turn = {key: value for key, value in turn.items() if value is not None}
    written = turn.get("role", turn.get("from"))
    spelt = str(written).strip().lower()
    if spelt not in _ROLES:
        raise UnusableRow(
            f"{name} has the role {str(written)[:40]!r}, not system, user, assistant or tool"
        )
    role = _ROLES[spelt]
    content = turn.get("content", turn.get("value"))
    calls = _decoded(turn.get("tool_calls") or turn.get("function_call") or [], f"{name}'s call")
    if spelt == "function_call":
        calls = _decoded(content, f"{name}'s call")
        content = None
    if content is None and not calls:
        raise UnusableRow(f"{name} has no content")
    if calls and role != "assistant":
        raise UnusableRow(f"{name} calls a tool, which only the assistant can")
    if role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    message = _turn(role, _text("" if content is None else content, f"{name}'s content"))
    if calls:
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, name) for call in listed]
    return message | {key: value for key, value in turn.items() if key not in _READ}


def _call(call: Any, name: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UnusableRow(f"{name} has a tool call without a function's name")
    # OpenAI's files hold the arguments as JSON text, which a template would quote again.
    given = function.get("arguments", function.get("parameters"))
    arguments = _decoded(given or {}, f"the argument text in {name}")
    identity = {"id": call["id"]} if "id" in call else {}
    called = {"name": function["name"], "arguments": arguments}
    return identity | {"type": "function", "function": called}


def _tools(given: Any) -> list[Any] | None:
    tools = _decoded(given or [], "tools")
    if isinstance(tools, list):
        tools = [_decoded(tool, "a tool") for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise UnusableRow("tools must be a list of objects, each a function's description")
    return [t if "function" in t else {"type": "function", "function": t} for t in tools] or None


def _decoded(value: Any, name: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise UnusableRow(f"{name} is text that is not valid JSON ({error})") from None


def _is_parts(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(part, dict) and "type" in part for part in value)


def _text(value: Any, name: str) -> str:
    if _is_parts(value):
        for part in value:
            if not isinstance(part.get("text"), str):
                kind = str(part["type"])[:40]
                raise UnusableRow(
                    f"{name} has a part of type {kind!r}, and only text is trained on"
                )
        return "".join(part["text"] for part in value)
    if isinstance(value, int | float) and value == value:  # pandas writes an empty cell as NaN
        return json.dumps(value)
    if not isinstance(value, str):
        shown = "NaN" if isinstance(value, float) else f"a {type(value).__name__}"
        raise UnusableRow(f"{name} is {shown}, not text")
    return value
