"""A worker's side of a run, without Ray."""
