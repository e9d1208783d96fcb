"""A language model whose micro-batches hold many short sentences or a few long ones.

Each has at most BUDGET tokens with its padding, so all take about the same memory and time.

python examples/token_budget.py
"""

import functools
import random
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from elastic import ElasticTrainer, Loss, Task
from elastic.data import Planned

BUDGET = 512
MICRO_BATCHES = 4
PADDING = 0


def within_budget(lengths):
    """All indices, in groups of similar length."""
    groups = [[]]
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if (len(groups[-1]) + 1) * lengths[index] > BUDGET:
            groups.append([])
        groups[-1].append(index)
    return groups


class TokenBudget(Task):
    def model(self):
        return nn.Sequential(nn.Embedding(256, 32), nn.Tanh(), nn.Linear(32, 256))

    def optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=2e-2)

    def dataset(self):
        sentences = " ".join(topics["specialnames"].split()).encode().split(b". ")
        samples = [torch.tensor(list(each[:BUDGET])) for each in sentences if len(each) > 1]
        groups = within_budget([len(sample) for sample in samples])

        @functools.lru_cache(2)
        def shuffled(epoch):
            return random.Random(epoch).sample(groups, len(groups))

        def plan(step):
            places = range((step - 1) * MICRO_BATCHES, step * MICRO_BATCHES)
            return [shuffled(place // len(groups))[place % len(groups)] for place in places]

        return Planned(samples, plan)

    def collate(self, samples):
        return pad_sequence(samples, batch_first=True, padding_value=PADDING)

    def loss(self, model, batch):
        logits = model(batch[:, :-1]).flatten(0, 1)
        targets = batch[:, 1:].flatten()
        loss = nn.functional.cross_entropy(logits, targets, ignore_index=PADDING)
        # With this weight every token counts the same, whichever micro-batch it is in.
        return Loss(loss, weight=(targets != PADDING).sum())


CONFIG = {
    # Every config needs the two sizes, but here the plan makes the batches.
    "train": {"steps": 40, "global_batch_size": 16, "micro_batch_size": 4},
    "scaling": {"max_workers": 2},
}

if __name__ == "__main__":
    print(ElasticTrainer(TokenBudget(), CONFIG).fit().metrics)
