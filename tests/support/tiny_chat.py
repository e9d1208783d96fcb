"""A tiny chat model, made on the spot, and chats for it."""

import itertools
import json

import torch

from tests.support.tiny_gpt2 import tiny_tokenizer

_TURN = (
    "{{ m.content }}"
    "{% for call in m.tool_calls or [] %}call {{ call.function | tojson }}{% endfor %}<|end|>"
)
TEMPLATE = (
    "{% if tools %}<|turn|>tools {{ tools | map(attribute='function.name') | join }}<|end|>"
    "{% endif %}{% for m in messages %}{{ '<|turn|>' + m.role + '\\n' }}"
    + _TURN
    + "{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|turn|>assistant\\n' }}{% endif %}"
)
"""It marks no answers."""
MARKED = TEMPLATE.replace(
    _TURN,
    "{% if m.role == 'assistant' %}{% generation %}"
    + _TURN
    + "{% endgeneration %}{% else %}"
    + _TURN
    + "{% endif %}",
)
WORDS = ["one", "two", "three", "four", "five", "six", "seven"]


def chat_tokenizer(template=TEMPLATE):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|turn|>", "<|end|>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def save_tiny_chat(folder, kind="llama", dtype=torch.float32, **settings):
    """Write a model with random weights, and its tokenizer, for `from_pretrained` to load."""
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = chat_tokenizer()
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 256}
    sizes |= {"vocab_size": len(tokenizer), "initializer_range": 0.2}
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.eos_token_id)
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **sizes | ends | settings)
    AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def turns(*texts):
    """Messages of the user and the assistant in turn."""
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def counting_chats(count):
    """Rows of unequal lengths, with one answer or two."""
    rows = []
    for index in range(count):
        words = WORDS[index % 7 :]
        more = ["back", " ".join(reversed(words))] if index % 3 == 0 else []
        rows.append({"messages": turns(f"{words[0]} {index}", " ".join(words), *more)})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def scored_texts(tokenizer, tokens, scored):
    """The text of each run of tokens that the loss is taken on."""
    runs = itertools.groupby(zip(tokens, scored, strict=True), lambda pair: bool(pair[1]))
    return [tokenizer.decode([int(token) for token, _ in run]) for is_on, run in runs if is_on]
