"""Pickling users' values between the processes of one run."""

import pickle


def dumps(value: object) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):
        # A class from the user's script came by value with the Task, and cannot be imported.
        from ray import cloudpickle

        return bytes(cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL))
