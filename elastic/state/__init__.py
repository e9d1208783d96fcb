"""Snapshots of the training state: between peers, and as checkpoints."""
