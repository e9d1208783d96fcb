import torch
from safetensors.torch import load_file

from elastic.cli import main
from tests.support.tasks import Tokens


def test_a_sharded_run_becomes_one_file_with_every_key(fit, tmp_path, capsys):
    result = fit(Tokens(), 2, mesh={"shard": 2}, train={"steps": 2, "micro_batch_size": 5})
    assert main(["export", result.path, str(tmp_path / "out")]) == 0
    (file,) = (tmp_path / "out").iterdir()
    assert capsys.readouterr().out == f"{file}\n"
    torch.testing.assert_close(load_file(file), result.state_dict(), rtol=0, atol=0)
    Tokens().model().load_state_dict(load_file(file))


def test_nothing_is_overwritten_and_a_wrong_run_is_named(tmp_path, capsys):
    (tmp_path / "mine.txt").write_text("keep")
    assert main(["export", "runs/any", str(tmp_path)]) == 2
    assert "new or empty" in capsys.readouterr().err
    assert main(["export", str(tmp_path / "absent"), str(tmp_path / "out")]) == 1
    assert "absent is no checkpoint" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]
