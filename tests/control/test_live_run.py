"""The commands against a real `fit()`."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

from elastic import Callback
from elastic.cli import main
from elastic.rundir import checkpoints
from elastic.rundir.storage import Folder
from tests.support.faults import events, members, settled, until
from tests.support.local import LocalTrainer
from tests.support.tasks import Regression


class Started(Callback):
    def __init__(self):
        self.stepped = threading.Event()

    def on_step(self, record):
        self.stepped.set()


def test_a_run_is_steered_from_its_folder(configure, capsys):
    started = Started()
    trainer = LocalTrainer(Regression(), configure((1, 2), train={"steps": 10**8}), [started])

    def elastic(command, *more, code=0):
        assert main([command, path, *map(str, more)]) == code
        return "".join(capsys.readouterr())

    with ThreadPoolExecutor(1) as pool:
        fitting = pool.submit(trainer.fit)
        try:
            until(lambda: started.stepped.is_set() or fitting.done(), "a step")
            path = trainer.path
            settled(2)(trainer)
            status = json.loads(elastic("status", "--json"))
            assert (status["state"], status["total_steps"]) == ("training", 10**8)

            assert "1 to 2" in elastic("scale", 3, code=2)
            assert "no worker or node" in elastic("drain", 99, code=2)

            drained = status["workers"][0]["id"]
            assert f"worker {drained}" in elastic("drain", drained)
            until(lambda: drained not in [w.id for w in trainer.status().workers], "the drain")
            elastic("scale", 1)
            until(lambda: len(members(trainer)) == 1, "one worker")

            assert checkpoints.verify(Folder.at(elastic("checkpoint").strip()))
            assert elastic("stop").startswith(f"{path}: stopped")
        except BaseException:
            if not fitting.done():
                trainer.stop()
            raise
    result = fitting.result()
    assert not events(result, "death")
    assert json.loads(elastic("status", "--json"))["step"] == result.metrics["step"]
    assert not {"control.json", "control.token"} & set(Folder.at(path).names())
