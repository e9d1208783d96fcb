import shlex
from pathlib import Path
from unittest.mock import Mock

import pytest

from elastic.cli import main
from elastic.errors import ConfigError
from elastic.jobs.plan import plan_job
from elastic.ray_backend import job_client

CONFIG = """
task: {_target_: tasks.Line}
run: {storage_path: /shared/runs}
train: {steps: 1, global_batch_size: 1, micro_batch_size: 1}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("conf").mkdir()
    Path("conf/a b.yaml").write_text(CONFIG)


def plan(*overrides, **options):
    return plan_job("conf/a b.yaml", overrides, **options)


def test_a_run_without_a_name_gets_one_that_resumes():
    job = plan()
    assert job.name != plan().name
    assert job.folder == f"/shared/runs/{job.name}"
    assert plan(*job.overrides) == job


@pytest.mark.parametrize(
    ("detached", "command"), [(False, "ray job stop"), (True, "elastic stop /shared/runs/a ")]
)
def test_the_hint_on_how_to_stop_ends_the_run_itself(monkeypatch, capsys, detached, command):
    monkeypatch.setattr(job_client, "Jobs", lambda _: Mock(submit=lambda _: "a-job"))
    settings = ["run.name=a", f"run.detached={detached}"]
    assert main(["submit", "conf/a b.yaml", *settings, "--no-wait"]) == 0
    assert f"  stop:   {command}" in capsys.readouterr().out


def test_the_command_keeps_text_as_text(tmp_path):
    odd = "task.note=$(touch x); `y` 'z'"
    job = plan_job(str(tmp_path / "conf/a b.yaml"), [odd, "run.name=a"], working_dir="conf")
    assert shlex.split(job.entrypoint)[3:] == ["train", "./a b.yaml", odd, "run.name=a"]


def test_a_runtime_env_is_added_and_seen_by_the_config():
    Path("env.yaml").write_text("pip: [peft]\nexcludes: [data]\nenv_vars: {STORE: 's3://b/r?x=1'}")
    job = plan("run.storage_path=${oc.env:STORE}", "run.name=a", runtime_env_file="env.yaml")
    assert job.folder == "s3://b/r/a?x=1"
    assert job.runtime_env["pip"] == ["peft"]
    assert {"data", "control.token"} <= set(job.runtime_env["excludes"])
    assert [Path(path).name for path in job.packages] == ["elastic", "actors"]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("run.storage_path=./runs", "Add run.storage_path=/"),
        ("run.storage_path=s3://me:hunter2@bucket/runs", "holds a secret"),
        ("task.hf_token=hunter2", "holds a secret"),
        ("task={}", "no task._target_"),
        ("train.stpes=3", "stpes"),
    ],
)
def test_refused_before_anything_is_sent(override, words):
    with pytest.raises(ConfigError) as refusal:
        plan(override)
    assert words in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_the_config_must_be_in_the_folder_that_is_sent():
    Path("src").mkdir()
    with pytest.raises(ConfigError, match="is outside"):
        plan(working_dir="src")
    with pytest.raises(ConfigError, match="not a folder"):
        plan(working_dir="nowhere")


@pytest.mark.parametrize(
    "text", ["[a]", "a: [hunter2", "working_dir: .", "excludes: a", "env_vars: {A: 1}"]
)
def test_a_bad_runtime_env(text):
    Path("env.yaml").write_text(text)
    with pytest.raises(ConfigError, match=r"env\.yaml") as refusal:
        plan(runtime_env_file="env.yaml")
    assert "hunter2" not in str(refusal.value)
