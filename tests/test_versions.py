"""The two sets of versions that `make test-versions` installs stand for pyproject.toml."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def bounds(lines, operator):
    requirements = [Requirement(text) for line in lines if (text := line.partition("#")[0].strip())]
    return {
        requirement.name: Version(bound.version)
        for requirement in requirements
        for bound in requirement.specifier
        if bound.operator == operator
    }


def test_oldest_pins_each_floor_and_newest_a_release_above_it():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    direct = project["dependencies"] + project["optional-dependencies"]["hf"]
    floors = bounds(direct, ">=")
    assert len(floors) == len(direct), "Every dependency needs a floor"
    oldest, newest = (
        bounds((ROOT / f"versions/{name}.txt").read_text().splitlines(), "==")
        for name in ("oldest", "newest")
    )
    assert {name: oldest.get(name) for name in floors} == floors
    assert newest.keys() == floors.keys()
    assert [name for name in floors if newest[name] < floors[name]] == []
