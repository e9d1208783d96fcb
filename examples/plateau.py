"""Two evaluation sets. The learning rate halves whenever the loss on the noisy one stops falling.

pip install scikit-learn
python examples/plateau.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from elastic import ElasticTrainer, Loss, Schedule, Task


def digits(part, noise=0.0):
    data = load_digits()
    pixels = torch.tensor(data.data[part]).float() / 16
    return TensorDataset(pixels + noise * torch.randn_like(pixels), torch.tensor(data.target[part]))


class Digits(Task):
    def model(self):
        return nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 10))

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=0.03)

    def scheduler(self, optimizer):
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return Schedule(plateau, "eval", metric="eval_noisy_loss")

    def dataset(self):
        return digits(slice(1536))

    def eval_dataset(self):
        return {"clean": digits(slice(1536, None)), "noisy": digits(slice(1536, None), noise=0.5)}

    def loss(self, model, batch):
        logits, labels = model(batch[0]), batch[1]
        outputs = {"guesses": logits.argmax(1), "labels": labels}
        return Loss(cross_entropy(logits, labels), outputs=outputs)

    def eval_metrics(self, outputs):
        wrong = outputs["guesses"] != outputs["labels"]
        pairs = zip(
            outputs["labels"][wrong].tolist(), outputs["guesses"][wrong].tolist(), strict=True
        )
        mistakes = [f"a {label} was read as a {guess}" for label, guess in pairs]
        return {"accuracy": 1 - wrong.float().mean(), "mistakes": "\n".join(mistakes[:3])}


CONFIG = {
    "train": {"steps": 36, "global_batch_size": 128, "micro_batch_size": 32, "eval_every_steps": 4},
    "scaling": {"max_workers": 2},
}

if __name__ == "__main__":
    trainer = ElasticTrainer(Digits(), CONFIG)
    print(trainer.fit().metrics)
    print(trainer.evaluate().outputs["noisy"]["guesses"][:20])
