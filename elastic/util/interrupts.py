"""Telling a second Ctrl-C, which ends a run at once, from an exit in a user's code, which saves."""

_MARK = "_elastic_forced"


def forced(error: BaseException) -> BaseException:
    setattr(error, _MARK, True)
    return error


def is_forced(error: BaseException) -> bool:
    return hasattr(error, _MARK)
