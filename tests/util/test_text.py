import io
import tracemalloc

import pytest

from elastic.util.text import decode, encoding_of

WESTERN = "name;Größe;price\nZoë Müller;1,80 m;12,50 €\n„Gruß“;20 °C;3 £\n"
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
UNMARKED = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def streamed(data):
    return data.decode(encoding_of(io.BytesIO(data)))


@pytest.fixture(params=[decode, streamed])
def read(request):
    return request.param


@pytest.mark.parametrize("encoding", [*UNICODE, *UNMARKED, "cp1252"])
@pytest.mark.parametrize("text", [WESTERN, WESTERN * 99, "x,y\n1,2\n", "x\né\n", ""], ids=len)
def test_text_comes_back_as_it_was_saved(read, text, encoding):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize(
    "text",
    ["€", "§ 3", "x,y\n½,1\n", "🌇✌", ",,,,", "\x1b[0m\x1a", "+/v8 a", "# coding: cp1252\né"],
)
def test_unicode_is_read_however_implausible(read, text, encoding):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize(
    "text",
    ["x\n€\n", "x,y\n" + "été,1\n" * 9, "x,y\n" + "créé,1\n" * 500, "1,2\n" * 600 + "5 €,1\n"],
    ids=len,
)
@pytest.mark.parametrize("encoding", ["cp1252", *UNMARKED])
def test_western_text_is_read_however_implausible(read, text, encoding):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("text", "encoding"), [("Привет, Владимир", "cp1251"), ("Γιώργος Παπαδόπουλος", "cp1253")]
)
def test_a_code_page_that_passes_for_windows_1252_gets_a_warning(caplog, text, encoding):
    decode(text.encode(encoding), "names.txt")
    assert "names.txt is read as Windows-1252" in caplog.text


@pytest.mark.parametrize("encoding", [*UNICODE, *UNMARKED])
@pytest.mark.parametrize("shift", range(4))
def test_the_sample_ends_between_characters(encoding, shift):
    text = "a" * shift + "to 😊😊😊 中文 é\n" * 500
    assert streamed(text.encode(encoding)) == text


@pytest.mark.parametrize(
    "data",
    [
        "name: 学習の設定です。".encode("shift_jis"),
        "name\nZoë\n".encode("utf-8-sig") + "Müller\n".encode("cp1252"),
        "name\nZoë\n".encode("utf-16")[:-1],
        b"a\x81b",
    ],
)
def test_other_encodings_and_damaged_text_are_refused(read, data):
    with pytest.raises(UnicodeError):
        read(data)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_late_first_accent_is_found_in_little_memory(encoding):
    data = b"Smith,1\n" * 1_500_000 + "Müller,2\n".encode(encoding)
    assert decode(data).endswith("Müller,2\n")
    file = io.BytesIO(data)
    tracemalloc.start()
    try:
        assert encoding_of(file) == encoding
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
