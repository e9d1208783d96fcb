"""`elastic.replay`: any step of a run, computed again in the caller's process."""
