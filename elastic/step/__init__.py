"""One training step: compute, reduce, vote, clip, update. Start with `step.train_step`."""
