import multiprocessing

import torch

from elastic.config import load_config
from elastic.worker.solo import open_solo
from tests.support.tasks import Noisy


def test_a_solo_worker_has_a_clusters_bits_and_leaves_nothing_behind(undisturbed, configure):
    expected = undisturbed(Noisy(), 2).history["loss"].to_pylist()
    task = Noisy()
    config = load_config(configure(2, train={"loader_workers": 2}))
    children = set(multiprocessing.active_children())
    generator = torch.get_rng_state()
    with open_solo(task, config) as solo:
        assert len(set(multiprocessing.active_children()) - children) == 2
        assert [solo.step().row["loss"] for _ in range(5)] == expected[:5]
        assert solo.warnings() == []
    assert set(multiprocessing.active_children()) <= children
    assert vars(task) == {}
    assert torch.equal(torch.get_rng_state(), generator)
