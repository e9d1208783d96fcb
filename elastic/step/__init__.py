"""One training step: compute, reduce, vote, update."""
