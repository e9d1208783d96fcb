import json
import os
import shlex
import subprocess
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml

from elastic import ElasticTrainer
from elastic.commands.target import build_task
from elastic.config import load_config

CONF = Path(__file__).parents[2] / "conf"
LAUNCHER = yaml.safe_load((CONF / "cluster/aws.yaml").read_text())
RAYJOB = yaml.safe_load((CONF / "cluster/rayjob.yaml").read_text())


def loaded(name):
    task = yaml.safe_load((CONF / name).read_text())["task"]
    return load_config(CONF / name, [f"{key}=given" for key in blanks("task", task)])


def blanks(key, value):
    if isinstance(value, dict):
        return [blank for name, item in value.items() for blank in blanks(f"{key}.{name}", item)]
    return [key] if value == "???" else []


@pytest.mark.parametrize("name", sorted(path.name for path in CONF.glob("*.yaml")))
def test_every_run_config_loads_and_has_work_for_every_worker(name):
    config = loaded(name)
    assert config.faults.preemption_notices is None  # else a test would ask a real address
    micro_batches = config.train.global_batch_size / config.train.micro_batch_size
    assert micro_batches >= config.max_workers / config.mesh.tensor


@pytest.mark.parametrize("name", ["cpu.yaml", "gpu.yaml", "spot.yaml", "sharded.yaml"])
def test_the_task_takes_its_arguments(name):
    config = loaded(name)
    assert build_task(config.task).heads % config.mesh.tensor == 0
    assert name == "cpu.yaml" or os.path.isabs(config.run.storage_path)


def test_the_mixture_runs_as_its_comment_says(tmp_path, monkeypatch):
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "web.jsonl").write_text('{"text": "A page of the web."}\n' * 2000)
    overrides = [
        f"task.path.web.path={tmp_path / 'web.jsonl'}",
        f"task.path.books.path={__file__}",
        "task.path.wiki.weight=0",
        f"run.storage_path={tmp_path}",
        "run.local=true",
        "train.steps=7",
    ]
    config = load_config(CONF / "mixture.yaml", overrides)
    metrics = ElasticTrainer(build_task(config.task), config).fit().metrics
    assert (metrics["data_web_samples"], metrics["data_books_samples"]) == (6 * 32, 32)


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


def test_nodes_that_come_later_get_the_same_torch_and_ray():
    [install] = [line for line in LAUNCHER["setup_commands"] if "pip install" in line]
    torch = (CONF.parent / "constraints.txt").read_text().strip()
    ray = f"ray=={RAYJOB['spec']['rayClusterSpec']['rayVersion']}"
    assert {torch, ray} <= set(shlex.split(install))


def test_a_new_nodes_setup_outlasts_the_locks_of_its_own_updates(tmp_path):
    stubs = {
        "sudo": 'exec "$@"',
        "sleep": "",
        # apt waits for dpkg's lock if told to, but never for that of the package lists.
        "apt-get": """echo "$*" >> calls
            case "$*" in
                *update*) test "$(wc -l < calls)" -ge 3 ;;
                *DPkg::Lock::Timeout=*) ;;
                *) exit 100 ;;
            esac""",
    }
    for name, body in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    for command in (line for line in LAUNCHER["setup_commands"] if "apt-get" in line):
        variables = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
        subprocess.run(["bash", "-c", command], cwd=tmp_path, env=variables, check=True)
    *updates, install = (tmp_path / "calls").read_text().splitlines()
    assert updates == ["update"] * 3
    assert install.endswith("install -y nfs-common")


def test_the_launcher_file_keeps_rays_own_role_and_says_what_another_needs():
    for node in LAUNCHER["available_node_types"].values():
        assert "IamInstanceProfile" not in node["node_config"]
    assert "iam:PassRole" in (CONF / "cluster/aws.yaml").read_text()


def test_every_pod_drains_for_as_long_as_a_last_save_may_take_and_within_its_grace():
    variables = yaml.safe_load(RAYJOB["spec"]["runtimeEnvYAML"])["env_vars"]
    cluster = RAYJOB["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        own = {each["name"]: each["value"] for each in pod["containers"][0]["env"]}
        drain_s = int(own["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert int(variables["RAY_JOB_STOP_WAIT_TIME_S"]) <= drain_s
        assert drain_s < pod["terminationGracePeriodSeconds"]


def test_the_rayjob_says_how_to_stop_its_own_run_before_it_is_deleted():
    run = loaded(Path(shlex.split(RAYJOB["spec"]["entrypoint"])[2]).name).run
    text = (CONF / "cluster/rayjob.yaml").read_text()
    assert text.index(f"elastic stop {run.storage_path}/{run.name}\n") < text.index(
        "kubectl delete"
    )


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
