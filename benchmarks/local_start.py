"""How soon the README's example gives its first step with `run.local`, beyond importing torch.

python -m benchmarks.local_start [--repeats 5]
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

README = Path(__file__).parents[1] / "README.md"

# Both clocks start once torch is imported, and stop when a callback sees step 1.
PROLOGUE = """
import json, time
import torch
began = time.perf_counter(), time.process_time()
import elastic

class FirstStep(elastic.Callback):
    def on_step(self, record):
        if record["step"] == 1:
            seconds = time.perf_counter() - began[0], time.process_time() - began[1]
            print("first step", json.dumps(seconds))

class LocalTrainer(elastic.ElasticTrainer):
    def __init__(self, task, config):
        super().__init__(task, config | {"run": {"local": True}}, [FirstStep()])

elastic.ElasticTrainer = LocalTrainer
"""

# The least that any trainer pays: torch imports its compiler with the first optimizer.
PLAIN = """
import json, time
import torch
began = time.perf_counter(), time.process_time()
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.AdamW(model.parameters())
model(torch.ones(8)).backward()
optimizer.step()
print("first step", json.dumps([time.perf_counter() - began[0], time.process_time() - began[1]]))
"""


def first_step(program: str) -> list[float]:
    """Seconds on the wall, and of the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        output = subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True)
    return json.loads(re.findall(r"^first step (.*)", output, re.M)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    example = re.findall(r"```python\n(.*?)```", README.read_text(), re.S)[0]
    programs = {"run.local": PROLOGUE + example, "plain PyTorch": PLAIN}
    rounds = [[first_step(program) for program in programs.values()] for _ in range(repeats)]
    for name, trials in zip(programs, zip(*rounds, strict=True), strict=True):
        wall, cpu = map(statistics.median, zip(*trials, strict=True))
        print(f"{name}: {wall:.2f} s, with {cpu:.2f} s of CPU (medians of {repeats})")


if __name__ == "__main__":
    main()
