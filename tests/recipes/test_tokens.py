import gzip
import json
import lzma
from pydoc_data.topics import topics

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from elastic import DataError
from elastic.recipes import documents, tokens
from elastic.recipes.tokens import tokenized
from tests.support.tiny_gpt2 import tiny_tokenizer

TEXT = "".join(topics.values())[:6000] + " naïve"


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, tmp_path):
    monkeypatch.setattr(documents, "PIECE", 300)
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(tmp_path / ".cache"))


@pytest.mark.parametrize("context", [2, 17, 1000])
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n"), ("utf-32", "\n")]
)
def test_each_token_of_a_file_is_predicted_once(tmp_path, tokenizer, context, encoding, newline):
    (tmp_path / "book.txt").write_text(TEXT, encoding, newline=newline)
    samples = tokenized(str(tmp_path), "text", tokenizer, context)["tokens"].to_pylist()
    whole = [*tokenizer(TEXT)["input_ids"], tokenizer.eos_token_id]
    assert [token for sample in samples for token in sample[1:]] == whole[1:]
    assert [token for sample in samples for token in sample[:-1]] == whole[:-1]
    assert {len(sample) for sample in samples[:-1]} == {context}


def test_each_row_and_file_starts_a_sample(tmp_path, tokenizer):
    rows = [{"body": "one two three four five"}, {"body": None}, {"body": ""}, {"body": "six"}]
    lines = "\n".join(map(json.dumps, rows)).encode()
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines))
    (tmp_path / "b.txt").write_text("seven", "utf-8-sig")
    end = tokenizer.eos_token
    expected = ["one two three four", f" four five{end}", f"six{end}", f"seven{end}"]
    for path, samples in [(tmp_path, expected), (tmp_path / "*.gz", expected[:3])]:
        found = tokenized(str(path), "body", tokenizer, 4)["tokens"].to_pylist()
        assert [tokenizer.decode(sample) for sample in found] == samples


def test_text_is_tokenized_again_only_when_it_changes(tmp_path, tokenizer, monkeypatch):
    writes, write = [], tokens._write
    monkeypatch.setattr(tokens, "_write", lambda *args: writes.append(write(*args)))
    for text in ["old words", "old words", "new words"]:
        (tmp_path / "book.txt").write_text(text)
        (sample,) = tokenized(str(tmp_path), "text", tokenizer, 8)["tokens"].to_pylist()
        assert tokenizer.decode(sample[:-1]) == text
    assert len(writes) == 2
    assert len(list(tmp_path.glob(".cache/tokens/*/*.arrow"))) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"line\n" * 200 + b"caf\xe9", "a.txt, line 201: this is not UTF-8"),
        ("a.jsonl", b'{"text": ["a"]}', "a.jsonl, row 1: 'text' holds a list"),
        ("a.jsonl", b'{"body": "a"}', "(?s)text.*body"),
    ],
    ids=["encoding", "list", "field"],
)
def test_unusable_text_is_named(tmp_path, tokenizer, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        tokenized(str(tmp_path / name), "text", tokenizer, 8)


def test_a_folder_gives_every_table_but_not_the_json_that_describes_them(tmp_path):
    (tmp_path / "a.jsonl.xz").write_bytes(lzma.compress(b'{"text": "one"}'))
    pq.write_table(pa.table({"text": ["two"]}), tmp_path / "b.pq")
    (tmp_path / "c.txt").write_text("three")
    (tmp_path / "dataset_info.json").write_text('{"splits": 1}')
    texts = [text for text, _ in documents.pieces(str(tmp_path), "text")]
    assert texts == ["one", "two", "three"]


def test_the_fingerprint_follows_the_tokens_and_not_the_path(tmp_path, tokenizer):
    found = []
    for name, text in {"a": "old words", "b": "old words", "c": "new words"}.items():
        (tmp_path / name).write_text(text)
        samples = tokenized(str(tmp_path / name), "text", tokenizer, 8)
        found.append(tokens.TokenSamples(samples, range(1)).elastic_fingerprint)
    assert found[0] == found[1] != found[2]
