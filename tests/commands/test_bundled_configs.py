"""Configs by name, and `elastic init`. tests/test_install.py tries them in installed packages."""

import shlex
import zipfile
from pathlib import Path

import pytest
import yaml
from ray._private.runtime_env.packaging import create_package

from elastic import ConfigError
from elastic.cli import main
from elastic.config import load_config
from elastic.config.bundled import bundled_configs
from elastic.jobs.plan import plan_job

CONF = Path(__file__).parents[2] / "conf"
OWN = """
task: {_target_: tasks.Line}
train: {steps: 7, global_batch_size: 1, micro_batch_size: 1}
"""
FOR_A_JOB = ["task.path=a", "run.storage_path=/shared/runs"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_config_is_offered_and_needs_no_clone(capsys):
    assert main(["init"]) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]]
    assert listed == sorted(path.stem for path in CONF.glob("*.yaml"))
    for path in bundled_configs().values():
        assert yaml.safe_load(path.read_text())["task"]["_target_"].startswith("elastic.recipes.")


def test_commands_take_a_name(capsys):
    Path("text_gpt").mkdir()  # no config, whatever its name
    Path("text_gpt/words.txt").write_text("Some words to learn from. " * 200)
    small = ["task.layers=1", "train.steps=1", "train.global_batch_size=8"]
    settings = ["task.path=text_gpt", *small, "run.local=true", "run.name=a"]
    for command, said in [("train", "Report:"), ("evaluate", "eval_loss"), ("check", "passes")]:
        assert main([command, "text_gpt", *settings]) == 0
        assert said in capsys.readouterr().out


@pytest.mark.parametrize("file", ["text_gpt", "text_gpt.yaml", "text_gpt.yml"])
def test_a_file_of_that_name_wins(file):
    Path(file).write_text(OWN)
    assert load_config("text_gpt").train.steps == 7
    assert shlex.split(plan_job("text_gpt", FOR_A_JOB).entrypoint)[4] == f"./{file}"


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("textgpt", "no bundled config. Those are: .*text_gpt"),
        ("text_gpt.yaml", "No such file.*just its name, text_gpt"),
        ("conf/cpu.yaml", "No such file.*`elastic init cpu`"),
    ],
)
def test_a_config_that_is_not_there_leads_to_the_bundled_ones(given, advice):
    with pytest.raises(ConfigError, match=advice):
        load_config(given)


def test_a_job_finds_a_bundled_config_in_the_package_that_it_is_sent(tmp_path):
    job = plan_job("text_gpt", FOR_A_JOB)
    assert shlex.split(job.entrypoint)[3:5] == ["train", "text_gpt"]
    options = {"include_gitignore": False, "include_parent_dir": True, "excludes": ["__pycache__"]}
    create_package(job.packages[0], tmp_path / "sent.zip", **options)
    with zipfile.ZipFile("sent.zip") as sent:
        assert sent.read("elastic/conf/text_gpt.yaml") == (CONF / "text_gpt.yaml").read_bytes()

    Path("project").mkdir()
    Path("project/text_gpt.yaml").write_text(OWN + "run: {name: own}")
    job = plan_job("text_gpt", FOR_A_JOB, working_dir="project")
    assert (job.name, shlex.split(job.entrypoint)[4]) == ("own", "./text_gpt.yaml")


def test_init_copies_and_never_overwrites(capsys):
    assert main(["init", "tabular"]) == 0
    assert Path("tabular.yaml").read_bytes() == (CONF / "tabular.yaml").read_bytes()
    Path("tabular.yaml").write_text("edited")
    Path("dangling.yaml").symlink_to("nowhere")
    for more, reason in [
        ([], "exists already"),
        (["-o", "dangling.yaml"], "exists already"),
        (["-o", "no/such.yaml"], "No such file"),
    ]:
        assert main(["init", "tabular", *more]) == 2
        assert reason in capsys.readouterr().err
    assert Path("tabular.yaml").read_text() == "edited"
    assert main(["init", "tabular", "-o", "other.yaml"]) == 0
    assert Path("other.yaml").read_bytes() == (CONF / "tabular.yaml").read_bytes()


@pytest.mark.parametrize("name", ["tabluar", "../conf/cpu", "cluster/aws"])
def test_init_lists_the_names_after_a_wrong_one(name, capsys):
    assert main(["init", name]) == 2
    assert "\n  tabular " in capsys.readouterr().err
    assert list(Path().iterdir()) == []


def test_a_value_that_a_bundled_config_lacks_goes_on_the_command_line(capsys):
    assert main(["train", "tabular", "task.path=a"]) == 2
    assert "as in `elastic train tabular task.target=...`" in capsys.readouterr().err


@pytest.mark.parametrize("command", [["init"], ["init", "chat"], ["train", "chat"]])
def test_a_package_that_was_built_without_the_configs_says_so(monkeypatch, capsys, command):
    monkeypatch.setattr("elastic.config.bundled._FOLDER", Path("absent"))
    assert main(command) == 2
    assert "zip archive" in capsys.readouterr().err
