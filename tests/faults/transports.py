"""A mark for the tests that need not run on both transports."""

import pytest

no_peers = pytest.mark.parametrize("shared_memory", [True], ids=["no-peers"])
"""No two workers ever exchange a message."""
