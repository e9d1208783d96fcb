import gc
import itertools
import json
import signal

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.libraries import warm_libraries  # noqa: E402, F401


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and the tests' child processes would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # else each full collection walks all that torch and Ray have imported


def small_config(name, storage, shared_memory, workers, sections):
    low, high = workers if isinstance(workers, tuple) else (workers, workers)
    config = {
        "run": {"name": name, "storage_path": str(storage)},
        "train": {"steps": 12, "global_batch_size": 20, "micro_batch_size": 3},
        "scaling": {"min_workers": low, "max_workers": high, "shared_memory": shared_memory},
        # A busy host must not look like a fault; tests of timeouts set their own.
        "faults": {"silence_timeout_s": 60, "startup_timeout_s": 200},
    }
    if "epochs" in sections.get("train", {}):
        del config["train"]["steps"]
    return config | {name: config.get(name, {}) | keys for name, keys in sections.items()}


@pytest.fixture
def shared_memory():
    """The value of `scaling.shared_memory`. Override it to test the other transport."""
    return True


@pytest.fixture
def configure(tmp_path, shared_memory, monkeypatch):
    """`configure(workers, train={...}, ...)`: a small run's config, under a new name.

    `workers` is a number, or (min, max).
    """
    # A newcomer that fails is asked for again after this pause. A fork needs no second.
    monkeypatch.setattr("elastic.membership.newcomers.FIRST_PAUSE_S", 0.05)
    numbers = itertools.count()

    def configure(workers=1, **sections):
        return small_config(f"run-{next(numbers)}", tmp_path, shared_memory, workers, sections)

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


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """`undisturbed(task, workers, train={...}, ...)`: the `Baseline` of a run without faults.

    Each Task and config trains once a session, on the CPU. So the Task must not depend on a file
    or a variable that the test changes.
    """
    from ray import cloudpickle

    from tests.support.local import LocalTrainer
    from tests.support.reference import Baseline

    baselines = {}

    def undisturbed(task, workers=1, **sections):
        assert not getattr(task, "faults", ()), "a baseline has no faults"
        settings = json.dumps([workers, sections], sort_keys=True)
        key = (type(task), cloudpickle.dumps(vars(task)), settings)
        if key not in baselines:
            storage = tmp_path_factory.mktemp("baseline")
            config = small_config("baseline", storage, True, workers, sections)
            baselines[key] = Baseline(LocalTrainer(task, config).fit())
        return baselines[key]

    return undisturbed


@pytest.fixture(scope="module")
def ray_cluster():
    """An embedded Ray that the module's tests share. `ElasticTrainer` finds it."""
    from elastic.ray_backend.connect import embedded_ray
    from elastic.util.environment import environment

    # Else Ray starts a process for each CPU at once, and most tests need two or three.
    with environment({"RAY_prestart_worker_first_driver": "0"}), embedded_ray(6):
        yield
