"""The driver's side of a run, without Ray: supervision and the one writer."""
