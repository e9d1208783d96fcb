"""Process groups that can be aborted and rebuilt inside a living process."""
