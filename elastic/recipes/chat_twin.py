"""A chat's twin, with a mark in place of each text. It shows what a template leaves out."""

from typing import Any

from elastic.recipes.chat_formats import Chat, Message

_REASONING = ("reasoning_content", "reasoning", "thinking")
_ID = "call12345"  # some templates insist on nine letters or digits


def marked_twin(chat: Chat) -> tuple[Chat, dict[str, str]]:
    """The twin, and what each of its marks stands for. Chats of one shape have the same twin."""
    meanings: dict[str, str] = {}

    def mark(meaning: str) -> str:
        meanings[text := f"zqxj{len(meanings)}zqxj"] = meaning
        return text

    def twin_of(message: Message, name: str, is_answer: bool) -> Message:
        twin: Message = {"role": message["role"], "content": ""}
        # Templates drop the reasoning of a prompt on purpose.
        if is_answer and "</think>" in message["content"]:
            twin["content"] = f"<think>\n{mark(f'the <think> part of {name}')}\n</think>\n\n"
        for key in _REASONING if is_answer else ():
            if message.get(key):
                twin[key] = mark(f"the {key} of {name}")
        if message["content"].rpartition("</think>")[2].strip():
            twin["content"] += mark(f"the text of {name}")
        if calls := message.get("tool_calls"):
            functions = [{"name": mark(f"a tool call of {name}"), "arguments": {}} for _ in calls]
            twin["tool_calls"] = [{"id": _ID, "type": "function", "function": f} for f in functions]
        if message["role"] == "tool":
            twin |= {"tool_call_id": _ID, "name": "tool"}
        return twin

    # A turn after the last answer is in no prompt, and in no answer.
    used = chat.messages[: chat.answers[-1] + 1] if chat.answers else chat.messages
    messages = [
        twin_of(message, f"message {index + 1} ({message['role']})", index in chat.answers)
        for index, message in enumerate(used)
    ]
    tools = [_tool(mark("the row's tools"))] if chat.tools else None
    return Chat(messages, chat.answers, tools), meanings


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, "required": []}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}
