"""The autoscaler's provider of nodes. Ray's monitor process imports it."""

import functools
import uuid
from unittest.mock import patch

from ray._private import parameter
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class LocalNodes(FakeMultiNodeProvider):
    """Each node unpacks a job's files into a folder of its own, as real machines do.

    In a shared one, a new node would delete the working folder from under running workers.
    """

    def _create_node_with_resources_and_labels(self, *args, **kwargs):
        folder = f"runtime_resources/{uuid.uuid4().hex[:8]}"
        own = functools.partial(parameter.RayParams, runtime_env_dir_name=folder)
        with self.lock, patch.object(parameter, "RayParams", own):
            super()._create_node_with_resources_and_labels(*args, **kwargs)
