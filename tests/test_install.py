"""Installed as users install it, and run outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def test_help_imports_nothing_heavy():
    heavy = "{'torch', 'ray', 'pyarrow', 'grpc', 'omegaconf'}"
    probe = f"import atexit, sys; atexit.register(lambda: print({heavy} & set(sys.modules)));"
    program = probe + "from elastic.cli import main; main(['--help'])"
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "demo" in output
    assert output.endswith("set()\n")


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_package(tmp_path, source):
    assert "equal, bit for bit" in installed(tmp_path, source)("elastic", "demo")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "sdist", "editable"])
def test_an_installed_package_has_the_configs(tmp_path, source):
    run = installed(tmp_path, source)
    (tmp_path / "words.txt").write_text("Some words to learn from. " * 200)
    settings = ["task.path=words.txt", "train.steps=2", "run.local=true", "run.name=a"]
    run("elastic", "train", "text_gpt", *settings)
    assert '"finished"' in (tmp_path / "runs/a/run.json").read_text()
    listed = [line.split()[0] for line in run("elastic", "init").splitlines()[1:]]
    assert listed == sorted(path.stem for path in (ROOT / "conf").glob("*.yaml"))
    run("elastic", "init", "tabular")
    assert (tmp_path / "tabular.yaml").read_bytes() == (ROOT / "conf/tabular.yaml").read_bytes()


def installed(tmp_path, source):
    """Install the last commit in a new environment. Returns a function that runs its programs."""
    venv.create(tmp_path / "venv")
    # The dependencies come from this environment; its own install of the project does not.
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *arguments):
        command = [tmp_path / "venv" / "bin" / program, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=clean, text=True)

    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("python", "-m", "pip", "wheel", *OFFLINE, target)
        (target,) = tmp_path.glob("*.whl")
    if source in ("sdist", "editable"):
        subprocess.check_call(["git", "clone", "--quiet", ROOT, tmp_path / "clone"])
        target = "--editable=clone"
    if source == "sdist":
        build = "import os, setuptools.build_meta as b; os.chdir('clone'); b.build_sdist('..')"
        run("python", "-c", build)
        shutil.rmtree(tmp_path / "clone")
        (target,) = tmp_path.glob("*.tar.gz")
    run("python", "-m", "pip", "install", "--ignore-installed", *OFFLINE, target)
    home = tmp_path / "clone" if source == "editable" else packages
    assert str(home) in run("python", "-c", "import actors; print(actors.__file__)")
    return run
