import copy
import dataclasses
import pickle
import subprocess
import sys
import warnings
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
import yaml
from omegaconf import OmegaConf

from elastic.config import Config, TrainConfig, load_config
from elastic.errors import ConfigError

BASE = {"train": {"steps": 10, "global_batch_size": 8, "micro_batch_size": 4}}


def test_numbers_are_the_same_by_every_route(tmp_path):
    text = "task: {lr: 1e-4}\ntrain: {steps: 1e3, global_batch_size: 8, micro_batch_size: 4}"
    (tmp_path / "c.yaml").write_text(text)
    routes = [
        load_config(tmp_path / "c.yaml"),
        load_config(BASE, ["task.lr=1e-4", "train.steps=1e3"]),
        load_config({"task": {"lr": 1e-4}, "train": BASE["train"] | {"steps": 1e3}}),
        load_config(yaml.safe_load(text)),
        load_config(OmegaConf.create(text)),
        load_config(Config({"lr": 1e-4}, train=TrainConfig(1e3, None, 8, 4))),
    ]
    for config in routes:
        assert repr((config.task["lr"], config.train.steps)) == "(0.0001, 1000)"
        assert config == routes[0]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("run.name=no", "no"),
        ("run.name=1.10", "1.10"),
        ("run.name=007", "007"),
        ("run.seed=010", 10),
        ("run.seed=1_000", 1000),
        ("train.shuffle=off", False),
        ("train.clip_norm_type=.inf", float("inf")),
        ("train.clip_norm=None", None),
        ("train.precision=BF16", "bf16"),
        ("scaling.use_gpu=false", False),
        ("scaling.use_gpu=auto", "auto"),
        ("checkpoint.exclude=trunk.*", ["trunk.*"]),
        ("checkpoint.exclude=[a, 'b.*']", ["a", "b.*"]),
        ("checkpoint.every_s=null", None),
        ("faults.hang_timeout_s=1", 1.0),
        ("train.micro_batch_size=3", 3),
        ("control.host=::1", "::1"),
        ("control.host=LOCALHOST", "LOCALHOST"),
    ],
)
def test_the_key_decides_the_type(override, expected):
    section, key = override.partition("=")[0].split(".")
    assert repr(getattr(getattr(load_config(BASE, [override]), section), key)) == repr(expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.stpes=1", "train.stpes is not a setting. Did you mean train.steps?"),
        ("run.steps=1", "another section: did you mean train.steps?"),
        ("trian.steps=1", "Did you mean train?"),
        ("train.lr=1", "Did you mean task.lr?"),
        ("train.shuffle=2", "train.shuffle must be true or false, not '2'"),
        ("train.steps=1.5", "train.steps must be a whole number"),
        ("train.steps=true", "train.steps must be a whole number"),
        ("train.steps=1e999", "below 2**63"),
        ("train.steps=0", "train.steps must be at least 1, not 0"),
        ("train.clip_norm=.nan", "train.clip_norm must be a number"),
        ("train.clip_norm=0,5", "with no comma"),
        ("checkpoint.every_s=1:30", "checkpoint.every_s must be a number"),
        ("run.seed=???", "run.seed is required"),
        ("run.seed=", "not empty"),
        ("train.precision=fp8", "fp32 or bf16 or fp16"),
        ("train.epochs=1", "both given"),
        ("train.steps=null", "give train.steps or train.epochs"),
        ("train.micro_batch_size=9", "use 8 or less"),
        ("run.name=../x", "one folder's name"),
        ("run.name=..", "one folder's name"),
        ("mesh.tensor=2 scaling.max_workers=5", "Use 4 or 6."),
        (
            "mesh.shard=2 train.global_batch_size=10",
            "Use 8 or 16, or a train.micro_batch_size of 5",
        ),
        ("scaling.min_workers=3 scaling.max_workers=2", "below scaling.min_workers (3)"),
        ("scaling.resources_per_worker.GPU=1", "Use scaling.use_gpu"),
        ("scaling.resources_per_worker.object_store_memory=1e9", "cannot be reserved"),
        ("control.host=0.0.0.0", "needs TLS"),
        ("control.tls_key=k.pem", "both or neither"),
        ("task.flag=no", "Write false, or 'no' in quotes"),
        ("task.code=010", "Write 10, or '010' in quotes"),
        ("task.lr=0,001", "decimal point"),
        ("train=3", "`key: value` pairs"),
        ("train.steps", "section.key=value"),
        ("task.a=${task.b} task.b=${task.a}", "task.a -> task.b"),
        ("task.a=${HOME}", "${oc.env:HOME}"),
        ("task.a=${oc.env:ELASTIC_UNSET}", "'ELASTIC_UNSET' not found"),
        ("task.a=${task", "never closes"),
        ("task.r=oc.env task.a=${${task.r}:HOME}", "no key of the config"),
        ("task.a=x${train}", "inside text"),
        ("scaling.use_gpu=1", "scaling.use_gpu must be true or false or auto, not '1'"),
        ("scaling.resources_per_worker.disk=0", "resources_per_worker.disk must be above 0"),
        ("scaling.gpus_per_worker=2", "must be at least 0.01 and at most 1, not 2.0"),
        ("checkpoint.exclude=[[a]]", "checkpoint.exclude.0 must be text"),
    ],
)
def test_a_wrong_setting_is_named(overrides, message):
    with pytest.raises(ConfigError) as caught:
        load_config(BASE, overrides.split())
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "section",
    [
        {"run": {"name": 1.10}},
        {"run": {"name": False}},
        {"control": {"enabled": 2}},
        {"control": {"enabled": 1}},
        {"scaling": {"cpus_per_worker": np.True_}},
        {"scaling": {"cpus_per_worker": Decimal(2)}},
    ],
)
def test_a_python_value_of_the_wrong_type_is_not_bent(section):
    with pytest.raises(ConfigError, match="must be"):
        load_config(BASE | section)


def test_a_required_key_is_named():
    with pytest.raises(ConfigError, match=r"train\.global_batch_size is required"):
        load_config(Config())


def test_loading_copies_and_repeats():
    task = {"layers": [{"width": 3}], "prompt": r"\${not.a.key}", "object": Path("x")}
    source = BASE | {"task": task, "run": {"storage_path": Path("/runs")}}
    before = copy.deepcopy(source)
    first = load_config(source, ["task.layers.0.width=4"])
    assert source == before
    assert first.run.storage_path == "/runs"
    assert first.task == {"layers": [{"width": 4}], "prompt": "${not.a.key}", "object": Path("x")}
    for again in (first, pickle.loads(pickle.dumps(first)), dataclasses.replace(first)):
        second = load_config(again)
        assert second == first
        assert second.task["layers"] is not again.task["layers"]
        assert second.train is not again.train


def test_interpolations_mean_what_they_do_in_omegaconf(monkeypatch):
    monkeypatch.setenv("WIDTHS", "[1, 2]")
    task = {
        "steps": "${train.steps}",
        "text": r"a-${train.steps}-\\${.steps}-\${x}",
        "name": "steps",
        "nested": "${train.${task.name}}",
        "widths": "${oc.decode:${oc.env:WIDTHS}}",
        "second": "${task.sizes[1]}",
        "sizes": [3, 4],
        "section": "${train}",
        "default": "${oc.env:ELASTIC_UNSET,'a}b'}",
        "selected": "${oc.select:train.steps,1}",
        "not_selected": "${oc.select:task.absent,1}",
    }
    source = BASE | {"task": task}
    expected = OmegaConf.to_container(OmegaConf.create(source), resolve=True)["task"]
    assert load_config(source).task == expected
    assert load_config(BASE, ["run.name=seed-${run.seed}"]).run.name == "seed-0"


@pytest.fixture
def resolvers():
    functions = {"kind": lambda value: type(value).__name__, "twice": lambda value: value * 2}
    for name, function in functions.items():
        # OmegaConf 2.4 has renamed this function.
        with warnings.catch_warnings(action="ignore"):
            OmegaConf.register_new_resolver(name, function)
    yield
    for name in functions:
        OmegaConf.clear_resolver(name)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${task.lr_a}", 1e-4),
        ("lr-${task.lr_a}", "lr-1e-4"),
        ("${oc.env:ELASTIC_UNSET,lr-${task.lr_a}}", "lr-0.0001"),
        ("${task.lr_${task.name}}", 1e-4),
        ("${task.two words}", 2),
        ("${task.sizes[-1]}", 4),
        ("${task.sizes.${task.index}}", 4),
        ("${oc.select:task.sizes[0],1}", 3),
        ("${oc.select:task.name,${oc.env:ELASTIC_UNSET}}", "a"),
        ("${oc.select:task.${task.name},1}", 1),
        ("${twice:${task.lr_a}}", 2e-4),
        ("${kind:[${task.index}]}", "list"),
        ("${kind:${task.sizes}}", "ListConfig"),
    ],
)
def test_references_keep_their_spelling_and_reach_any_key(resolvers, text, expected):
    task = {"name": "a", "two words": 2, "sizes": [3, 4], "index": 1, "value": text}
    assert load_config(BASE | {"task": task}, ["task.lr_a=1e-4"]).task["value"] == expected


def test_nested_resolver_calls_are_limited(resolvers):
    with pytest.raises(ConfigError, match="limit of 1,000 resolver calls of 4,096"):
        load_config(BASE, ["task.a=" + "${twice:" * 20 + "x" + "}" * 20])


@pytest.mark.parametrize(
    "override",
    [
        "train.steps=${oc.env:WORD}",
        "checkpoint=${oc.decode:{keep:${oc.env:WORD}}}",
        "task.a=${oc.env:${oc.env:WORD}}",
    ],
)
def test_an_error_shows_no_value_from_the_environment(monkeypatch, override):
    monkeypatch.setenv("WORD", "hush")
    with pytest.raises(ConfigError) as caught:
        load_config(BASE, [override])
    assert "hush" not in str(caught.value)


def test_part_of_a_larger_dictconfig_refers_to_its_root():
    whole = OmegaConf.create({"n": 7, "jobs": {"one": BASE | {"run": {"seed": "${n}"}}}})
    assert load_config(whole.jobs.one).run.seed == 7


def test_loading_imports_nothing_heavy():
    heavy = {"torch", "ray", "pyarrow", "pydantic"}
    code = f"import sys, elastic.config; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
