import struct

import pytest

from elastic import DataError
from elastic.data import read_table
from elastic.tables import csv_plain, csv_rows

CLEAN = 'name,price,count,sold\nZoë,1234.5,1200,true\n"Lee, A",,3,false\nMüller,-0.25,40,true\n'
ROWS = [
    {"name": "Zoë", "price": 1234.5, "count": 1200, "sold": True},
    {"name": "Lee, A", "price": None, "count": 3, "sold": False},
    {"name": "Müller", "price": -0.25, "count": 40, "sold": True},
]


@pytest.fixture(autouse=True, params=[1, 1 << 20], ids=["arrow first", "careful only"])
def block_size(request, monkeypatch):
    monkeypatch.setattr(csv_plain, "_BLOCK", request.param)


def separated(by):
    return CLEAN.replace(",", by).replace(f"Lee{by} A", "Lee, A")


FORMS = {
    "clean": CLEAN,
    "tabs": separated("\t"),
    "pipes": separated("|"),
    "decimal commas": separated(";").replace(".", ",").replace('"', ""),
    "quoted decimal commas": CLEAN.replace("1234.5", '"1.234,5"').replace("-0.25", '"-0,25"'),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("1200", '"1,200"'),
    "thousands with spaces": CLEAN.replace("1200", "1\u202f200").replace("-", "\u2212"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": separated("\t").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Sales, 2024\n\n" + CLEAN,
    "title of three cells": "Sales, north, all\n" + CLEAN,
    "title as wide as the table": "Sales, north, all, final\n\n" + CLEAN,
    "padded title": "Sales;;;\nExported:;today;;\n;;;\n" + separated(";"),
    "title with commas": "Sales, north, 2024\n" + separated(";"),
    "comment": "# made by a, b, c, d\n" + CLEAN,
    "excel's hint": "sep=;\n" + separated(";"),
    "padding": separated(" , "),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "trailing separators below the header": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "title with a comma": "Sales, 2024\n" + separated(";").replace(".", ","),
    "pandas index": "," + CLEAN.replace("\n", "\n7,", 3),
    "markers": CLEAN.replace(",,", ",N/A,").replace("true", "TRUE"),
    "header again": CLEAN.replace("Müller", "name,price,count,sold\nMüller"),
    "no last newline": CLEAN.rstrip(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_equals_the_clean_one(read, form):
    assert repr(read(FORMS[form])) == repr(ROWS)


def test_names_match_whatever_their_case_and_spaces(read):
    content = " Unit  Price ,LABEL\n1.5,a\n"
    assert read(content, columns=["label", "unit_price"]) == [{"label": "a", "unit_price": 1.5}]
    (row,) = read(content)
    assert (list(row), row["unit price"], row["label"]) == (["Unit Price", "LABEL"], 1.5, "a")
    with pytest.raises(KeyError):
        row["other"]


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("x,y\n01234,1\n99999,2\n", ["01234", "99999"]),
        ("x,y\n12345678901234567890,1\n1,2\n", ["12345678901234567890", "1"]),
        ("x,y\nNA,1\nDE,2\n", ["NA", "DE"]),
        ("x,y\n1.234,1\n5.678,2\n", [1.234, 5.678]),
        ("x;y\n1,234;0,5\n5,678;2\n", [1.234, 5.678]),
        ("x\n1,5\n2,25\n", [1.5, 2.25]),
        ("x\nhello\nworld\n", ["hello", "world"]),
        ('x,y\n"  a\n\n  b",1\n5" nail,2\n', ["  a\n\n  b", '5" nail']),
        ('x,y\n"say ""hi"" , then",1\n', ['say "hi" , then']),
        ("x,0,1,2\na,5,6,7\n", ["a"]),
        ("x;2020;2021;2022;y\nDE;1,5;2,5;3,5;W\nPL;1,1;2,2;3,3;O\n", ["DE", "PL"]),
        ("Sales, 2024\nx;price, EUR\na;1,5\nb;2,5\n", ["a", "b"]),
        ('y,x\n1,"Hello\nworld, again"\n', ["Hello\nworld, again"]),
        ('y\tx\n1\t"Hello\nworld"\n2\t"a\n"\n', ["Hello\nworld", "a\n"]),
        ("x,y,z\nTotal,1,2\nShell,3,4\nBP,,\n", ["Total", "Shell", "BP"]),
        (",x\n0,5\n1,6\n", [5, 6]),
        ("x,y\n,1\n,2\n", [None, None]),
        ("x,y\n", []),
    ],
)
def test_cells_keep_their_meaning(read, content, values):
    assert repr([row["x"] for row in read(content)]) == repr(values)


NUMBERS = "x,y\n" + "1,a\n" * 9


@pytest.mark.parametrize(
    ("content", "message", "options", "last"),
    [
        ("x;y\n7;a\n1.234;b\n", "line 3: '1.234'.*fraction or thousands", {"decimal": ","}, 1234),
        ('x,y\n"1,234",a\n', "line 2: '1,234'.*fraction or thousands", {"decimal": "."}, 1234),
        ("x;y\n1.5;a\n2,5;b\n", "line 3.*decimal comma.*line 2", {"types": {"X": "text"}}, "2,5"),
        (NUMBERS + "oops,b\n", "line 11: 'oops'.*not a plain number", {"missing": ["oops"]}, None),
        ("x,y\n5%,a\n7%,b\n", "line 2: '5%'", {"types": {"x": "text"}}, "7%"),
        ("1.5,a\n2.5,b\n", "line 1.*no header", {"names": ["x", "y"]}, 2.5),
        ("a;1,5;u\nb;2,5;v\n", "line 1.*no header", {"names": ["w", "x", "y"]}, 2.5),
        ("a;1;Li, A\nb;2;Wu, B\n", "line 1.*no header", {"names": ["w", "x", "y"]}, 2),
        ("x;2020;y\na;1,5;u\nb;2,5;v\n", "line 1.*header_line=1", {"header_line": 1}, "b"),
        ('x\ty\n"a\t1\nb\t0\nc"\t0\n', "line 2: .*quotes=False", {"quotes": False}, 'c"'),
        ('x\ty\n"a\t1\nc"\t0\n', "line 2: .*quotes=True", {"quotes": True}, "a\t1\nc"),
        ("Sales, 2024\nx,y\nc;d,4\nc;d,2\n", "line 1.*header_line", {"header_line": 2}, "c;d"),
        ("x,2020\n1,2\n", "line 1.*header_line=1", {"header_line": 1}, 1),
        ("y,x\na,1\nb,2\nTotal,3\n", "line 4.*total", {"footer_rows": 1}, 2),
        ("x;a,b\n1;c,d\n", "line 1: both ',' and ';'", {"delimiter": ";"}, 1),
        ('x\ty\n"Hi" he said\t1\n', "line 2: .*quotes=False", {"quotes": False}, '"Hi" he said'),
        ("x y\n1 2\n3 4\n", "line 2: spaces", {"delimiter": " "}, 3),
        ("x,,z\n1,2,3\n4,5,6\n", "line 2: column 2.*no name", {"columns": ["x"]}, 4),
        (
            "x,y\n東京、大阪,1\n".encode("shift_jis"),
            "line 2.*not UTF-8",
            {"encoding": "shift_jis"},
            "東京、大阪",
        ),
    ],
)
def test_what_is_ambiguous_is_refused_until_an_option_settles_it(
    read, content, message, options, last
):
    with pytest.raises(DataError, match=r"data\.csv, " + message):
        read(content)
    assert read(content, **options)[-1]["x"] == last


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('x,y\n"a\nb",1\nc,2,3\nd,4\n', "line 4: this row has 3 cells"),
        ("x,y,z\n1,2,3\n4,5,6\n7,8", "line 4: this row has 2 cells"),
        ('x,y\n1,a\n2,"b\n3,c\n', "line 3: a quote"),
        ("x,y,z\npen,3,\nink,4,blue\ndesk,1,200,\nlamp,5,\n", "line 4: this row has 4 cells"),
        ("x,y,z\ndesk,1,200,\nbed,2,100,\nlamp,5,\n", "line 2: this row has 4 cells"),
        ("x,y,z\npen,3,,\ndesk,1,200,,\n", "line 3: this row has 5 cells"),
        ("x,y,x\n1,2,3\n", "two columns called 'x'"),
        ("x,y\né,1\n".encode() + "é,2\n".encode("cp1252"), "line 3: this is not UTF-8"),
        ("x,y\né,1\n".encode("utf-8-sig") + b"\xe9,2\n", "line 3: this is not UTF-8"),
        ("x,y\né,1\n".encode() + b"a,1\n" * 999 + b"\xc3,2\n", "line 1002: this is not UTF-8"),
        (b"x,y\n\xe9,1\n" + b"a,1\n" * 999 + b"\x81,2\n", "does not read as Western"),
        (bytes(range(256)), "is not text"),
        (struct.pack("1000f", *range(1000)), "is not text"),
        ("", "is empty"),
    ],
    ids=lambda value: repr(value[:40]),
)
def test_a_broken_file_is_refused_with_its_line(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


@pytest.mark.parametrize(("word", "encoding"), [("Małe", "cp1250"), ("Привет", "cp1251")])
def test_a_guess_of_windows_1252_is_announced_until_the_encoding_is_given(
    read, caplog, word, encoding
):
    content = f"x,y\n{word},1\n".encode(encoding)
    assert read(content, encoding=encoding)[0]["x"] == word
    assert read(CLEAN) == ROWS
    assert not caplog.text
    read(content)
    assert "data.csv is read as Windows-1252" in caplog.text
    assert "encoding=" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
def test_the_first_accent_may_come_late(read, encoding, monkeypatch):
    monkeypatch.setattr(csv_plain, "_BLOCK", max(1000, csv_plain._BLOCK))  # by bytes, it takes long
    content = "x,y\n" + "Smith,1\n" * 2000 + "Müller,2\n"
    assert read(content.encode(encoding))[-1]["x"] == "Müller"


def test_the_last_cell_has_a_say_in_the_type(read, monkeypatch):
    monkeypatch.setattr(csv_rows, "_CHUNK_BYTES", 1000)
    rows = read("x;y\n" + "1,500;2\n" * 300 + "0,5;2,5\n")
    assert repr([rows[0], rows[-1]]) == repr([{"x": 1.5, "y": 2.0}, {"x": 0.5, "y": 2.5}])
    with pytest.raises(DataError, match="line 302: 'two'"):
        read("x,y\n" + "1,2\n" * 300 + "1,two\n")


@pytest.mark.parametrize(
    ("footer", "count"),
    [
        ("Total,4,6\nSource: ONS,,\n", 2),
        ("Total,4,6\n\nSource: ONS,,\n", 2),
        ("Total,4,6\nSource:,ONS,\nAll rights reserved\n", 3),
        ("\nMade by us,,\nIn May,,\n", 2),
        ("Source: ONS,,\n", 1),
    ],
)
def test_the_advice_covers_the_whole_footer(read, monkeypatch, footer, count):
    monkeypatch.setattr(csv_plain, "_BLOCK", 1 << 20)
    content = "name,a,b\nx,1,2\ny,3,4\n" + footer
    with pytest.raises(DataError, match=f"footer_rows={count} to leave"):
        read(content)
    assert [row["name"] for row in read(content, footer_rows=count)] == ["x", "y"]


@pytest.mark.parametrize(
    ("content", "last"),
    [
        (b"x\ty\n1.234\ta\n", 1234),
        (b"x\ty\n1.5\ta\n1.234\ta\n", 1.234),
        (b"x,y\n1.234,a\n", 1.234),
        ("x\ty\nMałe\ta\n".encode("cp1250"), "Małe"),
        ("x\ty\nMałe\ta\n".encode(), "Małe"),
        (b'x\ty\n"Hi" he said\ta\n', '"Hi" he said'),
        (b'x,y\n"a, b",c\n', "a, b"),
    ],
)
def test_an_earlier_table_settles_only_what_a_file_leaves_open(read, tmp_path, content, last):
    (tmp_path / "old.tsv").write_text("x\ty\n1,5\ta\n")
    dialect = read_table(tmp_path / "old.tsv", encoding="cp1250", quotes=False).dialect
    assert read(content, like=dialect)[-1]["x"] == last
