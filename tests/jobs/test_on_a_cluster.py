"""Jobs under Ray's real autoscaler, driven by the commands that users type."""

import contextlib
import re
import shlex

import pytest

from elastic.control.client import Client, Unreachable
from elastic.rundir.history import read_events, read_history
from elastic.rundir.storage import Folder
from elastic.state.loading import load_weights
from tests.jobs.autoscaler import until

STEPS = 400

pytestmark = pytest.mark.timeout(900)


class Submitted:
    """A job that trains slowly until `finish()`."""

    def __init__(self, cluster, project, *overrides):
        self.cluster, self.project, self.hurry = cluster, project, project.parent / "hurry"
        given = [f"run.storage_path={project.parent}", f"task.hurry={self.hurry}", *overrides]
        done = submit(cluster, project, *given, "task.shipped=true", "--no-wait")
        assert done.returncode == 0, done.stdout
        self.id = re.search(r"Submitted job (\S+)", done.stdout)[1]
        self.hints = dict(re.findall(r"^  (\w+): +(.*)$", done.stdout, re.MULTILINE))
        self.run = Folder.at(self.hints["run"])

    def job_status(self):
        return self.cluster.call(f"/api/jobs/{self.id}")["status"]

    def log(self):
        return self.cluster.call(f"/api/jobs/{self.id}/logs")["logs"]

    def when(self, condition, what):
        def check():
            assert self.job_status() in ("PENDING", "RUNNING"), self.log()
            with contextlib.suppress(Unreachable):
                status = Client(self.run).status()
                return condition(status) and status

        return until(check, what)

    def trains_on(self, count):
        """The members, once `count` of them have taken a step together."""

        def settled(status):
            return [w.state for w in status.workers] == ["training"] * count

        step = self.when(settled, f"{count} workers").step
        return self.when(lambda s: settled(s) and s.step > step + 1, "a step").workers

    def elastic(self, command, *more):
        return self.cluster.run("elastic", command, self.run, *more)

    def finish(self):
        self.hurry.touch()
        until(lambda: self.job_status() != "RUNNING", "the job to end")
        assert self.job_status() == "SUCCEEDED", self.log()


def submit(cluster, project, *arguments, **variables):
    command = ["elastic", "submit", "line.yaml", *arguments, "--address", cluster.url]
    return cluster.run(*command, cwd=project, **variables)


def ray_job(cluster, project, name, *command):
    """Run to its end through Ray's own command. Returns the run's folder."""
    settings = [f"run.storage_path={project.parent}", f"run.name={name}"]
    options = ["--address", cluster.url, "--working-dir", "."]
    done = cluster.run("ray", "job", "submit", *options, "--", *command, *settings, cwd=project)
    assert done.returncode == 0, done.stdout
    return Folder.at(project.parent / name)


def bits(run):
    return {key: value.numpy().tobytes() for key, value in load_weights(str(run)).items()}


def scraped(cluster, name):
    return {key.removeprefix("ray_elastic_"): value for key, value in cluster.metrics(name).items()}


def test_a_missing_or_wrong_token_is_explained(autoscaler, project):
    (project / "wrong").write_text("0" * 64)
    nowhere = {"HOME": str(project), "RAY_AUTH_TOKEN_PATH": ""}
    for variables in (nowhere, {"RAY_AUTH_TOKEN_PATH": str(project / "wrong")}):
        done = submit(autoscaler, project, f"run.storage_path={project}", **variables)
        assert done.returncode == 1
        # Ray 2.52 logs a line of its own first.
        assert "elastic: Cannot sign in" in done.stdout, done.stdout
        assert "Traceback" not in done.stdout
        assert "ray get-auth-token" in done.stdout


def test_submit_shows_the_log_and_returns_the_jobs_code(autoscaler, project):
    overrides = [f"run.storage_path={project}", "task._target_=tasks.Missing"]
    done = submit(autoscaler, project, *overrides, RAY_ADDRESS="127.0.0.1:1")
    assert done.returncode == 2, done.stdout
    assert re.search(r"^elastic: .*Missing", done.stdout, re.MULTILINE)


@pytest.mark.slow
def test_a_job_grows_shrinks_and_loses_a_node_with_the_bits_of_one_worker(autoscaler, project):
    until(lambda: not autoscaler.nodes(), "a cluster without nodes")
    job = Submitted(autoscaler, project, "scaling.max_workers=3")
    nodes = {worker.node for worker in job.trains_on(3)}
    assert len(nodes) == 3
    assert nodes == autoscaler.nodes()

    def metrics_in_training():
        """An export can be seconds old: from when the workers had joined, but taken no step."""
        metrics = scraped(autoscaler, job.run.name)
        positive = ("step", "loss", "samples_per_second", "generation", "goodput")
        training = all(metrics.get(name, 0) > 0 for name in positive)
        return training and metrics.get("workers") == 3 and metrics

    metrics = until(metrics_in_training, "the metrics of three workers in training")
    assert (metrics["total_steps"], metrics["target_workers"]) == (STEPS, 3)
    assert metrics["goodput"] < 1

    for refused in (["scale", 4], ["scale", 0], ["drain", 99], ["drain", "no-such-node"]):
        assert job.elastic(*refused).returncode == 2

    assert job.elastic("scale", 2).returncode == 0
    kept = {worker.node for worker in job.trains_on(2)}
    until(lambda: autoscaler.nodes() == kept, "the spare node to be removed")

    lost, stalled_s = kept.pop(), Client(job.run).status().stall_s
    autoscaler.lose(lost)
    job.when(lambda status: lost not in {w.node for w in status.workers}, "the loss to be seen")
    assert kept < {worker.node for worker in job.trains_on(2)}
    stall_s = Client(job.run).status().stall_s
    assert stall_s > stalled_s
    until(
        lambda: scraped(autoscaler, job.run.name)["stall_seconds"] == pytest.approx(stall_s),
        "the stall to show in the metrics",
    )
    job.finish()

    until(lambda: not autoscaler.nodes() and not autoscaler.demand(), "an empty cluster")
    assert job.elastic("status").stdout.startswith(f"{job.run}: finished\nstep {STEPS},")
    kinds = {event.kind for event in read_events(job.run)}
    assert {"waiting", "leave"} <= kinds
    assert {"death", "eviction"} & kinds  # Ray's health check races the run's own
    assert "rollback" not in kinds

    alone = ray_job(autoscaler, project, "alone", "python", "script.py")
    assert bits(job.run) == bits(alone)


@pytest.mark.slow
def test_two_runs_keep_their_own_demand_and_a_stopped_one_resumes(autoscaler, project):
    first = Submitted(autoscaler, project, "scaling.max_workers=2")
    first.trains_on(2)
    second = Submitted(autoscaler, project, "scaling.max_workers=2")
    workers = second.when(lambda status: status.step, "a step").workers
    assert sorted(worker.state for worker in workers) == ["pending", "training"]
    [pioneer] = [worker for worker in workers if worker.pid]

    # The second run's demand for another node outlives the first run, and is then met.
    assert autoscaler.run(*shlex.split(first.hints["stop"])).returncode == 0
    until(lambda: first.job_status() == "STOPPED", "the job to stop")
    assert first.elastic("status").stdout.startswith(f"{first.run}: stopped")
    assert pioneer.pid in {worker.pid for worker in second.trains_on(2)}
    assert second.elastic("stop").returncode == 0
    assert not {"leave", "death", "eviction"} & {e.kind for e in read_events(first.run)}

    stopped_at = len(read_history(first.run))
    first.hurry.touch()
    again = autoscaler.run(*shlex.split(first.hints["resume"]), cwd=project)
    assert again.returncode == 0, again.stdout
    assert [e.step for e in read_events(first.run) if e.kind == "resume"] == [stopped_at]
    assert read_history(first.run)["step"].to_pylist() == list(range(1, STEPS + 1))


@pytest.mark.slow
def test_rays_own_command_runs_elastic_train(autoscaler, project):
    run = ray_job(autoscaler, project, "plain", "elastic", "train", "line.yaml", "train.steps=3")
    assert read_history(run)["step"].to_pylist() == [1, 2, 3]
