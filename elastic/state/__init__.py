"""The training state, and its snapshots: between peers, and as checkpoints."""
