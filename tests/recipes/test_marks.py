"""A document has one start and one end token, whether or not its text brings them."""

import json

import pytest
import xxhash
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from elastic.recipes import documents, tokens
from elastic.recipes.tokens import Encoder, TokenSamples, tokenized

VOCABULARY = {"<s>": 0, "</s>": 1, "a": 2, "b": 3, " ": 4, "\n": 5}


def marking(start="<s>"):
    """A tokenizer of single letters that opens each text with `start`, as Llama's does."""
    backend = Tokenizer(models.WordLevel(VOCABULARY, "a"))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    backend.post_processor = processors.TemplateProcessing(
        f"{start} $A", special_tokens=[(start, VOCABULARY[start])]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=start, eos_token="</s>")


@pytest.fixture
def samples(tmp_path, monkeypatch):
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(tmp_path / "cache"))

    def of(*rows, start="<s>", context=64):
        (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": row}) for row in rows))
        return tokenized(str(tmp_path / "a.jsonl"), "text", marking(start), context)

    return of


@pytest.mark.parametrize("start", ["<s>", "</s>"])
def test_a_row_has_one_of_each(samples, start):
    rows = ["ab", f"{start}ab", "ab</s>", f"{start}ab</s>", f"\n{start}ab</s> \n"]
    assert samples(*rows, start=start)["tokens"].to_pylist() == [[VOCABULARY[start], 2, 3, 1]] * 5


def test_marks_inside_a_row_and_other_white_space_stay(samples):
    assert samples(" a</s><s>b\n")["tokens"].to_pylist() == [[0, 4, 2, 1, 0, 3, 5, 1]]


@pytest.mark.parametrize("piece", [16, 23, 1000])
def test_a_file_that_is_read_in_pieces_has_one_of_each(samples, tmp_path, monkeypatch, piece):
    monkeypatch.setattr(documents, "PIECE", piece)
    (tmp_path / "book.txt").write_text("<s>ab ab</s> " * 7 + "<s>b</s>\n")
    found = tokenized(str(tmp_path / "book.txt"), "text", marking(), 5)["tokens"].to_pylist()
    joined = found[0][:1] + [token for sample in found for token in sample[1:]]
    assert joined == [0, 2, 3, 4, 2, 3, 1, 4] * 7 + [0, 3, 1]


@pytest.mark.parametrize("start", ["<s>", "</s>"])
def test_streamed_text_has_the_same_marks(samples, start):
    rows = ["ab", f"{start}ab", "ab</s>", f"\n{start}ab</s> \n", " a</s><s>b\n", start, "</s>"]
    encode = Encoder(marking(start))
    expected = samples(*rows, start=start)["tokens"].to_pylist()
    assert [encode(row, True, True) for row in rows] == expected
    parts = encode("a", True, False) + encode("b", False, False) + encode("a</s> ", False, True)
    assert parts == [VOCABULARY[start], 2, 3, 2, 1]


def test_a_cache_from_older_rules_is_replaced(samples, tmp_path):
    expected = samples("<s>ab</s>")
    (file,) = tmp_path.glob("cache/tokens/*/*.arrow")
    file.unlink()
    released_name = tokens._fingerprint(iter([("<s>ab</s>", True)])) + ".arrow"
    tokens._write(
        file.with_name(released_name), tokens._SCHEMA, iter([([0, 0, 2, 3, 1, 1], False)])
    )
    assert samples("<s>ab</s>") == expected
    assert list(file.parent.glob("*.arrow")) == [file]


def test_the_fingerprint_explains_itself_only_where_the_samples_were_corrected(samples):
    table = samples("ababab</s>", context=4)
    assert table["tokens"].to_pylist() == [[0, 2, 3, 2], [2, 3, 2, 3], [3, 1]]
    released = xxhash.xxh3_128(b"".join(n.to_bytes(4, "little") for n in (4, 0, 2, 3, 2)))
    assert TokenSamples(table, range(1)).elastic_fingerprint == released.hexdigest()
    assert "not doubled" in TokenSamples(table, range(3)).elastic_fingerprint
    assert "not doubled" in TokenSamples(samples("<s>ab"), range(1)).elastic_fingerprint
