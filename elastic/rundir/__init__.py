"""The run's folder: its storage, lease, checkpoints, history and one writer. No torch."""
