import json
import os
import shlex
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml

from elastic.commands.target import build_task
from elastic.config import load_config

CONF = Path(__file__).parents[2] / "conf"
LAUNCHER = yaml.safe_load((CONF / "cluster/aws.yaml").read_text())
RAYJOB = yaml.safe_load((CONF / "cluster/rayjob.yaml").read_text())


def loaded(name):
    task = yaml.safe_load((CONF / name).read_text())["task"]
    blanks = [f"task.{key}=given" for key, value in task.items() if value == "???"]
    return load_config(CONF / name, blanks)


@pytest.mark.parametrize("name", sorted(path.name for path in CONF.glob("*.yaml")))
def test_every_run_config_loads_and_has_work_for_every_worker(name):
    config = loaded(name)
    micro_batches = config.train.global_batch_size / config.train.micro_batch_size
    assert micro_batches >= config.max_workers / config.mesh.tensor


@pytest.mark.parametrize("name", ["cpu.yaml", "gpu.yaml", "spot.yaml", "sharded.yaml"])
def test_the_task_takes_its_arguments(name):
    config = loaded(name)
    assert build_task(config.task).heads % config.mesh.tensor == 0
    assert name == "cpu.yaml" or os.path.isabs(config.run.storage_path)


def test_the_launcher_file_fits_rays_schema():
    schema = json.loads(files("ray.autoscaler").joinpath("ray-schema.json").read_text())
    jsonschema.validate(LAUNCHER, schema)
    head, spot = (LAUNCHER["available_node_types"][name] for name in ("head", "spot_gpu"))
    assert "InstanceMarketOptions" not in head["node_config"]
    assert spot["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}


def test_both_clusters_can_hold_the_spot_run():
    _, _, path, *overrides = shlex.split(RAYJOB["spec"]["entrypoint"])
    scaling = load_config(CONF / Path(path).name, overrides).scaling
    [pods] = RAYJOB["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    nodes = LAUNCHER["available_node_types"]["spot_gpu"]
    most = min(pods["maxReplicas"], nodes["max_workers"], LAUNCHER["max_workers"])
    assert most >= scaling.max_workers + scaling.spares
    limits = pods["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert min(int(limits["cpu"]), nodes["resources"]["CPU"]) >= scaling.cpus_per_worker


def closed(schema):
    """Kubernetes drops unknown fields without a word. Here they are errors."""
    if isinstance(schema, dict):
        schema = {key: closed(value) for key, value in schema.items()}
        if schema.get("type") == "object" and "properties" in schema:
            schema.setdefault("additionalProperties", False)
    return schema


@pytest.mark.skipif(
    "KUBERAY_RAYJOB_CRD" not in os.environ,
    reason="set KUBERAY_RAYJOB_CRD to the path of KubeRay's ray.io_rayjobs.yaml",
)
def test_the_rayjob_fits_kuberays_crd():
    crd = yaml.safe_load(Path(os.environ["KUBERAY_RAYJOB_CRD"]).read_text())["spec"]
    [schema] = [
        closed(version["schema"]["openAPIV3Schema"])
        for version in crd["versions"]
        if f"{crd['group']}/{version['name']}" == RAYJOB["apiVersion"]
    ]
    validator = jsonschema.Draft4Validator(schema)
    assert RAYJOB["kind"] == crd["names"]["kind"]
    assert [error.message for error in validator.iter_errors(RAYJOB)] == []
    assert not validator.is_valid({**RAYJOB, "spec": {**RAYJOB["spec"], "entrypiont": ""}})
