"""Every kind of data without an index, over the same numbers, and a Task that reports them."""

import json
import random
from pathlib import Path

import torch
from torch.utils.data import IterableDataset

from elastic import Loss, Task
from tests.support.faults import arm

SIZE = 42
"""Steps of 8 make five whole batches and a short one."""
TRAIN = {"global_batch_size": 8, "micro_batch_size": 2, "shuffle_window": 10, "eval_every_steps": 2}


def numbers(size=SIZE):
    for n in range(size):
        yield {"n": n}


class Plain(IterableDataset):
    def __iter__(self):
        return numbers()


class Resumable(IterableDataset):
    """`reads` is a file that gets a line for each record that any process reads."""

    def __init__(self, size=SIZE, reads=None):
        self.size, self.reads, self.at = size, reads, 0

    def __iter__(self):
        while self.at < self.size:
            self.at += 1
            if self.reads:
                with open(self.reads, "a") as file:
                    file.write(f"{self.at - 1}\n")
            yield {"n": self.at - 1}
        self.at = 0

    def state_dict(self):
        return {"at": torch.tensor(self.at)}

    def load_state_dict(self, state):
        self.at = int(state["at"])


class Offset(IterableDataset):
    """Every pass starts at the loaded offset, unless it `clears` that at a pass's end."""

    def __init__(self, clears):
        self.clears, self.start, self.at = clears, 0, 0

    def __iter__(self):
        for n in range(self.start, SIZE):
            self.at = n + 1
            yield {"n": n}
        self.at = 0
        self.start *= not self.clears

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = self.at = state["at"]


class OwnGenerator(IterableDataset):
    """Each pass goes on with the random numbers where the last one stopped."""

    def __init__(self):
        self.random = random.Random(0)

    def __iter__(self):
        left = list(numbers())
        while left:
            yield left.pop(self.random.randrange(len(left)))


def globally_shuffled():
    rows = list(numbers())
    random.shuffle(rows)
    for row in rows:
        yield row | {"noise": torch.rand(())}


def hugging_face(folder):
    import datasets

    files = sorted(map(str, Path(folder).glob("*.jsonl")))
    return datasets.IterableDataset.from_generator(_lines, gen_kwargs={"files": files})


def _lines(files):
    for file in files:
        yield from map(json.loads, Path(file).read_text().splitlines())


def web_dataset(folder, **options):
    import webdataset

    files = sorted(map(str, Path(folder).glob("*.tar")))
    options = {"shardshuffle": 3, "detshuffle": True, "seed": 1} | options
    return webdataset.WebDataset(files, **options).map(lambda row: json.loads(row["json"]))


def write_files(folder):
    import webdataset

    rows = list(numbers())
    for part in range(3):
        own = rows[part * 14 : (part + 1) * 14]
        Path(folder, f"{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
        with webdataset.TarWriter(f"{folder}/{part}.tar") as writer:
            for row in own:
                writer.write({"__key__": str(row["n"]), "json": row})


class Numbers(Task):
    """Trains on `make()`. A step's `bits` are the sum of 2**n over its samples."""

    def __init__(self, make, evaluation=None, faults=()):
        self.make, self.evaluation, self.faults = make, evaluation, faults

    def setup(self, device):
        if self.faults:
            arm(self.faults)

    def model(self):
        return torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), 0.01)

    def dataset(self):
        return self.make()

    def eval_dataset(self):
        return self.evaluation() if self.evaluation else [{"n": 0}]

    def collate(self, samples):
        return torch.tensor([[sample.pop("n", 0) + 0.0] for sample in map(dict, samples)])

    def loss(self, model, batch):
        bits = (2.0 ** (batch.double() % 48)).mean()
        return Loss((model(batch / 42) - batch.sin()).square().mean(), metrics={"bits": bits})


def numbers_by_step(result, sizes):
    """What each step has trained on, if no number came twice in it."""
    sums = (
        round(mean * size)
        for mean, size in zip(result.history["bits"].to_pylist(), sizes, strict=True)
    )
    return [[n for n in range(48) if total >> n & 1] for total in sums]


def documents(first, count):
    """Document d has d % 7 + 1 tokens, all of the value d."""
    return lambda: ([d] * (d % 7 + 1) for d in range(first, first + count))


class Tokens(Numbers):
    def collate(self, samples):
        return torch.stack([s["input_ids"] + s["position_ids"] / 8 for s in samples]).view(-1, 1)
