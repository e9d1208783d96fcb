"""A LightningModule and its loaders as they are, on workers that may come and go.

pip install lightning scikit-learn
python examples/lightning_module.py
"""

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassF1Score

from elastic import KeepBest
from elastic.adapters import from_lightning


class Classifier(pl.LightningModule):
    def __init__(self, lr=0.02):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 10))
        self.f1 = MulticlassF1Score(10)

    def training_step(self, batch, batch_idx):
        loss = cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.f1.update(logits, batch[1])
        self.log_dict({"val_loss": cross_entropy(logits, batch[1]), "val_f1": self.f1})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def loaders():
    data = load_digits()
    digits = TensorDataset(torch.tensor(data.data).float() / 16, torch.tensor(data.target))
    train, validation = random_split(digits, [0.85, 0.15])
    return DataLoader(train, batch_size=128, shuffle=True), DataLoader(validation, batch_size=128)


CONFIG = {"train": {"epochs": 3, "micro_batch_size": 64}, "scaling": {"max_workers": 2}}

if __name__ == "__main__":
    trainer = from_lightning(Classifier, loaders, CONFIG, [KeepBest("eval_val_f1", "max")])
    print(trainer.fit().metrics)
