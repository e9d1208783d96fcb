"""Pickling users' values between the processes of one run."""

import pickle


def dumps(value: object) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):
        # A class from the user's script came by value with the Task, and cannot be imported.
        return dumps_by_value(value)


def dumps_by_value(value: object) -> bytes:
    """Pickle with Ray's cloudpickle, which knows Ray's own objects and a script's classes."""
    from ray import cloudpickle

    return bytes(cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL))
