import pytest

from tests.support.faults import Script
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED as TRAIN
from tests.support.tasks import Noisy


@pytest.fixture
def shared_memory():
    """Faults here strike Gloo's connections, as between nodes."""
    return False


@pytest.fixture
def undisturbed(fit):
    return fit(Noisy(), train=TRAIN)


@pytest.fixture
def survives(fit, undisturbed):
    """The run ends with the undisturbed bits, and its callbacks saw each step once."""

    def survives(task, workers, actions=None, **sections):
        script = Script(actions)
        result = fit(task, workers, script, train=TRAIN, **sections)
        assert_same_bits(result, undisturbed)
        assert script.steps == list(range(1, 13))
        assert script.events == result.events
        return result

    return survives
