"""The autoscaler's provider of nodes. Ray's monitor imports a copy, beside one of `raylets.py`."""

import itertools
import uuid
from unittest.mock import patch

from ray._private import parameter
from ray._private.parameter import RayParams
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from raylets import passing_listen_port


class LocalNodes(FakeMultiNodeProvider):
    """Each node unpacks a job's files into a folder of its own, as real machines do.

    In a shared one, a new node would delete the working folder from under running workers.
    """

    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        self._agent_ports = itertools.cycle(provider_config["agent_ports"])

    def _create_node_with_resources_and_labels(self, *args, **kwargs):
        def own_params(**given):
            folder = f"runtime_resources/{uuid.uuid4().hex[:8]}"
            return RayParams(**given | next(self._agent_ports), runtime_env_dir_name=folder)

        with self.lock, patch.object(parameter, "RayParams", own_params), passing_listen_port():
            super()._create_node_with_resources_and_labels(*args, **kwargs)
