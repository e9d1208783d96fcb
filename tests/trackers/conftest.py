import sys

import pytest

from elastic.util.environment import environment
from tests.support.trackers import MLflowStore, WandBStore, quiet_variables, users_variables


@pytest.fixture(scope="module", autouse=True)
def no_real_server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in users_variables():
            patch.delenv(name)
        patch.setattr("elastic.callbacks.sender.GATHER_S", 0.02)
        with environment(quiet_variables(tmp_path_factory.mktemp("home"))):
            yield
            if wandb := sys.modules.get("wandb"):
                wandb.teardown()


@pytest.fixture
def recent_wandb():
    """The protobuf of versions/oldest.txt admits only an older one."""
    pytest.importorskip("wandb", minversion="0.32")


@pytest.fixture
def stores(tmp_path, recent_wandb):
    """Both, since one run can feed them at once."""
    return MLflowStore(tmp_path / "mlflow"), WandBStore(tmp_path / "wandb")
