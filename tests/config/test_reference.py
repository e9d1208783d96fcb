import dataclasses
import re
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

from elastic.config import Config, interpolate, load_config, tree
from elastic.config.reference import reference
from elastic.errors import ConfigError

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "config-files.md").read_text()


def test_the_page_is_current():
    current = (DOCS / "config.md").read_text() == reference() + "\n"
    assert current, "run: python -m elastic.config.reference > docs/config.md"


def test_the_page_states_the_limits():
    stated = re.findall(r"\d[\d,]*\d|\d", PAGE.partition("## Limits")[2].partition("\n\n|")[2])
    assert [int(number.replace(",", "")) for number in stated] == [
        tree.MAX_BYTES >> 20,
        tree.MAX_DEPTH,
        tree.MAX_VALUES,
        tree.MAX_CHARACTERS,
        interpolate.MAX_CHAIN,
        interpolate.MAX_CALLS,
        interpolate.MAX_CALL_LENGTH,
    ]


def test_the_pages_example_loads(tmp_path):
    (tmp_path / "run.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", PAGE)[1])
    assert load_config(tmp_path / "run.yaml").train.steps == 1000


def test_every_number_has_a_range():
    numbers = {
        f"{section}.{key}"
        for section, kind in get_type_hints(Config).items()
        if dataclasses.is_dataclass(kind)
        for key, hint in get_type_hints(kind).items()
        if hint in (int, float) or get_args(hint) in ((int, type(None)), (float, type(None)))
    }
    assert numbers
    train = {"steps": 1, "global_batch_size": 1, "micro_batch_size": 1}
    for key in numbers:
        with pytest.raises(ConfigError, match=f"{key} must be (at least|above) "):
            load_config({"train": train}, [f"{key}=-1"])
