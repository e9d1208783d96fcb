"""Marks for the tests that need not run on both transports by default."""

import pytest

no_peers = pytest.mark.parametrize("shared_memory", [True], ids=["no-peers"])
"""No two workers ever exchange a message."""

gloo_on_demand = pytest.mark.parametrize(
    "shared_memory",
    [pytest.param(True, id="shared"), pytest.param(False, id="gloo", marks=pytest.mark.slow)],
)
"""No exchange is cut short, or the other tests cut one short in the same way."""
