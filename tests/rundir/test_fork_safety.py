"""What `run.fork_from` may clear, and what it may not."""

import shutil
from pathlib import Path

import pytest

from elastic import CheckpointError, ConfigError
from elastic.rundir.fork import Fork
from elastic.rundir.history import History
from elastic.rundir.settings import SettingsLog
from elastic.rundir.storage import Folder

SOURCE = str(Path(__file__).parents[1] / "state" / "format-2")
SAVED = "checkpoints/step-00000003-gen-1-1"


def opened(path):
    run = Folder.at(path)
    return Fork(run, History(run), SettingsLog(run))


def content(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("source", [SOURCE, None])
@pytest.mark.parametrize(
    "change",
    [
        lambda text: "",
        lambda text: text[:-9],
        lambda text: text.replace('"draft": false,', ""),
        lambda text: text.replace('"draft": false', '"draft": "false"'),
    ],
    ids=["empty", "cut", "a key lost", "mistyped"],
)
def test_a_damaged_origin_blocks_no_resume_and_clears_nothing(tmp_path, change, source):
    fork = opened(tmp_path)
    fork.prepare(SOURCE, pytest.fail)
    fork.keep()
    fork.flush()
    (tmp_path / "fork.json").write_text(change((tmp_path / "fork.json").read_text()))
    before = content(tmp_path)

    fork = opened(tmp_path)
    fork.prepare(source, pytest.fail)
    fork.flush()
    (warning,) = fork.take_warnings()
    assert "fork.json is damaged" in warning
    assert content(tmp_path) == before

    (tmp_path / SAVED / "manifest.json").unlink()
    with pytest.raises(CheckpointError, match=r"fork.json is damaged.*Nothing was deleted"):
        opened(tmp_path).prepare(SOURCE, pytest.fail)


@pytest.mark.parametrize(
    ("lose", "found"),
    [
        (lambda run: (run / SAVED / "manifest.json").unlink(), f"no manifest: .*{SAVED}"),
        (lambda run: shutil.rmtree(run / "checkpoints"), "saved step 3, whose checkpoints are"),
    ],
    ids=["manifests", "checkpoints"],
)
def test_a_fork_does_not_clear_a_run_that_has_saved(tmp_path, lose, found):
    lose(run := shutil.copytree(SOURCE, tmp_path / "run"))
    before = content(run)
    with pytest.raises(CheckpointError, match=f"{found}.*Nothing was deleted.*another run.name"):
        opened(run).prepare(SOURCE, pytest.fail)
    assert content(run) == before


@pytest.mark.parametrize("why", ["it trained on", "its source is gone"])
def test_a_draft_with_the_only_weights_is_kept(tmp_path, why):
    source, run = shutil.copytree(SOURCE, tmp_path / "source"), tmp_path / "run"
    opened(run).prepare(str(source), pytest.fail)
    if why == "it trained on":
        (run / SAVED).rename(run / "checkpoints/step-00000009-gen-2-1")
    else:
        shutil.rmtree(source)
    before = content(run)
    opened(run).prepare(None, pytest.fail)
    with pytest.raises(ConfigError, match="already holds a fork"):
        opened(run).prepare(SOURCE, pytest.fail)
    assert content(run) == before


def test_an_origin_that_is_lost_during_the_run_is_written_again(tmp_path):
    fork = opened(tmp_path)
    fork.prepare(SOURCE, pytest.fail)
    (tmp_path / "fork.json").unlink()
    fork.flush()
    assert opened(tmp_path).origin == fork.origin
    assert ["fork.json was deleted" in each for each in fork.take_warnings()] == [True]


def test_a_fork_without_a_history_is_not_said_to_lack_one(tmp_path):
    moved = shutil.copytree(f"{SOURCE}/{SAVED}", tmp_path / "moved")
    opened(tmp_path / "run").prepare(str(moved), pytest.fail)
    for step in (3, 4):
        history = History(Folder.at(tmp_path / "run"))
        history.truncate(step)
        history.add([{"step": step + 1}])
        history.flush()
        assert history.take_warnings() == []
