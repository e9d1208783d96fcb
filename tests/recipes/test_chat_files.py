"""CausalLM reads chats in each format, and names the line of a row that it cannot use."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from elastic import ConfigError, DataError
from elastic.recipes import CausalLM
from tests.support.tiny_chat import (
    TEMPLATE,
    chat_tokenizer,
    save_tiny_chat,
    scored_texts,
    turns,
    write_rows,
)

pytest.importorskip("transformers")

GOOD = {"messages": turns("one", "two")}
SYSTEM = {"role": "system", "content": "six"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_chat(tmp_path_factory.mktemp("base"))


@pytest.fixture
def read(base, tmp_path, monkeypatch):
    """`read(rows or a file)`: each training sample's text and answers."""
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(tmp_path / "cache"))
    tokenizer = chat_tokenizer()

    def read(rows, **options):
        path = write_rows(tmp_path / "chats.jsonl", rows) if isinstance(rows, list) else rows
        task = CausalLM(base, path, **{"context": 256, "eval_fraction": 0} | options)
        task.setup(torch.device("cpu"))
        data = task.dataset()
        pairs = [(data[i]["input_ids"], data[i]["scored"]) for i in range(len(data))]
        return [(tokenizer.decode(pair[0]), scored_texts(tokenizer, *pair)) for pair in pairs]

    return read


def sharegpt(*pairs):
    return {"conversations": [{"from": role, "value": text} for role, text in pairs]}


def test_every_format_gives_the_same_sample(read):
    question = "one\n\ntwo"
    parts = [{"type": "text", "text": "one\n\n"}, {"type": "text", "text": "two"}]
    rows = [
        {"messages": [SYSTEM, *turns(question, "three")]},
        {"messages": [SYSTEM | {"role": "developer"}, *turns(parts, "three")], "id": 7},
        {"Messages": json.dumps([SYSTEM, *turns(question, "three")])},
        sharegpt(("system", "six"), ("human", question), ("gpt", "three")),
        sharegpt(("human", question), ("gpt", "three")) | {"system": "six"},
        {"system": "six", "instruction": "one", "input": "two", "output": "three"},
        {"system": "six", "instruction": question, "input": None, "output": "three"},
        {"system": "six", "prompt": question, "completion": "three"},
        {"prompt": [SYSTEM, *turns(question)], "completion": turns("", "three")[1:]},
    ]
    text = (
        "<|turn|>system\nsix<|end|>\n<|turn|>user\none\n\ntwo<|end|>\n"
        "<|turn|>assistant\nthree<|end|>"
    )
    assert read(rows) == [(text, ["three<|end|>"])] * len(rows)


def test_a_tool_call_is_an_answer_and_its_result_is_not(read, tmp_path):
    def openai(arguments):
        call = {"id": "a", "type": "function", "function": {"name": "add", "arguments": arguments}}
        messages = [
            *turns("one"),
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": "seven"},
            {"role": "assistant", "content": "two"},
        ]
        return {"messages": messages, "tools": [{"type": "function", "function": {"name": "add"}}]}

    call = '{"name": "add", "arguments": {"x": 1}}'
    shared = sharegpt(
        ("human", "one"), ("function_call", call), ("observation", "seven"), ("gpt", "two")
    )
    first, second = read([openai('{"x": 1}'), shared | {"tools": '[{"name": "add"}]'}])
    assert first == second
    assert first[0].startswith("<|turn|>tools add<|end|>")
    assert "<|turn|>tool\nseven<|end|>" in first[0]
    assert first[1] == [f"call {call}<|end|>", "two<|end|>"]

    rows = [openai({"x": 1}), openai({"y": 2})]  # Parquet gives each the other's key
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "chats.parquet")
    assert read(tmp_path / "chats.parquet") == read(rows)


PAIRS = [{"prompt": "één", "completion": "007"}, {"prompt": "two", "completion": "1.50"}]
SAVED = {
    "array.json": json.dumps(PAIRS, indent=2).encode(),
    "notepad.jsonl": "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in PAIRS).encode(
        "utf-8-sig"
    ),
    "sheet.csv": "Prompt;Completion\r\néén;007\r\ntwo;1.50\r\n".encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_files_samples(read, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(tmp_path / name) == read(PAIRS)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"messages": [}', "JSON"),
        ({"question": "one", "answer": "two"}, r"has the fields \['question', 'answer'\]"),
        ({"messages": []}, "one message or more"),
        ({"messages": ["one"]}, "message 1 is a str"),
        ({"messages": turns("one")}, "no answer"),
        ({"messages": turns("one", " ")}, "an answer is empty"),
        ({"messages": turns("one", None)}, "message 2 has no content"),
        ({"messages": turns("one", "two")[1:]}, "begins with an answer"),
        (sharegpt(("human", "one"), ("robot", "two")), "role 'robot'"),
        (sharegpt(("human", "one"), ("function_call", "{add")), "not valid JSON"),
        ({"messages": turns([{"type": "image_url"}], "two")}, "type 'image_url'"),
        ({"instruction": "one", "output": float("nan")}, "output is NaN"),
        ({"prompt": "\ud83d", "completion": "two"}, "half of a character"),
        ({"prompt": "one " * 300, "completion": "two"}, "no room .* Raise context to 3"),
    ],
)
def test_a_row_that_cannot_be_used_names_its_line(read, tmp_path, row, cause):
    lines = [
        json.dumps(GOOD),
        "",
        row if isinstance(row, str) else json.dumps(row),
        json.dumps(GOOD),
    ]
    (tmp_path / "bad.jsonl").write_text("\n".join(lines))
    with pytest.raises(DataError, match=rf"bad\.jsonl, line 3\b.*{cause}"):
        read(tmp_path / "bad.jsonl")


@pytest.mark.parametrize(
    "rows",
    [[("one", "1,234")], [("one", "1")] * 4 + [("two", "six")], [("one", "two"), ("Total", "3")]],
    ids=["thousands", "mostly numbers", "like a footer"],
)
def test_each_cell_of_a_csv_is_text(read, tmp_path, rows):
    lines = [f'{prompt},"{answer}"\n' for prompt, answer in [("prompt", "completion"), *rows]]
    (tmp_path / "sums.csv").write_text("".join(lines))
    assert read(tmp_path / "sums.csv") == read([{"prompt": p, "completion": c} for p, c in rows])


def test_a_csv_row_names_its_line(read, tmp_path):
    (tmp_path / "bad.csv").write_text('prompt,completion\n"one\ntwo",three\n\nfour,\n')
    with pytest.raises(DataError, match=r"bad\.csv, line 5\b"):
        read(tmp_path / "bad.csv")


@pytest.mark.parametrize("text_field", ["text", None])
def test_too_few_chats_are_called_so(read, tmp_path, text_field):
    (tmp_path / "header.csv").write_text("prompt,completion\n")
    with pytest.raises(DataError, match=r"header\.csv has no rows"):
        read(tmp_path / "header.csv", text_field=text_field)
    with pytest.raises(DataError, match=r"has one chat.*Add chats"):
        read([GOOD], text_field=text_field, eval_fraction=0.1)


def test_a_json_file_of_chats_beside_other_tables_is_read(read, tmp_path, caplog):
    (folder := tmp_path / "folder").mkdir()
    (folder / "a.json").write_text(json.dumps(PAIRS))
    write_rows(folder / "b.jsonl", [GOOD])
    (folder / "info.json").write_text('{"license": "none"}')
    assert read(folder) == read([*PAIRS, GOOD])
    assert "info.json is not trained on" in caplog.text


def test_the_stop_tokens_of_the_generation_config_count(tmp_path, monkeypatch):
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(tmp_path / "cache"))
    base = save_tiny_chat(tmp_path / "base")
    tokenizer = chat_tokenizer(TEMPLATE.replace("<|end|>", ""))
    tokenizer.save_pretrained(base)
    stop = tokenizer.convert_tokens_to_ids("<|turn|>")
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": [stop, 99999]}))
    task = CausalLM(base, write_rows(tmp_path / "c.jsonl", [GOOD]), context=64, eval_fraction=0)
    task.setup(torch.device("cpu"))
    assert task.dataset()[0]["input_ids"][-1] == stop


def test_one_error_names_all_rows_to_mend(read):
    rows = [GOOD, {"instruction": "one", "output": ""}] * 2
    with pytest.raises(DataError, match=r"line 2: an answer is empty.\n.*line 4: an answer is"):
        read(rows)


def test_a_cut_answer_is_told(read, caplog):
    samples = read([GOOD, {"messages": turns("one", "two " * 40)}], context=32)
    assert re.search(r"1 of 2 chats, first that of .*line 2\b", caplog.text)
    assert "<|end|>" not in samples[1][1][0]


def test_a_file_with_text_stays_text_unless_text_field_is_null(read, base, tmp_path, caplog):
    path = write_rows(tmp_path / "both.jsonl", [GOOD | {"text": "five six"}])
    task = CausalLM(base, path, context=16, eval_fraction=0)
    task.setup(torch.device("cpu"))
    assert "set text_field to null" in caplog.text
    assert chat_tokenizer().decode(task.dataset()[0]) == "five six<|endoftext|>"
    assert read(path, text_field=None) == read([GOOD])


def test_chats_in_a_mixture_and_wrong_arguments_are_refused(read, base, tmp_path):
    with pytest.raises(DataError, match="holds chats"):
        read({"chats": write_rows(tmp_path / "chats.jsonl", [GOOD])})
    for options, cause in [
        ({"lora": 8}, "lora is a int"),
        ({"lora": {"r": "many"}}, "lora.r is 'many'"),
        ({"lora": {"rank": 8}}, "lora.rank is no argument"),
        ({"revision": 1234}, "revision is 1234"),
        ({"stream": True, "packing": False}, "always packed"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            read([GOOD], **options)
