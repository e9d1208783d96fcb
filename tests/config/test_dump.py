import dataclasses
import pickle
from pathlib import Path

import pytest
import yaml

from elastic.config import dump_config, is_secret, load_config

BASE = {"train": {"steps": 10, "global_batch_size": 8, "micro_batch_size": 4}}


def test_a_dump_loads_back_as_the_same_config(tmp_path):
    texts = ["no", "010", "None", "0,5", "", "~", r"\${x}", "é\n\tb", "1e4", "a\x85b"]
    source = {"task": {"texts": texts, "lr": 1e-5, "by_class": {0: [1, None]}}}
    config = load_config(BASE | source, ["run.name=1.10", "train.clip_norm_type=.inf"])
    (tmp_path / "c.yaml").write_text(dump_config(config), encoding="utf-8")
    assert load_config(tmp_path / "c.yaml") == config


def test_a_dump_holds_no_secret(monkeypatch):
    monkeypatch.setenv("WORD", "hush-from-env")
    monkeypatch.setenv("STEPS", "12")
    task = {
        "plain": "${oc.env:WORD}",
        "joined": "x-${task.plain}",
        "decoded": "${oc.decode:'[${oc.env:WORD}]'}",
        7: "${oc.env:WORD}",
        "hf_token": "hush",
        "password": "${oc.env:ELASTIC_UNSET,hush}",
        "nested": [{"apiKey": "hush"}],
        "credentials": {"user": "hush"},
        "url": "https://hush@host/a?sig=hush&page=2",
        "tokenizer": "gpt2",
        "max_tokens": 5,
        "pad_token": "<pad>",
    }
    run = {"storage_path": "s3://id:hush/x@bucket/runs"}
    config = load_config(BASE | {"task": task, "run": run}, ["train.steps=${oc.env:STEPS}"])
    assert (config.train.steps, config.task["decoded"]) == (12, ["hush-from-env"])
    renamed = dataclasses.replace(config, run=dataclasses.replace(config.run))
    for form in (config, load_config(config), pickle.loads(pickle.dumps(config)), renamed):
        assert "hush" not in dump_config(form)
    dumped = yaml.safe_load(dump_config(config))
    assert dumped["run"]["storage_path"] == "s3://bucket/runs"
    assert dumped["train"]["steps"] == "${oc.env:STEPS}"
    assert dumped["task"]["joined"] == "x-${oc.env:WORD}"
    assert dumped["task"]["url"] == "https://host/a?sig=&page=2"
    for key in ("tokenizer", "max_tokens", "pad_token"):
        assert dumped["task"][key] == task[key]


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("hf_token", "abc", True),
        ("AWS_SECRET_ACCESS_KEY", "abc", True),
        ("options", {"db": {"password": 1234}}, True),
        ("renamed", "hush-from-env", True),
        ("path", Path("/data/hush-from-env/a.csv"), True),
        ("path", "s3://id:key@bucket", True),
        ("path", "abfs://container@account/a", False),
        ("tokenizer", "gpt2", False),
        ("max_tokens", 5, False),
        ("sort_key", "id", False),
        ("hf_token", None, False),
    ],
)
def test_attributes_are_judged_like_settings(monkeypatch, key, value, expected):
    monkeypatch.setenv("WORD", "hush-from-env")
    assert is_secret(load_config(BASE, ["task.word=${oc.env:WORD}"]), key, value) is expected
