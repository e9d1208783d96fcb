import itertools

import pytest

pytest.register_assert_rewrite("tests.support")


@pytest.fixture
def shared_memory():
    return True


@pytest.fixture
def configure(tmp_path, shared_memory):
    """`configure(workers, train={...}, ...)`: a small run's config, under a new name.

    `workers` is a number, or (min, max).
    """
    numbers = itertools.count()

    def configure(workers=1, **sections):
        low, high = workers if isinstance(workers, tuple) else (workers, workers)
        config = {
            "run": {"name": f"run-{next(numbers)}", "storage_path": str(tmp_path)},
            "train": {"steps": 12, "global_batch_size": 20, "micro_batch_size": 3},
            "scaling": {"min_workers": low, "max_workers": high, "shared_memory": shared_memory},
            # A loaded test machine must not look like a fault; tests of timeouts set their own.
            "faults": {"silence_timeout_s": 60, "startup_timeout_s": 200},
        }
        if "epochs" in sections.get("train", {}):
            del config["train"]["steps"]
        return config | {name: config.get(name, {}) | keys for name, keys in sections.items()}

    return configure


@pytest.fixture
def fit(configure):
    """`fit(task, workers, script={step: action}, train={...}, ...)`, without Ray."""
    from tests.support.faults import Script
    from tests.support.local import LocalTrainer

    def fit(task, workers=1, script=None, cluster=None, **sections):
        callbacks = [script if isinstance(script, Script) else Script(script)] if script else []
        return LocalTrainer(task, configure(workers, **sections), callbacks, **cluster or {}).fit()

    return fit


@pytest.fixture(scope="module")
def ray_cluster():
    """An embedded Ray that the module's tests share. `ElasticTrainer` finds it."""
    from elastic.ray_backend.connect import embedded_ray

    with embedded_ray(6):
        yield
