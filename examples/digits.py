"""The model and data that the migration examples share. Moving over changes none of this."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset


def make_model():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def make_dataset(train):
    features, labels = load_digits(return_X_y=True)
    part = slice(1500) if train else slice(1500, None)
    return TensorDataset(torch.tensor(features[part]).float() / 16, torch.tensor(labels[part]))


def accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean().item()
