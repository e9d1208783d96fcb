"""Which tokens of a chat are answers, under templates of each kind."""

import re
from importlib.resources import files

import pytest

from elastic import ConfigError
from elastic.recipes.chat_formats import UnusableRow, chat_of
from elastic.recipes.chat_template import ChatEncoder
from tests.support.tiny_chat import MARKED, TEMPLATE, chat_tokenizer, scored_texts, turns

pytest.importorskip("transformers")

CHAT = {"messages": turns("one", "two", "three", "four")}
PAIR = {"prompt": "one two", "completion": " three"}
OLD_REASONING_DROPPED = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"


def encoded(row, template=TEMPLATE, assistant_only=True, stops=()):
    """For each document, its text and its answers."""
    tokenizer = chat_tokenizer(template)
    stops = tokenizer.convert_tokens_to_ids(list(stops))
    documents = ChatEncoder(tokenizer, assistant_only, stops)(chat_of(row))
    return [(tokenizer.decode(each.tokens), scored_texts(tokenizer, *each)) for each in documents]


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE,
        MARKED,
        MARKED.replace("<|end|>{% endgeneration %}", "{% endgeneration %}<|end|>"),
    ],
    ids=["unmarked", "marked", "marked without its end"],
)
def test_the_loss_is_on_answers_and_their_end_marks(template):
    text = chat_tokenizer(template).apply_chat_template(CHAT["messages"], tokenize=False)
    [(found, answers)] = encoded(CHAT, template)
    assert (found.strip(), answers) == (text.strip(), ["two<|end|>", "four<|end|>"])


def test_without_assistant_only_it_is_on_everything():
    [(text, scored)] = encoded(CHAT, assistant_only=False)
    assert (
        scored == [text] == [chat_tokenizer().apply_chat_template(CHAT["messages"], tokenize=False)]
    )


@pytest.mark.parametrize("template", [TEMPLATE, MARKED], ids=["unmarked", "marked"])
def test_an_answer_of_weight_0_is_only_read(template):
    messages = turns("one", "two", "three", "four")
    messages[1]["weight"] = 0
    [(text, answers)] = encoded({"messages": messages}, template)
    assert "two<|end|>" in text
    assert answers == ["four<|end|>"]


def test_a_template_without_an_end_mark_gets_the_end_of_text():
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template = plain + "{% if add_generation_prompt %}assistant:{% endif %}"
    assert encoded({"messages": turns("one", "two")}, template) == [
        ("user: one\nassistant: two<|endoftext|>", [" two<|endoftext|>"])
    ]


@pytest.mark.parametrize("template", [TEMPLATE, MARKED], ids=["unmarked", "marked"])
def test_an_answer_that_later_turns_rewrite_is_trained_on_as_it_was_given(template):
    row = {"messages": turns("one", "<think>five</think>two", "three", "<think>six</think>four")}
    first, second = encoded(row, template.replace("{{ m.content }}", OLD_REASONING_DROPPED))
    assert first[1] == ["<think>five</think>two<|end|>"]
    assert second[1] == ["<think>six</think>four<|end|>"]
    assert "five" not in second[0]


@pytest.mark.parametrize("template", [TEMPLATE, MARKED], ids=["unmarked", "marked"])
def test_a_question_after_the_last_answer_does_not_rewrite_it(template):
    row = {"messages": turns("one", "<think>five</think>two", "three")}
    [(_, answers)] = encoded(row, template.replace("{{ m.content }}", OLD_REASONING_DROPPED))
    assert answers == ["<think>five</think>two<|end|>"]


@pytest.mark.parametrize("template", [TEMPLATE, MARKED], ids=["unmarked", "marked"])
def test_of_several_closing_marks_the_loss_reaches_that_which_stops_the_model(template):
    [(_, answers)] = encoded(CHAT, template.replace("{{ '\\n' }}", "<|endoftext|> "))
    assert answers == ["two<|end|><|endoftext|>", "four<|end|><|endoftext|>"]
    # This one closes only the whole text, so the model never learns it after a turn.
    [(_, answers)] = encoded(CHAT, template + "{{ '' if add_generation_prompt else eos_token }}")
    assert answers == ["two<|end|>", "four<|end|>"]


def test_the_next_turns_opening_ends_an_answer_that_it_rewrites():
    template = TEMPLATE.replace("<|end|>", "").replace("{{ m.content }}", OLD_REASONING_DROPPED)
    row = {"messages": turns("one", "<think>five</think>two")}
    [(_, answers)] = encoded(row, "six" + template, stops=["<|turn|>"])
    assert answers == ["<think>five</think>two<|turn|>"]


INST = (
    "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' "
    "else m.content + '<|end|>' }}{% endfor %}"
)
OPENS_THINK = TEMPLATE.replace("assistant\\n' }}{% endif", "assistant\\n<think>' }}{% endif")
ASKED = "<|turn|>user\none<|end|>\n<|turn|>assistant\n"


@pytest.mark.parametrize(
    ("template", "prompt"),
    [(INST, "[INST] one [/INST]"), (OPENS_THINK, ASKED), (TEMPLATE, ASKED + "<think></think>")],
    ids=["plain header", "less than the header", "more than the header"],
)
def test_a_prompt_written_with_the_template_is_left_as_it_is(template, prompt):
    row = {"prompt": prompt, "completion": "two"}
    assert encoded(row, template) == [(prompt + "two<|end|>", ["two<|end|>"])]
    [(text, _)] = encoded(row | {"prompt": f"Is {prompt} a chat?"}, template)
    assert not text.startswith("Is")


def test_a_templates_date_does_not_follow_the_clock():
    [(text, _)] = encoded(CHAT, "{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    assert text.startswith("01 Jan 2025<|turn|>")


def test_a_pair_of_texts_needs_no_template_and_never_gets_two():
    assert encoded(PAIR, None) == [("one two three<|endoftext|>", [" three<|endoftext|>"])]
    with pytest.raises(ConfigError, match="has no chat template"):
        encoded(CHAT, None)
    prompt = "<|turn|>user\none two<|end|>\n<|turn|>assistant\n"
    assert encoded(PAIR) == [(prompt + " three<|end|>", [" three<|end|>"])]
    for completion in (" three", " three<|end|>\n"):
        assert encoded({"prompt": prompt, "completion": completion}) == encoded(PAIR)


CALL = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {}}]}


@pytest.mark.parametrize(
    ("row", "template", "cause"),
    [
        (CHAT, "{{ raise_exception('No way.') }}", "refuses it: No way$"),
        (
            {"messages": [*turns("one"), CALL]},
            TEMPLATE.replace("m.tool_calls or ", ""),
            "leaves out a tool call of message 2",
        ),
        (
            CHAT | {"system": "five"},
            TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
            r"leaves out the text of message 1 \(system\)",
        ),
    ],
    ids=["raises", "no calls", "no system"],
)
def test_what_a_template_cannot_write_is_refused(row, template, cause):
    with pytest.raises(UnusableRow, match=cause):
        encoded(row, template)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("llama3", "<|eot_id|>"),
        ("qwen2_5", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("gemma3", "<end_of_turn>"),
        ("phi3", "<|end|>"),
        ("cohere2", "<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        ("gptoss", "<|return|>"),
        ("deepseekv3", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    ],
)
def test_the_templates_of_real_models(name, end):
    pytest.importorskip("trl")
    template = files("trl").joinpath(f"chat_templates/{name}.jinja").read_text()
    tokenizer = chat_tokenizer(template)
    tokenizer.bos_token = "<s>"
    stop = end[end.rindex("<") :]
    marks = {stop, *re.findall(r"<\|\w+\|>", template)}
    tokenizer.add_tokens(sorted(marks), special_tokens=True)
    documents = ChatEncoder(tokenizer, True, tokenizer.convert_tokens_to_ids([stop]))(chat_of(CHAT))
    first, second = (text for each in documents for text in scored_texts(tokenizer, *each))
    assert first.endswith("two" + end)
    assert second.endswith("four" + end)
    assert not re.search("one|three|user|assistant", first + second)
