"""W&B's own client in its online mode, against a stand-in for the server."""

import json
import threading

import pytest

from elastic import ElasticTrainer, WandB
from tests.support.faults import Script, events, until
from tests.support.tasks import Regression
from tests.support.wandb_server import WandBServer

pytestmark = pytest.mark.slow


@pytest.fixture
def server(monkeypatch, recent_wandb):
    import wandb

    with WandBServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield server
        wandb.teardown()
        server.shutdown()


def test_a_server_that_is_down_at_the_start_gets_each_step_once(configure, server, tmp_path):
    tracker = WandB(dir=tmp_path, timeout_s=5)

    def train(steps, *callbacks):
        keys = {"steps": steps, "micro_batch_size": 20}
        config = configure(run={"name": "a", "local": True}, train=keys)
        return ElasticTrainer(Regression(), config, [tracker, *callbacks]).fit()

    def comes_back(_):
        until(lambda: tracker._sender._trouble, "the outage")
        server.is_down = False
        until(lambda: tracker._sender._mark, "the tracked run", 40)

    server.is_down = True
    train(4, Script({2: comes_back}))
    assert len(server.history) == 4
    result = train(6)
    (warning,) = events(result, "warning")
    assert "Cannot send to WandB" in warning.message
    assert len(server.ids - {None}) == 1
    sent = [(row["_step"], row["loss"]) for row in map(json.loads, server.history)]
    assert sent == [(row["step"], row["loss"]) for row in result.history.to_pylist()]
