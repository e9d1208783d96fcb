"""This source computes what each release did. Bits depend on the machine, so both run here."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
RELEASES = ["a6b4ca4"]


def train(source, folder, stop_at=12):
    program = [sys.executable, str(Path(__file__).with_name("program.py")), folder, str(stop_at)]
    variables = os.environ | {"PYTHONPATH": str(source)}
    subprocess.run(program, env=variables, cwd=folder.parent, check=True)
    return {file.stem: torch.load(file) for file in sorted(folder.glob("*.pt"))}


def exactly(values):
    """As text that shows every bit, and in which NaN equals NaN."""
    return {
        key: repr((value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value)
        for key, value in values.items()
    }


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("commit", RELEASES)
def test_runs_and_resumes_end_with_the_released_bits(commit, tmp_path):
    archive, released = tmp_path / "release.zip", tmp_path / "release"
    subprocess.run(["git", "archive", "--output", archive, commit], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, released)

    expected = train(released, tmp_path / "then")
    train(released, tmp_path / "resumed", stop_at=6)

    assert len(expected) == 5
    for folder in ("now", "resumed"):
        for name, run in train(ROOT, tmp_path / folder).items():
            for part in ("history", "weights"):
                assert exactly(run[part]) == exactly(expected[name][part]), name
