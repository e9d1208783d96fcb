import dataclasses
import re
from pathlib import Path
from typing import get_args, get_type_hints

from elastic.config import Config, load_config
from elastic.config.check import RANGES
from elastic.config.reference import reference


def test_the_page_is_current():
    page = (Path(__file__).parents[2] / "docs/config.md").read_text()
    assert page == reference(), "run: python -m elastic.config.reference > docs/config.md"


def test_the_pages_example_loads(tmp_path):
    (tmp_path / "run.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", reference())[1])
    assert load_config(tmp_path / "run.yaml").train.steps == 1000


def test_every_number_has_a_range():
    numbers = {
        f"{section}.{key}"
        for section, kind in get_type_hints(Config).items()
        if dataclasses.is_dataclass(kind)
        for key, hint in get_type_hints(kind).items()
        if hint in (int, float) or get_args(hint) in ((int, type(None)), (float, type(None)))
    }
    assert numbers == set(RANGES)
