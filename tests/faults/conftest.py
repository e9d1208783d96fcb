import pytest

from tests.support.faults import Script
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Noisy


@pytest.fixture(params=[True, False], ids=["shared", "gloo"])
def shared_memory(request):
    """Each fault strikes shared memory, as on one node, and Gloo's connections, as between two."""
    return request.param


@pytest.fixture
def baseline(undisturbed):
    return undisturbed(Noisy(), train=GATED)


@pytest.fixture
def survives(fit, baseline):
    """The run ends with the undisturbed bits, and its callbacks saw each step once."""

    def survives(task, workers, actions=None, **sections):
        script = Script(actions)
        result = fit(task, workers, script, train=GATED, **sections)
        assert_same_bits(result, baseline)
        assert script.steps == list(range(1, 13))
        assert script.events == result.events
        return result

    return survives
