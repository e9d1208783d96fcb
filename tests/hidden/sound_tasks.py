"""Sound Tasks with caches that would break if only a part of them were put back."""

import os
import threading
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.tasks import Regression, table

ROWS = 512
SHARD = 128


def write_shards(folder):
    for index, rows in enumerate(torch.cat(table(ROWS).tensors, dim=1).split(SHARD)):
        rows.numpy().tofile(folder / f"{index}.bin")
    return str(folder)


class Shards:
    """Subclasses keep some of what `read` gave."""

    def __init__(self, folder):
        self.folder = folder
        self.prepare()

    def prepare(self):
        pass

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        row = torch.tensor(self.row(index))
        return row[:8], row[8:]

    def read(self, shard):
        return np.fromfile(f"{self.folder}/{shard}.bin", np.float32).reshape(-1, 9)

    def row(self, index):
        return self.read(index // SHARD)[index % SHARD]


class OneOpenShard(Shards):
    shard = file = None

    def row(self, index):
        if index // SHARD != self.shard:
            if self.file:
                self.file.close()
            self.shard = index // SHARD
            self.file = open(f"{self.folder}/{self.shard}.bin", "rb")  # noqa: SIM115
        self.file.seek(36 * (index % SHARD))
        return np.frombuffer(self.file.read(36), np.float32)


class SlotsInAnArray(Shards):
    def prepare(self):
        self.slots, self.store = {}, np.zeros((ROWS, 9), np.float32)

    def row(self, index):
        if index not in self.slots:
            self.slots[index] = len(self.slots)
            self.store[self.slots[index]] = super().row(index)
        return self.store[self.slots[index]]


class SlotsInALongList(SlotsInAnArray):
    def prepare(self):
        self.slots, self.store = {}, [None] * 20_000


class SlotsOnDisk(SlotsInAnArray):
    def prepare(self):
        path = f"{self.folder}/cache-{os.getpid()}"
        self.slots, self.store = {}, np.memmap(path, np.float32, "w+", shape=(ROWS, 9))


class Decoder(Shards):
    """Like a video's reader, it seeks only if the next frame is not the wanted one."""

    def prepare(self):
        self.rows = np.concatenate([self.read(shard) for shard in range(ROWS // SHARD)]).tolist()
        self.frames, self.at = iter(self.rows), 0

    def row(self, index):
        if index < self.at:
            self.frames, self.at = iter(self.rows), 0
        for _ in range(index + 1 - self.at):
            row = next(self.frames)
        self.at = index + 1
        return row


class Preloaded(Shards):
    def prepare(self):
        self.loaded, self.wanted = {}, set()
        threading.Thread(target=self.preload, daemon=True).start()

    def preload(self):
        while not self.wanted:
            time.sleep(0.01)
        for shard in range(ROWS // SHARD):
            self.loaded[shard] = self.read(shard)

    def row(self, index):
        self.wanted.add(index // SHARD)
        while index // SHARD not in self.loaded:
            time.sleep(0.01)
        return self.loaded[index // SHARD][index % SHARD]


class Unpacked(Shards):
    unpacked = False

    def row(self, index):
        if not self.unpacked:
            os.mkdir(f"{self.folder}/unpacked-{os.getpid()}")
            self.unpacked = True
        return super().row(index)


class FromShards(Regression):
    def dataset(self):
        return self.kind(self.folder)


class OpensItsLogLate(Regression):
    log = None

    def after_update(self, model):
        if self.log is None:
            self.log = open(self.path, "w", buffering=1)  # noqa: SIM115
        if not self.progress.rehearsal:
            print(self.progress.step, file=self.log)


class MakesAFolderOnce(Regression):
    made = False

    def loss(self, model, batch):
        if not self.made:
            os.mkdir(f"{self.folder}/worker-{os.getpid()}")
            self.made = True
        return super().loss(model, batch)


class CachesByStep(Regression):
    at = 0

    def loss(self, model, batch):
        if self.at != self.progress.step:
            self.at, self.scale = self.progress.step, 1 / (1 + self.progress.step)
        return super().loss(model, batch) * self.scale


class GrowsItsTable(Regression):
    """A read past the table's end would end the process, as it does on a GPU."""

    length, positions = 0, torch.ones(0)

    def loss(self, model, batch):
        length = 3 * self.progress.step
        if length > self.length:
            self.length, self.positions = length, torch.arange(length).cos()
        if length > len(self.positions):
            os._exit(1)
        return super().loss(model, batch) * self.positions[length - 1].abs()


class MergedInEvalMode(nn.Linear):
    """As in loralib. Each trip through eval mode rounds the weight."""

    def __init__(self):
        super().__init__(8, 8)
        self.delta = nn.Parameter(torch.randn(8, 8))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.delta if mode else self.delta
        return super().train(mode)

    def forward(self, x):
        self.rows = len(x)
        return super().forward(x) + (F.linear(x, self.delta) if self.training else 0)


@dataclass
class Video:
    frames: list


@dataclass
class Frame:
    number: int
    video: Video
