"""The errors that users see. Each says what was wrong, where, and what to do about it."""


class ElasticError(Exception):
    """Base of every error that this package raises on purpose."""


class ConfigError(ElasticError):
    """A setting is wrong, or does not fit the run that it would resume."""


class TaskError(ElasticError):
    """The Task raised (the message holds its traceback), or broke its contract."""


class DataError(TaskError):
    """A data file cannot be read, or could be read in more than one way."""


class ClusterError(ElasticError):
    """The cluster cannot carry the run: too few resources, or too many failures."""


class CheckpointError(ElasticError):
    """The run's storage cannot be read or written."""


def public_name(error: ElasticError) -> str:
    """An error crosses processes by the name of its public class."""
    return next(kind for kind in type(error).__mro__ if kind.__module__ == __name__).__name__


def named(name: str | None, message: str) -> ElasticError:
    return globals().get(name or "", ClusterError)(message)
