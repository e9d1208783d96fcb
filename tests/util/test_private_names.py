"""A private name of another library that has moved costs one feature, with one warning."""

import contextlib
import subprocess
import sys
import warnings
from types import CodeType, FunctionType, SimpleNamespace

import pytest
import ray
import requests
import torch
from omegaconf import OmegaConf
from omegaconf.base import Node
from ray._private import ray_constants, services, state, utils, worker
from ray.dashboard.modules import dashboard_sdk

from elastic import ConfigError
from elastic.config import load_config
from elastic.ray_backend import connect, internals
from elastic.ray_backend.job_client import DEFAULT_ADDRESS, Jobs
from elastic.ray_backend.ray_data import without_cpu_reservations
from elastic.util import private_names
from elastic.worker.materialize import Blueprint

NODE = "a" * 56


@pytest.fixture(autouse=True)
def no_warning_yet(monkeypatch):
    monkeypatch.setattr(private_names, "_warned", set())


@contextlib.contextmanager
def warned(*losses):
    """The block warns once of each of these, and of no other moved name."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    texts = [str(one.message) for one in caught if "A private part" in str(one.message)]
    assert len(texts) == len(losses), texts
    assert all(loss in text for loss, text in zip(losses, texts, strict=True)), texts


def rename(monkeypatch, kind, name):
    """Removes a method that its library needs. Its callers in `kind`'s family follow it."""

    def following(code):
        names = tuple("renamed" if one == name else one for one in code.co_names)
        inner = tuple(following(c) if isinstance(c, CodeType) else c for c in code.co_consts)
        return code.replace(co_names=names, co_consts=inner)

    monkeypatch.setattr(kind, "renamed", getattr(kind, name), raising=False)
    monkeypatch.delattr(kind, name)
    family = [kind]
    for member in family:
        family += [k for k in member.__subclasses__() if not k.__module__.startswith("elastic")]
        for method in vars(member).values():
            if isinstance(method, FunctionType):
                monkeypatch.setattr(method, "__code__", following(method.__code__))


def entered(manager):
    with manager():
        return True


@pytest.mark.parametrize(
    ("owner", "name", "use", "result", "loss"),
    [
        (state.GlobalState, "get_draining_nodes", internals.draining_nodes, set(), "Ray drains"),
        (state, "state", internals.draining_nodes, set(), "Ray drains"),
        (
            state.GlobalState,
            "available_resources_per_node",
            internals.free_resources,
            {},
            "replica",
        ),
        (services, "ConsolePopen", lambda: entered(internals.own_sessions), True, "signal"),
        (
            utils,
            "detect_fate_sharing_support",
            lambda: entered(internals.own_sessions),
            True,
            "signal",
        ),
        (ray._raylet, "AuthenticationTokenLoader", internals.forget_token, None, "another token"),
        (worker, "print_to_stdstream", lambda: internals.DeathNotices().expect(1), None, "notices"),
    ],
)
def test_a_name_that_ray_has_removed(monkeypatch, owner, name, use, result, loss):
    monkeypatch.delattr(owner, name)
    with warned(loss):
        assert use() == use() == result


def test_the_import_needs_none_of_rays_private_modules():
    program = """
import sys, ray, ray.util.metrics
sys.modules |= {name: None for name in sys.modules if name.startswith("ray._")}
from elastic.ray_backend import internals, pool
assert internals.draining_nodes() == set()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "a node that Ray drains" in done.stderr


def test_a_node_is_still_preferred_without_the_private_keyword(monkeypatch):
    def public_only(self, node_id, soft):
        self.node_id = node_id

    monkeypatch.setattr(internals.NodeAffinitySchedulingStrategy, "__init__", public_only)
    with warned("start late"):
        assert internals.preferring(NODE).node_id == NODE


def test_logs_in_a_new_shape_are_still_printed(monkeypatch):
    printed = []
    monkeypatch.setattr(worker, "print_to_stdstream", lambda batch, style: printed.append(batch))
    internals.DeathNotices().expect(1)
    with warned("notices"):
        worker.print_to_stdstream(["a line"], style=None)
    assert printed == [["a line"]]


@pytest.mark.parametrize("removed", [True, False], ids=["removed", "ignored"])
@pytest.mark.parametrize(("address", "losses"), [("192.0.2.1", ["beyond loopback"]), ("::1", [])])
def test_listening_beyond_loopback_is_announced_first(monkeypatch, removed, address, losses):
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: address)
    if removed:
        monkeypatch.delattr(ray_constants, "ENABLE_RAY_CLUSTER")
    with contextlib.ExitStack() as stack, warned(*losses):
        stack.enter_context(internals.loopback_only())


@pytest.mark.parametrize("source", [None, "config = '~/another.yaml'"], ids=["removed", "changed"])
def test_calls_to_metadata_addresses_are_announced(monkeypatch, tmp_path, source):
    monkeypatch.setattr(ray, "__file__", str(tmp_path / "__init__.py"))
    if source:
        (folder := tmp_path / "dashboard/modules/usage_stats").mkdir(parents=True)
        (folder / "usage_stats_head.py").write_text(source)
    with warned("metadata addresses"):
        connect.quiet_environment(tmp_path)


@pytest.mark.slow
def test_embedded_rays_follow_each_other_with_the_first_token(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(connect, "forget_token", lambda: None)
    internals.forget_token()
    try:
        for _ in range(2):
            with connect.embedded_ray(1):
                assert ray.get(ray.remote(lambda: 7).remote(), timeout=60) == 7
    finally:
        internals.forget_token()


@pytest.mark.parametrize("kind", [ray.remote_function.RemoteFunction, ray.actor.ActorClass])
def test_only_users_of_ray_data_hear_that_it_needs_cpus(monkeypatch, kind):
    monkeypatch.delattr(kind, "_remote")
    monkeypatch.delitem(sys.modules, "ray.data", raising=False)
    with warned():
        assert entered(without_cpu_reservations)
    with monkeypatch.context() as imported, warned("Ray Data needs CPUs"):
        imported.setitem(sys.modules, "ray.data", SimpleNamespace())
        assert entered(without_cpu_reservations)


@pytest.mark.parametrize(
    ("name", "loss"), [("_do_request", "no deadline"), ("_upload_package_if_needed", "`excludes`")]
)
def test_a_job_is_submitted_without_a_private_method(monkeypatch, tmp_path, name, loss):
    sent = []

    def dashboard(method, url, json, **_):
        sent.append(json)
        job = {"job_id": "job", "submission_id": "job"}
        answer = job if method == "POST" else {"ray_version": ray.__version__}
        code = 404 if url.endswith("/none") else 200
        return SimpleNamespace(
            status_code=code, text="", json=lambda: answer, raise_for_status=lambda: None
        )

    monkeypatch.setattr(requests, "request", dashboard)
    monkeypatch.setattr(dashboard_sdk, "get_auth_headers_if_auth_enabled", lambda given: {})
    rename(monkeypatch, dashboard_sdk.SubmissionClient, name)
    (tmp_path / "module.py").write_text("")
    job = SimpleNamespace(name="run", entrypoint="true", runtime_env={}, packages=[str(tmp_path)])
    with warned(loss):
        assert Jobs(DEFAULT_ADDRESS).submit(job) == "job"
    (package,) = sent[-1]["runtime_env"]["py_modules"]
    assert package.startswith("gcs://")


@pytest.mark.parametrize("name", ["_get_parent", "_key"])
def test_part_of_a_dictconfig_is_loaded_alone(monkeypatch, name):
    train = {"steps": 3, "global_batch_size": "${.steps}", "micro_batch_size": 1}
    parts = {"inward": {"train": train}, "outward": {"train": train | {"steps": "${n}"}}}
    whole = OmegaConf.create({"n": 7, **parts})
    inward, outward = whole.inward, whole.outward
    rename(monkeypatch, Node, name)
    with warned("larger DictConfig"):
        assert load_config(inward).train.global_batch_size == 3
        with pytest.raises(ConfigError, match="no key of the config"):
            load_config(outward)


def test_the_installed_libraries_have_every_name(tmp_path):
    """The two that need a cluster are in tests/ray_backend/test_on_ray.py."""
    with warned(), internals.loopback_only(), internals.own_sessions():
        connect.quiet_environment(tmp_path)
        internals.preferring(NODE)
        assert hasattr(ray._raylet.AuthenticationTokenLoader.instance(), "reset_cache")
        assert hasattr(worker, "print_to_stdstream")
        assert hasattr(dashboard_sdk.SubmissionClient, "_do_request")


def test_a_hugging_face_model_without_its_initialiser(monkeypatch):
    from transformers import PretrainedConfig, PreTrainedModel

    model = PreTrainedModel(PretrainedConfig())
    model.layer = torch.nn.Linear(2, 2, device="meta")
    with warned():
        Blueprint(model)
    monkeypatch.delattr(PreTrainedModel, "_init_weights")
    with warned("torch's default weights"):
        Blueprint(model)
