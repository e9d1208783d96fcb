"""Installed as users install it, and run outside the checkout."""

import os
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
    run("python", "-m", "pip", "install", "--ignore-installed", *OFFLINE, target)
    assert str(packages) in run("python", "-c", "import actors; print(actors.__file__)")
    assert "equal, bit for bit" in run("elastic", "demo")
