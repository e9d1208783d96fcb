"""Numbers and booleans that reach a recipe as text."""

import inspect

import pytest

from elastic import ConfigError, recipes

REQUIRED = {"TextGPT": ["a.txt"], "CausalLM": ["gpt2", "a.txt"], "Tabular": ["a.csv", "y"]}
DEFAULTS = [
    (recipe, name, parameter.default)
    for recipe in recipes.__all__
    for name, parameter in inspect.signature(getattr(recipes, recipe)).parameters.items()
    if isinstance(parameter.default, int | float)
]


def arguments(recipe, **given):
    return repr(vars(getattr(recipes, recipe)(*REQUIRED[recipe], **given)))


@pytest.mark.parametrize(("recipe", "name", "default"), DEFAULTS)
def test_every_number_and_flag_may_be_text_and_other_text_is_named(recipe, name, default):
    assert arguments(recipe, **{name: str(default)}) == arguments(recipe)
    for wrong in ("0,5", "maybe", "nan"):
        with pytest.raises(ConfigError, match=f"{name} .*'{wrong}'"):
            arguments(recipe, **{name: wrong})


@pytest.mark.parametrize(
    ("recipe", "name", "text", "value"),
    [
        ("TextGPT", "context", "1e3", 1000),
        ("CausalLM", "dropout", "0.1", 0.1),
        ("CausalLM", "activation_checkpointing", "true", True),
        ("CausalLM", "activation_checkpointing", "0", 0),
        ("Tabular", "hidden", ["8", 4], [8, 4]),
        ("Tabular", "read", {"footer_rows": "2"}, {"footer_rows": 2}),
        ("Tabular", "read", {"quotes": "false", "missing": "0"}, {"quotes": False, "missing": "0"}),
    ],
)
def test_text_gives_what_it_spells(recipe, name, text, value):
    assert repr(getattr(getattr(recipes, recipe)(*REQUIRED[recipe], **{name: text}), name)) == repr(
        value
    )


def test_a_fraction_is_no_count():
    with pytest.raises(ConfigError, match=r"layers is '2\.5'"):
        arguments("TextGPT", layers="2.5")
