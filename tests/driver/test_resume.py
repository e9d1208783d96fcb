"""What a run records about its Task and its data, and what a resume makes of a change."""

import enum
import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import torch
import yaml
from omegaconf import OmegaConf

from elastic import ConfigError, ElasticTrainer
from elastic.commands.target import build_task
from elastic.config import dump_config, load_config
from elastic.coordinator.compatibility import Compatibility
from elastic.driver.task_section import with_task_section
from elastic.protocol.worker import BuildSummary
from elastic.recipes import CausalLM, Tabular, TextGPT
from elastic.util.hash_seed import own_hash_seed, wanted_hash_seed
from tests.support.faults import events
from tests.support.local import LocalTrainer
from tests.support.reference import assert_matches, plain_loop
from tests.support.tasks import Regression


def with_train(config, **changes):
    return config | {"train": config["train"] | changes}


def test_a_resume_with_smaller_micro_batches_goes_on_over_the_same_batches(configure):
    config = configure(train={"global_batch_size": 16, "micro_batch_size": 4})
    LocalTrainer(Regression(), with_train(config, steps=5)).fit()
    result = LocalTrainer(Regression(), with_train(config, micro_batch_size=2)).fit()
    assert_matches(result, plain_loop(Regression(), config))
    (warning,) = events(result, "warning")
    assert "micro_batch_size was 4, and is now 2" in warning.message
    assert "bits differ" in warning.message
    with pytest.raises(ConfigError, match="global_batch_size was 16"):
        LocalTrainer(Regression(), with_train(config, global_batch_size=8)).fit()


def test_a_fork_may_take_smaller_micro_batches_too(configure):
    sizes = {"global_batch_size": 16, "micro_batch_size": 4}
    origin = LocalTrainer(Regression(), configure(train=sizes | {"steps": 5})).fit()
    (checkpoint,) = Path(origin.path).glob("checkpoints/*")
    config = with_train(configure(train=sizes), micro_batch_size=2)
    config["run"] |= {"fork_from": str(checkpoint), "local": True}
    result = ElasticTrainer(Regression(), config).fit()
    assert_matches(result, plain_loop(Regression(), config))
    assert any("micro_batch_size was 4" in event.message for event in events(result, "warning"))


BUILT = BuildSummary(
    {"dataset()": "50 samples"}, {}, 12, "a chip", {"dataset()": "aa", "loss": "bb"}
)


@pytest.mark.parametrize(
    ("changes", "local", "seed", "told"),
    [
        ({}, True, None, None),
        ({"digests": {"dataset()": "aa", "loss": "other"}}, False, 7, None),
        ({"digests": {}}, False, 7, None),
        ({"digests": {"dataset()": "other"}, "hardware": "another"}, False, 7, None),
        ({"digests": {"dataset()": "other"}}, False, 7, "without a seed"),
        ({"digests": {"dataset()": "other"}}, True, 7, "without a seed"),
        ({"digests": {"dataset()": "other"}}, True, None, "PYTHONHASHSEED=7"),
    ],
)
def test_other_samples_on_the_same_hardware_are_a_warning(configure, changes, local, seed, told):
    first = Compatibility(Regression(), load_config(configure()))
    first.hash_seed = 7
    first.accept_first(BUILT)
    second = Compatibility(Regression(), load_config(configure(run={"local": local})))
    second.hash_seed = seed
    second.resume_from(json.loads(json.dumps({"step": 3, **first.for_manifest()})), "the run")
    warnings = second.accept_first(replace(BUILT, **changes))
    assert [warning.endswith(told) for warning in warnings] == [True] * bool(told)


def test_the_hash_seed_is_the_checkpoints_or_else_the_users(monkeypatch):
    own = own_hash_seed()
    for text, users in [("5", 5), ("0", 0), ("random", None), ("", None), (str(2**32), None)]:
        monkeypatch.setenv("PYTHONHASHSEED", text)
        assert [wanted_hash_seed(recorded) for recorded in (None, 0, 7)] == [users, 0, 7]
        assert own_hash_seed() == own


def test_a_task_from_python_can_be_rebuilt_from_the_runs_config(configure):
    task = Regression(lr=0.5, rows=40, hub_token="hf_secret", weights=torch.ones(2))
    config = configure(train={"steps": 1})
    config["run"]["local"] = True
    run = Path(ElasticTrainer(task, config).fit().path)
    assert "hf_secret" not in (run / "config.yaml").read_text()
    rebuilt = build_task(load_config(run / "config.yaml").task)
    assert type(rebuilt) is Regression
    assert vars(rebuilt) == {"lr": 0.5, "rows": 40, "hub_token": "<redacted>"}
    (manifest,) = run.glob("checkpoints/*/manifest.json")
    assert json.loads(manifest.read_text())["hash_seed"] == own_hash_seed()


@dataclass
class Layered(Regression):
    path: os.PathLike
    sizes: tuple = (1, 2)
    read: dict = field(default_factory=dict)
    prior: object = None

    def __post_init__(self):
        self.derived = 3


def test_only_what_the_constructor_takes_stands_beside_a_target(configure):
    def section(task):
        return yaml.safe_load(dump_config(with_task_section(load_config(configure()), task)))[
            "task"
        ]

    class Unreachable(Layered):
        pass

    arguments = {"path": "a", "sizes": [1, 2], "read": {"sep": ";"}, "prior": "<not recorded>"}
    given = (Path("a"), (1, 2), {"sep": ";"}, torch.ones(1))
    assert section(Layered(*given)) == {"_target_": f"{__name__}.Layered", **arguments}
    assert section(Unreachable(*given)) == {**arguments, "derived": 3}
    assert section(Layered("a", read={"password": "open"}))["read"] == "<redacted>"


class Renamed(Regression):
    def __init__(self, noise=0.0):
        self.sigma = noise


Mode = enum.Enum("Mode", {"fast": "f"}, type=str)


@pytest.mark.parametrize(
    ("task", "name"),
    [
        (Renamed(0.5), "noise"),
        (Layered("a", prior=Mode.fast), "prior"),
        (Layered("a", prior=OmegaConf.create({"a": "???", "b": "${c}"})), "prior"),
    ],
)
def test_an_argument_that_cannot_be_recorded_is_asked_for(configure, task, name):
    section = with_task_section(load_config(configure()), task).task

    with pytest.raises(ConfigError, match=rf"Add task\.{name}="):
        build_task(section)
    assert type(build_task(section | {name: "<unk>"})) is type(task)


@pytest.mark.parametrize(
    "task", [CausalLM("gpt2", "a.txt"), TextGPT("a.txt"), Tabular("a.csv", "y")]
)
def test_a_recipe_from_python_can_be_rebuilt(configure, task):
    section = with_task_section(load_config(configure()), task).task

    assert vars(build_task(section)) == vars(task)
