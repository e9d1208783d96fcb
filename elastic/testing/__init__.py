"""For a user's own tests: `check` tries a Task in this process, without Ray."""

from elastic.testing.trial import check

__all__ = ["check"]
