"""torchft's own environment: it imports only with an older OpenTelemetry than Ray's."""

import subprocess
import sys
import sysconfig
from pathlib import Path

from benchmarks.compare.processes import ROOT

FOLDER = ROOT / ".venv-torchft"
PYTHON = FOLDER / "bin" / "python"
LIGHTHOUSE = FOLDER / "bin" / "torchft_lighthouse"
TORCHFT = "torchft==0.2.0"
ITS_NEEDS = ["opentelemetry-sdk==1.39.1", "opentelemetry-exporter-otlp-proto-http==1.39.1"]


def build() -> None:
    def run(*command: str | Path) -> None:
        subprocess.run(command, check=True, timeout=600)

    run(sys.executable, "-m", "venv", "--clear", FOLDER)
    run(PYTHON, "-m", "pip", "install", "--quiet", *ITS_NEEDS)
    run(PYTHON, "-m", "pip", "install", "--quiet", "--no-deps", TORCHFT)
    # This environment's packages come last on its path, so every system runs the same torch.
    packages = sysconfig.get_path("purelib", "venv", {"base": str(FOLDER)})
    Path(packages, "shared-torch.pth").write_text(sysconfig.get_path("platlib") + "\n")
    run(PYTHON, "-c", "import torchft")


def obstacle() -> str | None:
    return None if LIGHTHOUSE.exists() else "run `python -m benchmarks.compare --setup` first"
