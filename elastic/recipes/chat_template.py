"""A chat as the tokens of a model's template, and which of them are answers.

An answer is what the template adds to the prompt that the model would get in use. Answers share a
document while the later text begins with the earlier. Where a template rewrites earlier turns, as
those that drop old reasoning do, an answer gets a document of its own, with its own prompt.
"""

import re
from bisect import bisect_right
from collections.abc import Collection
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from elastic import ConfigError
from elastic.recipes.chat_formats import Chat, Message, UnusableRow
from elastic.recipes.chat_twin import marked_twin
from elastic.recipes.tokens import Encoder

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = datetime(2025, 1, 1)
"""A template that prints the date would give other tokens after midnight, and on a resume."""
_GENERATION_MARK = re.compile(r"\{%-?\s*generation\s*-?%\}")
_QUESTION = {"role": "user", "content": "Which?"}
_ANSWER = {"role": "assistant", "content": "Zqxj"}


class Document(NamedTuple):
    tokens: list[int]
    scored: list[bool]
    """For each token, whether the loss is taken on it."""


class _Text(NamedTuple):
    text: str
    answers: list[tuple[int, int]]


class ChatEncoder:
    """`stops` are the ids of the tokens at which the model stops generating."""

    def __init__(self, tokenizer: Any, assistant_only: bool, stops: Collection[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._assistant_only = assistant_only
        self._stops = list(filter(None, tokenizer.convert_ids_to_tokens(list(stops))))
        self._marks = tuple(mark for mark in tokenizer.get_added_vocab() if mark.strip())
        self._shows_all_at_once: dict[str, bool] = {}

    def __call__(self, chat: Chat) -> list[Document]:
        if self._assistant_only and not chat.answers:
            raise UnusableRow("it has no answer of the assistant's to train on")
        if chat.is_text_pair and not self._needs_template(chat.messages[0]["content"]):
            return [self._joined(*(message["content"] for message in chat.messages))]
        if not self._tokenizer.chat_template:
            raise ConfigError(
                f"CausalLM: {self._tokenizer.name_or_path} has no chat template. Take its chat or "
                "instruct version, or a copy of its folder with a chat_template.jinja."
            )
        is_whole = self._check_nothing_is_left_out(chat)
        if not self._assistant_only:
            text = self._render(chat.messages, chat.tools)
            if chat.messages[-1]["role"] == "assistant" and not self._closing.strip():
                text += self._implied_end(chat.messages[-1])
            return [self._tokenized(_Text(text, [(0, len(text))]))]
        is_every_answer = len(chat.answers) == sum(m["role"] == "assistant" for m in chat.messages)
        if is_whole and is_every_answer and self._marks_answers:
            return [self._as_marked(chat.messages[: chat.answers[-1] + 1], chat.tools)]
        texts: list[_Text] = []
        for index in reversed(chat.answers):
            prompt, answer = self._exchange(chat.messages[:index], chat.messages[index], chat.tools)
            if not (home := next((t for t in texts if t.text.startswith(prompt + answer)), None)):
                texts.append(home := _Text(prompt + answer, []))
            home.answers.append((len(prompt), len(prompt + answer)))
        return [self._tokenized(text) for text in reversed(texts)]

    def _needs_template(self, prompt: str) -> bool:
        """Not if there is none, or if the prompt was written with it."""
        if not self._tokenizer.chat_template:
            return False
        prompt = prompt.strip()
        # What follows the header, such as an empty <think>, is then the answer's given start.
        is_marked = prompt.startswith(self._marks)
        return not any(prompt.endswith(h) or (is_marked and h in prompt) for h in self._headers)

    @cached_property
    def _headers(self) -> list[str]:
        """What follows a question in a prompt, and as much of it as an answered one has too."""
        asked = self._after(_QUESTION, [_QUESTION], prompt=True)
        answered = self._after(_QUESTION, [_QUESTION, _ANSWER])
        return list(filter(None, [asked.strip(), _shared_text(asked, answered).strip()]))

    def _after(self, message: Message, messages: list[Message], prompt: bool = False) -> str:
        """What the template writes after the content of `message`, which is among `messages`."""
        return self._render(messages, None, prompt).rpartition(message["content"])[2]

    def _joined(self, prompt: str, completion: str) -> Document:
        encode = self._plain
        has_template = bool(self._tokenizer.chat_template)
        if has_template:
            end = self._ended(self._closing, _ANSWER)
            completion = completion.rstrip().removesuffix(end) + end
        tokens = encode(prompt + completion, True, not has_template)
        start = _shared(encode(prompt, True, False), tokens) if self._assistant_only else 0
        return Document(tokens, [index >= start for index in range(len(tokens))])

    @cached_property
    def _plain(self) -> Encoder:
        return Encoder(self._tokenizer)

    def _exchange(self, before: list[Message], reply: Message, tools: Any) -> tuple[str, str]:
        """The prompt that `reply` answers, and the answer up to its end mark."""
        if not before:
            raise UnusableRow("it begins with an answer, to no question")
        prompt = self._render(before, tools, prompt=True)
        whole = self._render([*before, reply], tools)
        start = self._answer_start(before, tools, prompt, whole)
        if start is not None:
            return whole[:start], self._ended(whole[start:], reply)
        # The answer has changed its own prompt, as where a system turn joins the last message.
        short = self._render([_QUESTION], None, prompt=True)
        whole = self._render([_QUESTION, reply], None)
        if not whole.startswith(short):
            raise UnusableRow(
                "the chat template writes a prompt otherwise once it is answered, so the answer "
                "cannot be found. Give the template {% generation %} marks, or set "
                "assistant_only to false"
            )
        return prompt, self._ended(whole[len(short) :], reply)

    def _answer_start(
        self, before: list[Message], tools: Any, prompt: str, whole: str
    ) -> int | None:
        if whole.startswith(prompt):
            return len(prompt)
        # A prompt may end with more than the turn's header, such as an opened <think>.
        context = _shared(prompt, self._render(before, tools))
        shared = _shared_text(prompt, whole)
        return len(shared) if len(shared) > context else None

    def _ended(self, answer: str, reply: Message) -> str:
        """`answer` up to its end mark. What parts it from the next turn is never generated."""
        closing = self._closing
        if not closing.strip() and not answer.rstrip().endswith(tuple(self._stops)):
            return answer.removesuffix(closing) + self._implied_end(reply)
        if self._end_of_closing and answer.endswith(closing):
            return answer.removesuffix(closing[self._end_of_closing :])
        return answer.rstrip()

    @cached_property
    def _end_of_closing(self) -> int:
        """After the first stop token that closes every answer, or else the first mark. Else 0."""
        closing = self._closing
        marks = [mark for mark in self._marks if mark in closing]
        if len(marks) > 1:
            always = _shared_text(closing, self._after(_ANSWER, [_QUESTION, _ANSWER, _QUESTION]))
            stops = (*self._stops, self._tokenizer.eos_token)
            marks = [mark for mark in marks if mark in stops and mark in always] or marks
        return min((closing.index(mark) + len(mark) for mark in marks), default=0)

    @cached_property
    def _closing(self) -> str:
        """What the template writes after the last answer."""
        return self._after(_ANSWER, [_QUESTION, _ANSWER])

    def _implied_end(self, reply: Message) -> str:
        """With no end mark, a model stops at the next turn's opening, or at the end of text."""
        following = _QUESTION | {"role": "tool" if "tool_calls" in reply else "user"}
        # Only what follows the answer is compared, since the next turn may rewrite its reasoning.
        reply = reply | _ANSWER
        closed = self._after(reply, [_QUESTION, reply])
        rest = self._after(reply, [_QUESTION, reply, following]).removeprefix(closed).lstrip()
        end = next(filter(rest.startswith, self._stops), self._tokenizer.eos_token)
        if end is None:
            raise UnusableRow("neither the chat template nor the tokenizer has an end mark")
        return end

    @cached_property
    def _marks_answers(self) -> bool:
        """Whether the template has generation marks, and they cover an answer's end mark."""
        if not (self._tokenizer.is_fast and _GENERATION_MARK.search(self._template(None))):
            return False
        tokens, scored = self._as_marked([_QUESTION, _ANSWER], None)
        marked = self._tokenizer.decode([t for t, s in zip(tokens, scored, strict=True) if s])
        end = marked.rpartition(_ANSWER["content"])[2].strip()
        needed = self._closing[: self._end_of_closing]
        return bool(end) and all(mark in end for mark in self._marks if mark in needed)

    def _as_marked(self, messages: list[Message], tools: Any) -> Document:
        options = {"return_dict": True, "return_assistant_tokens_mask": True}
        encoded = self._apply(messages, tools, tokenizer_kwargs={"verbose": False}, **options)
        return Document(encoded["input_ids"], list(map(bool, encoded["assistant_masks"])))

    def _check_nothing_is_left_out(self, chat: Chat) -> bool:
        """A template passes over what it does not know, such as a tool call, without a word.

        Returns whether the finished chat's text has everything, and not only some earlier one.
        """
        twin, missing = marked_twin(chat)
        if (shape := repr(twin)) in self._shows_all_at_once:
            return self._shows_all_at_once[shape]
        ends = [(len(twin.messages), False)]
        if self._assistant_only:
            ends += [(i + more, not more) for i in twin.answers for more in (0, 1) if i]
        for tried, (end, prompt) in enumerate(ends):
            text = self._render(twin.messages[:end], twin.tools, prompt)
            if not (missing := {mark: what for mark, what in missing.items() if mark not in text}):
                return self._shows_all_at_once.setdefault(shape, tried == 0)
        raise UnusableRow(
            f"the chat template of {self._tokenizer.name_or_path} leaves out "
            f"{next(iter(missing.values()))}. Remove that, or take a model whose template has it"
        )

    def _tokenized(self, text: _Text) -> Document:
        """A token that spans the start of an answer belongs to it."""
        fast = self._tokenizer.is_fast
        options = {"add_special_tokens": False, "verbose": False}
        encoded = self._tokenizer(text.text, return_offsets_mapping=fast, **options)
        tokens = encoded["input_ids"]
        scored = [False] * len(tokens)
        for span in text.answers:
            if fast:
                ends = [end for _, end in encoded["offset_mapping"]]
                first, last = (bisect_right(ends, place) for place in span)
            else:
                heads = (self._tokenizer(text.text[:at], **options)["input_ids"] for at in span)
                first, last = (_shared(head, tokens) for head in heads)
            scored[first:last] = [True] * (last - first)
        return Document(tokens, scored)

    def _render(self, messages: list[Message], tools: Any, prompt: bool = False) -> str:
        return self._apply(messages, tools, tokenize=False, add_generation_prompt=prompt)

    def _apply(self, messages: list[Message], tools: Any, **options: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=self._template(tools), **options
            )
        except Exception as error:  # a template is code, and may raise anything
            raise UnusableRow(f"the chat template refuses it: {str(error).rstrip('.')}") from None

    def _template(self, tools: Any) -> str:
        template = self._tokenizer.get_chat_template(tools=tools)
        return _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), template)


def _shared_text(one: str, other: str) -> str:
    """The beginning that two texts have in common, less any half of a mark such as <think>."""
    return re.sub(r"<[^<>\s]*\Z", "", one[: _shared(one, other)])


def _shared(one: Any, other: Any) -> int:
    """The length of the beginning that two sequences have in common."""
    return len(commonprefix([one, other]))  # noqa: RUF071, for these are not paths
