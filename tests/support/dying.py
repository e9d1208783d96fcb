"""Faults for Tasks that know nothing of the tests: recipes and examples."""

import copy
import os

from elastic.worker import hooks
from tests.support.faults import Fault, arm


def dying(task, worker, after, phase="reduce"):
    """The same Task, but this worker is killed in the middle of the step that follows `after`."""

    driver = os.getpid()

    class Dying(type(task)):
        def setup(self, device):
            # The driver, or a process of its own, rebuilds the weights of checkpoint.exclude.
            if os.getpid() != driver and hooks._current:
                arm([Fault(worker, after, phase)])
            super().setup(device)

    twin = copy.copy(task)
    twin.__class__ = Dying
    return twin
