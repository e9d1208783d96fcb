import re
from pathlib import Path

import pytest

from elastic.util import torch_versions
from tests.support.faults import events
from tests.support.tasks import Regression


@pytest.mark.parametrize(
    ("version", "warns"),
    [("2.11.0", False), ("2.16.3+cu130", False), ("2.17.0a0+git1", True), ("3.0.0", True)],
)
def test_only_a_torch_past_the_newest_tested_release_is_warned_of(version, warns):
    assert (version in torch_versions.untested_version(version)) == warns


def test_the_newest_tested_release_is_the_one_that_the_suite_runs_on():
    pins = (Path(__file__).parents[2] / "versions/newest.txt").read_text()
    assert re.search(r"^torch==(\d+\.\d+)", pins, re.M)[1] == torch_versions.NEWEST_TESTED


def pretend_that_torch_is_new():
    torch_versions.NEWEST_TESTED = "2.0"
    return Regression()


def test_a_run_warns_once_however_many_workers_it_has(fit):
    class OnNewTorch(Regression):
        def __reduce__(self):  # a worker unpickles its Task first of all
            return pretend_that_torch_is_new, ()

    (warning,) = events(fit(OnNewTorch(), 2), "warning")
    assert "is newer than 2.0" in warning.message
