"""A column of numbers never becomes text without a word."""

import json

import pytest

from elastic import DataError

WIDE = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}


def column(*cells):
    return "x;y\n" + "".join(f"{cell};a\n" for cell in cells)


@pytest.mark.parametrize(
    "cells", [["1.5", "2"], ["-12", "+3"], ["1,5", "2"], ["1,234.5", "1e3"], ["007", "NA"]]
)
@pytest.mark.parametrize("wide", [1, 2])
def test_full_width_numbers_are_read_as_the_clean_ones(read, cells, wide):
    typed = [cell.translate(WIDE) for cell in cells[:wide]] + cells[wide:]
    clean = read(column(*cells), "clean.csv")
    if isinstance(clean[0]["x"], str):
        clean = [{"x": cell, "y": "a"} for cell in typed]  # text stays as it was written
    assert repr(read(column(*typed))) == repr(clean)


def test_full_width_numbers_in_json_text_and_in_place_of_a_header(read):
    cell = "1.5".translate(WIDE)
    assert read(json.dumps({"x": cell}), "a.jsonl", numbers_in_text=True) == [{"x": 1.5}]
    with pytest.raises(DataError, match="should be the header"):
        read(f"{cell},a\n{cell},b\n")


def test_a_power_is_not_taken_for_a_digit(read):
    assert [row["x"] for row in read(column("10²", "5"))] == ["10²", "5"]


@pytest.mark.parametrize(
    "cell",
    [
        "#DIV/0!",
        "#NAME?",
        "#¡VALOR!",
        "#ЗНАЧ!",
        "#NV",
        "#####",
        "Err:502",
        "-1.#IND",
        "\u0661\u0662",
    ],
)
def test_a_cell_that_is_meant_as_a_number_is_named_however_few_the_numbers(read, cell):
    content = column("1.5", cell, "2", "3")
    with pytest.raises(DataError, match=r"line 3: .* in the column 'x'") as error:
        read(content)
    assert f"missing=[{cell!r}]" in str(error.value)
    assert [row["x"] for row in read(content, missing=[cell])] == [1.5, None, 2, 3]
    assert read(content, types={"x": "text"})[1]["x"] == cell


@pytest.mark.parametrize("cells", [["red", "#REF!", "blue"], ["#yes!", "#why?"], ["#1", "#FFF"]])
def test_text_with_such_cells_stays_text(read, cells):
    assert [row["x"] for row in read(column(*cells))] == cells
