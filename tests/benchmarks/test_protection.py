from itertools import accumulate

import pytest

from benchmarks.protection import Reading, report


def workers(seconds, mib):
    ends = enumerate(accumulate([0, *seconds]))
    return [[Reading(step, end, end / 2, mib) for step, end in ends]] * 2


@pytest.mark.parametrize(
    ("name", "carrier", "longer", "words", "is_met"),
    [
        ("check", 0, None, "at first: 2.000\n", False),
        ("copy", 1, workers([1, 1, 42], 0), "of 16 (42.0 s each): 1.0095", True),
    ],
)
def test_a_known_cost_is_found_on_a_machine_that_slows_down(
    name, carrier, longer, words, is_met, capsys
):
    seconds = [(9 + step) * (1.2 if step % 2 == carrier else 1) for step in range(1, 18)]
    assert report(name, workers(seconds, 150), workers([5], 100), longer) == is_met
    shown = capsys.readouterr().out
    assert shown.count("ten steps: 1.0200 (1.0200 to 1.0200)") == 2
    assert words in shown and "150 MiB, against 100 MiB" in shown
