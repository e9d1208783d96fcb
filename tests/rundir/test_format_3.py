"""The folder `format-3` is `Worded()` after 2 of 3 steps. It stays as it is for good."""

import json
import shutil
from pathlib import Path

from elastic.rundir.lease import FORMAT
from tests.rundir.test_tensorboard import shown_texts
from tests.support.faults import events
from tests.support.tasks import Regression, table

FOLDER = Path(__file__).parent / "format-3"
TRAIN = {"steps": 3, "global_batch_size": 16, "micro_batch_size": 4, "eval_every_steps": 1}


class Worded(Regression):
    """It has all that format 3 added: a named set, text, and a metric of both kinds."""

    def eval_dataset(self):
        return {"val": table(7, seed=1)}

    def eval_metrics(self, outputs):
        step = self.progress.step
        return {"say": f"é\n{step}", "both": 0.5 if step == 2 else "none"}


def test_a_run_folder_of_format_3_resumes(fit, tmp_path):
    assert json.loads((FOLDER / "run.json").read_text())["format"] == 3 <= FORMAT
    shutil.copytree(FOLDER, tmp_path / "run")
    resumed = fit(Worded(), run={"name": "run"}, train=TRAIN)
    assert [event.step for event in events(resumed, "resume")] == [2]
    assert not events(resumed, "warning")
    said = ["é\n1", "é\n2", "é\n3"]
    expected = {
        "has_evaluation": [True] * 3,
        "eval_val_say": said,
        "eval_val_both": [None, 0.5, None],
        "eval_val_both_text": ["none", None, "none"],
    }
    assert resumed.history.select(list(expected)).to_pydict() == expected
    texts = shown_texts(tmp_path / "run/tensorboard", "eval_val_say/text_summary")
    assert [page.text for page in texts.values()] == said
