"""A program written against a release keeps working: interface.txt only ever gains lines."""

from pathlib import Path

from tests.released.interface import interface

PINNED = Path(__file__).with_name("interface.txt").read_text().splitlines()


def test_nothing_public_is_lost_or_changed():
    assert sorted(set(PINNED) - set(interface())) == []


def test_every_addition_is_pinned():
    assert sorted(set(interface()) - set(PINNED)) == [], "See the docstring of interface.py"
