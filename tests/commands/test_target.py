import sys

import pytest

from elastic import ConfigError, TaskError
from elastic.commands.target import build_task

MODULE = """
from elastic import Task

class Mine(Task):
    def __init__(self, size, rate=0.1):
        self.size, self.inverse = size, 1 / size

def small():
    return Mine(1)

def nothing():
    pass
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "my_project.py").write_text(MODULE)
    (tmp_path / "needy.py").write_text("import absent_library\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_project", None)


def test_a_class_or_function_in_the_current_folder_is_built():
    assert build_task({"_target_": "my_project.Mine", "size": 4}).size == 4
    assert build_task({"_target_": "my_project:small"}).size == 1


@pytest.mark.parametrize(
    ("target", "arguments", "message"),
    [
        (None, {}, "_target_ is missing"),
        ("./my_project.py", {}, "dotted path"),
        ("my_projekt.Mine", {}, "no module 'my_projekt'.*Did you mean my_project"),
        ("my_project.Mien", {}, "Did you mean Mine"),
        ("my_project.Mine.deeper", {}, "my_project.Mine has no 'deeper'"),
        ("elastic.recipes.TextGpt", {}, "Did you mean TextGPT"),
        ("elastic.recipes", {}, "not a subclass of elastic.Task"),
        ("my_project.nothing", {}, "returned a NoneType"),
        ("my_project.Mine", {}, "needs task.size"),
        ("my_project.Mine", {"size": 1, "rat": 1}, "task.rat .*Did you mean rate.*size, rate"),
    ],
)
def test_a_wrong_section_says_how_to_mend_it(target, arguments, message):
    with pytest.raises(ConfigError, match=message):
        build_task({"_target_": target, **arguments})


def test_the_users_own_error_keeps_its_traceback():
    with pytest.raises(TaskError, match=r"(?s)needy.py.*absent_library") as caught:
        build_task({"_target_": "needy.Mine"})
    assert "importlib" not in str(caught.value)
    with pytest.raises(TaskError, match=r"(?s)my_project.py.*ZeroDivisionError"):
        build_task({"_target_": "my_project.Mine", "size": 0})
