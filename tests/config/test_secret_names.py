"""Settings whose names look like a secret's are recorded. Secrets never are."""

import json
from pathlib import Path

import pytest
import yaml

from elastic.config import dump_config, is_secret, load_config
from elastic.config.secrets import has_secret_name
from tests.support.tasks import Regression

BASE = {"train": {"steps": 1, "global_batch_size": 8, "micro_batch_size": 4}}
SETTINGS = {
    "n_pass": 3,
    "num_token": 50257,
    "numToken": 7,
    "max_new_token": 128,
    "decoder_n_pass": [1, 2],
    "low_pass": 0.25,
    "second_pass": {"search": "beam"},
    "tokens_per_pass": 4096,
    "n_secrets": 4,
    "secret_dim": 64,
    "password_length": 12,
    "password_column": "pw",
    "credentials_file": "/etc/keys/service.json",
    "blank_token": "_",
    "user_token": "<|user|>",
    "query_token": "[Q]",
}
SECRETS = {
    "hf_token": "hf_hush",
    "token": 123456,
    "api_token": 123456,
    "password": 123456,
    "max_password": 123456,
    "num_password": 123456,
    "password_1": 123456,
    "db_pass": 123456,
    "pass": "hush",
    "smtpPass": "<hush>",
    "api_key": "hush",
    "n_pass": "hush",
    "max_token": "hush",
    "user_token": "hush",
    "secret_size": "hush",
    "password_first_pass": "hush",
    "credentials": {"n_pass": 123456, "key_file": "hush"},
    "credentials_file": '{"private_key": "hush"}',
    "credentials_path": {"user": "hush"},
    "second_pass": {"password": ["hush"]},
}


@pytest.mark.parametrize(("key", "value"), SETTINGS.items())
def test_a_setting_is_recorded(key, value):
    config = load_config(BASE | {"task": {key: value}})
    assert yaml.safe_load(dump_config(config))["task"] == {key: value}
    assert not is_secret(config, key, value)


@pytest.mark.parametrize(("key", "value"), SECRETS.items())
def test_a_secret_is_not(key, value):
    config = load_config(BASE | {"task": {key: value}})
    assert "hush" not in dump_config(config)
    assert "123456" not in dump_config(config)
    assert is_secret(config, key, value)


def test_an_override_is_judged_by_what_it_spells():
    assert not has_secret_name("task.n_pass", "3")
    assert has_secret_name("task.db_pass", "3")


def test_a_run_folder_has_the_settings_and_no_secret(fit):
    plain = {"n_pass": 3, "num_token": 9}
    arguments = plain | {"db_pass": "hush"}
    task = Regression()
    vars(task).update(arguments)
    folder = Path(fit(task, 1, train={"steps": 1}).path)
    (manifest,) = folder.glob("checkpoints/*/manifest.json")
    assert plain.items() <= json.loads(manifest.read_text())["task"].items()
    assert not any(b"hush" in file.read_bytes() for file in folder.rglob("*") if file.is_file())
