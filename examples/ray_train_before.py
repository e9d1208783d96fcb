"""A Ray Train script. ray_train_after.py is the same training as a Task.

python examples/ray_train_before.py
"""

import os
import tempfile

import ray.train
import torch
from digits import accuracy, make_dataset, make_model
from ray.train.torch import TorchTrainer, prepare_data_loader, prepare_model
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader


def train(config):
    torch.manual_seed(0)
    net = make_model()
    model = prepare_model(net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"])
    loader = prepare_data_loader(DataLoader(make_dataset(train=True), 32, shuffle=True))
    test_features, test_labels = make_dataset(train=False).tensors

    first_epoch = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = torch.load(f"{folder}/state.pt")
        net.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first_epoch = state["epoch"] + 1

    for epoch in range(first_epoch, 5):
        loader.sampler.set_epoch(epoch)
        for features, labels in loader:
            optimizer.zero_grad()
            cross_entropy(model(features), labels).backward()
            optimizer.step()
        state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        with tempfile.TemporaryDirectory() as folder:
            torch.save(state, f"{folder}/state.pt")
            saves = ray.train.get_context().get_world_rank() == 0
            ray.train.report(
                {"accuracy": accuracy(net(test_features), test_labels)},
                ray.train.Checkpoint.from_directory(folder) if saves else None,
            )


if __name__ == "__main__":
    result = TorchTrainer(
        train,
        train_loop_config={"lr": 0.01},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            storage_path=os.path.abspath("runs"),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
            failure_config=ray.train.FailureConfig(max_failures=3),
        ),
    ).fit()
    print(f"accuracy {result.metrics['accuracy']:.3f}")
    print(result.checkpoint)
