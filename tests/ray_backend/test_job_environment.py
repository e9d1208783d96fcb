"""A worker's hash seed comes by its runtime_env, which must keep the Ray job's own."""

import os

import pytest

from elastic import ElasticTrainer
from elastic.ray_backend.connect import embedded_ray
from elastic.util.hash_seed import own_hash_seed
from tests.support.tasks import Regression


class Expecting(Regression):
    def setup(self, device):
        assert (own_hash_seed(), os.environ["OF_THE_JOB"]) == (self.hash_seed, "kept")


@pytest.mark.slow
def test_the_jobs_variables_stay_and_its_hash_seed_is_the_default(configure, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with embedded_ray(2, runtime_env={"env_vars": {"OF_THE_JOB": "kept", "PYTHONHASHSEED": "5"}}):
        assert len(ElasticTrainer(Expecting(hash_seed=5), configure()).fit().history) == 12
        monkeypatch.setenv("PYTHONHASHSEED", "0")
        assert len(ElasticTrainer(Expecting(hash_seed=0), configure()).fit().history) == 12
