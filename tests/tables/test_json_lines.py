import json

import pytest

from elastic import DataError
from elastic.tables import json_lines

ROWS = [
    {"text": "Zoë\u2028said", "score": 1.0, "tags": [], "meta": {"a": 1, "b": None}},
    {"text": "2024-01-01", "score": None, "tags": ["x"], "meta": {"a": 2, "b": "c"}},
    {"text": " [}, ", "score": 2.5, "tags": None, "meta": None},
]
CLEAN = "".join(json.dumps(row) + "\n" for row in ROWS)
FORMS = {
    "clean": CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "bom, crlf, blank lines": CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "windows": CLEAN.replace("\\u00eb", "ë").encode("cp1252"),
    "an array": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "nulls left out": CLEAN.replace(', "b": null', "").replace('"score": null, ', ""),
    "integers first": CLEAN.replace("1.0", "1"),
    "keys in another case": CLEAN.replace('"text": " ', '"Text ": " '),
}


@pytest.fixture(autouse=True, params=[7, 1 << 20])
def block_size(request, monkeypatch):
    monkeypatch.setattr(json_lines, "_BLOCK", request.param)


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_equals_the_clean_one(read, form):
    assert repr(read(FORMS[form], "data.jsonl")) == repr(ROWS)


def test_columns_and_types(read):
    content = '{"x": 1, "X": "a", "odd": 1}\n{"odd": "b"}\n{"x": "2", "X": "c"}\n'
    rows = read(content, "data.txt", columns=["X", "x"], types={"x": "text"})
    assert rows == [{"X": "a", "x": "1"}, {"X": None, "x": None}, {"X": "c", "x": "2"}]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ('{"x": "n/a"}', "'x' is 'n/a', which has another type"),
        ('{"x": true}', "'x' is True, which has another type"),
        ('{"x": 1, "x": 2}', "'x' is given twice"),
        ('{"y": 123456789012345678901234567890}', "does not fit"),
        ('{"y": "\\ud83d"}', "does not fit"),
        ('{"x": 1\n{"x": 2}', "not valid JSON"),
        ('{"y": "cut', "not valid JSON"),
        ('"text"', "must be a JSON object"),
        ('{"y": ' + "[" * 5000, "cannot read this row"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_row_is_refused_with_its_line(read, last, message):
    with pytest.raises(DataError, match=rf"data\.jsonl, line 4: .*{message}"):
        read('{"x": 1.5}\n\n{"x": 2}\n' + last, "data.jsonl")
