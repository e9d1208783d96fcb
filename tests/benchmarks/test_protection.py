from itertools import accumulate

import pytest

from benchmarks.protection import Reading, report


@pytest.mark.parametrize(("name", "carrier", "is_met"), [("check", 0, False), ("copy", 1, True)])
def test_a_known_cost_is_found_on_a_machine_that_slows_down(name, carrier, is_met, capsys):
    seconds = [(9 + step) * (1.2 if step % 3 == carrier else 1) for step in range(1, 18)]
    ends = enumerate(accumulate(seconds), 1)
    readings = [Reading(step, end, end / 2, 100 + 50 * (step > 3)) for step, end in ends]
    assert report(name, [readings, readings]) == is_met
    shown = capsys.readouterr().out
    assert shown.count("4 pairs; the first 1.200. Over ten steps: 1.0200 (1.0200 to 1.0200)") == 2
    assert "100 MiB at first, then +50" in shown
