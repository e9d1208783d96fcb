"""Every setting with its type, range and meaning. The tables of docs/config.md come from here."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt
from omegaconf import MISSING

Count = Annotated[int, Ge(1), Lt(2**63)]
Natural = Annotated[int, Ge(0), Lt(2**63)]
Amount = Annotated[float, Gt(0), Lt(2**63)]
Workers = Annotated[int, Ge(1), Le(100_000)]
Timeout = Annotated[float, Gt(0), Le(1_000_000)]  # Longer waits overflow locks and sockets.


@dataclass
class RunConfig:
    """The run's identity. The same name and path again resumes from the newest checkpoint."""

    name: str | None = None
    """The run's folder under `storage_path`. By default a new one each time."""
    storage_path: str = "./runs"
    """A path that every node shares, or a URI that pyarrow opens (`s3://bucket/runs`)."""
    seed: Natural = 0
    """Decides the initial weights, the order of samples and every random draw."""
    init_from: str | None = None
    """A checkpoint, run folder or safetensors file whose weights a new run starts from."""
    fork_from: str | None = None
    """A checkpoint of another run. A new run takes its whole state, its step and its history."""
    local: bool = False
    """No Ray: one worker in the caller's thread. Of `scaling`, only device and threads count."""
    detached: bool = False
    """On a Ray cluster, training goes on if the driver dies. The same name and path attaches."""


@dataclass
class TrainConfig:
    """What a step is, and how many there are."""

    steps: Count | None = None
    """Steps to train for, over as many epochs as that takes. Give this or `epochs`."""
    epochs: Count | None = None
    """Passes over the dataset. Give this or `steps`."""
    global_batch_size: Count = MISSING
    """Samples in one step, whatever the number of workers."""
    micro_batch_size: Count = MISSING
    """Samples in one forward pass: the unit that workers share. A resume may change it."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """`bf16` and `fp16` mean autocast; `fp16` adds loss scaling."""
    clip_norm: Annotated[float, Gt(0)] | None = None
    """Clip the step's gradient to this global norm."""
    clip_norm_type: Annotated[float, Ge(1)] = 2.0
    """The order of that norm, and of `grad_norm` in the history. `.inf` is the largest value."""
    clip_value: Annotated[float, Gt(0)] | None = None
    """Then clamp each element of the gradient to this size."""
    offload_optimizer: bool = False
    """Keep the optimizer's state on the CPU, and step there."""
    deterministic: bool = True
    """Add gradients along a fixed tree, for equal bits on any number of workers."""
    deterministic_kernels: bool | None = None
    """Ask torch for deterministic kernels. By default the same as `deterministic`."""
    compile: bool = False
    """Run the model through `torch.compile`."""
    shuffle: bool = True
    """A new order each epoch. If false, samples come in index order."""
    drop_last: bool = False
    """Leave out an epoch's last batch if it is short."""
    eval_every_steps: Count | None = None
    """Evaluate this often. A Task with an `eval_dataset` is always evaluated at the end."""
    loader_workers: Annotated[int, Ge(0), Le(256)] = 0
    """Processes for each worker that load micro-batches ahead."""
    max_skipped_steps: Count = 25
    """Fail after this many skipped steps in a row, not counting a loss scale's way down to 1."""
    skip_steps: list[Count] = field(default_factory=list)
    """These steps are `skipped`: the data moves on unloaded, and schedulers do not step."""
    lr_scale: Amount = 1.0
    """Multiplies the rates that optimizers and schedulers give. It may change on a resume."""
    shuffle_window: Count = 10_000
    """With `shuffle`, how many of an iterable's records are shuffled together, in memory."""


@dataclass
class ScalingConfig:
    """How many workers, and what each one needs."""

    min_workers: Workers | None = None
    """Below this the run saves and waits. By default one replica."""
    max_workers: Workers | None = None
    """What the run asks the cluster for. By default `min_workers`."""
    spares: Annotated[int, Ge(0), Le(100_000)] = 0
    """Warm workers, beyond `max_workers`, that step in at once."""
    use_gpu: bool | Literal["auto"] = "auto"
    """Train on GPUs. `auto`: if the cluster has any; say `true` if it starts from none."""
    cpus_per_worker: Annotated[float, Ge(0), Lt(2**63)] = 1.0
    """CPUs that Ray reserves for a worker. Also torch's thread count, rounded down."""
    resources_per_worker: dict[str, Amount] = field(default_factory=dict)
    """Custom Ray resources that a worker needs, and `memory` in bytes."""
    shared_memory: bool = True
    """On Linux, CPU tensors pass between the workers of one node through memory, not TCP."""
    policy: Literal["max", "efficient"] = "max"
    """`max` keeps `max_workers`. `efficient` gives back workers that add too little."""
    min_efficiency: Annotated[float, Ge(0), Le(1)] = 0.5
    """For `efficient`: the part of one worker's throughput that a further one must add."""
    gpus_per_worker: Annotated[float, Ge(0.01), Le(1)] = 1.0
    """Below 1, workers share a GPU: 0.25 puts four on one. For trying things out, not for speed."""


@dataclass
class MeshConfig:
    """A replica of the model is `shard` x `tensor` workers."""

    shard: Workers = 1
    """Workers that split the parameters, gradients and optimizer state (FSDP2)."""
    tensor: Workers = 1
    """Workers that split single layers, by the plan in `Task.parallelize`."""

    @property
    def size(self) -> int:
        return self.shard * self.tensor


@dataclass
class CheckpointConfig:
    """When to save. There is always a final checkpoint."""

    every_steps: Count | None = None
    """Save at every multiple of this step."""
    every_s: Amount | None = 600.0
    """Save when the newest checkpoint is this old."""
    keep: Count = 3
    """How many of the newest checkpoints stay."""
    exclude: list[str] = field(default_factory=list)
    """Globs of keys to leave out: frozen weights that `Task.model` rebuilds."""
    memory_every_steps: Count | None = None
    """On a mesh: [copy each shard](sharding.md#copies-in-memory) to host memory this often."""


@dataclass
class FaultsConfig:
    """When to give up on a worker, or on the run. Every other timeout derives from these."""

    silence_timeout_s: Timeout = 15.0
    """Evict a worker that does not answer, or that its peers cannot reach, for this long."""
    hang_timeout_s: Timeout = 600.0
    """Limit for one micro-batch or update, after which its worker is evicted, and for storage."""
    startup_timeout_s: Timeout = 900.0
    """How long a worker may take to start, and the run may wait for `min_workers`."""
    max_failures: Natural = 5
    """Recoveries without a new highest step before the run fails. Drains do not count."""
    audit_every_steps: Count = 100
    """Compare the replicas' state this often, as well as after each change of membership."""
    preemption_notices: Literal["aws", "gcp", "azure"] | None = None
    """Drain a node when this cloud [gives notice](spot.md) that it is about to go."""
    preemption_endpoint: str | None = None
    """The URL of the cloud's metadata service, without a path. By default the cloud's own."""
    verify_every_steps: Count | None = None
    """Workers [check each other's gradients](verification.md) this often."""
    node_timeout_s: Timeout | None = None
    """Give up a [silent node](guarantees.md#silent-nodes) whose kernel does not answer for this
    long. By default a fifteenth of `silence_timeout_s`, and at least 1 s."""


@dataclass
class ControlConfig:
    """The gRPC service behind `elastic status`, `scale`, `drain`, `checkpoint` and `stop`."""

    enabled: bool = True
    """Serve while the run lives."""
    host: str = "127.0.0.1"
    """The address to bind. Any but loopback needs `tls_cert` and `tls_key`."""
    port: Annotated[int, Ge(0), Le(65_535)] = 0
    """The port to bind. 0 picks a free one."""
    tls_cert: str | None = None
    """Path of the server's PEM certificate."""
    tls_key: str | None = None
    """Path of its PEM private key."""


@dataclass
class TrackConfig:
    """The [trackers](trackers.md) that get the run's steps. All of it may change on a resume."""

    mlflow: bool | None = None
    """Log to MLflow. By default, if `mlflow_uri` is given."""
    wandb: bool | None = None
    """Log to Weights & Biases. By default, if any `wandb_` key is given."""
    tune: bool = False
    """Report each evaluation to the Ray Tune trial that calls `fit()`."""
    project: str | None = None
    """MLflow's experiment and W&B's project."""
    name: str | None = None
    """The tracked run's name. By default that of the run's folder."""
    tags: dict[str, str] = field(default_factory=dict)
    """MLflow's tags. In W&B each is a tag `KEY=VALUE`."""
    mlflow_uri: str | None = None
    """The server or store. By default MLflow's own choice, such as `MLFLOW_TRACKING_URI`."""
    wandb_entity: str | None = None
    """The team or user that owns the project."""
    wandb_group: str | None = None
    """The group that the run belongs to."""
    wandb_mode: Literal["online", "offline"] | None = None
    """By default W&B's own choice, such as `WANDB_MODE`."""
    wandb_dir: str | None = None
    """Where W&B makes its folder. By default `WANDB_DIR`, or the current one."""
    timeout_s: Timeout = 30.0
    """A tracker that takes no step for this long is warned of, and at the end given up."""

    @property
    def uses_mlflow(self) -> bool:
        return bool(self.mlflow_uri) if self.mlflow is None else self.mlflow

    @property
    def uses_wandb(self) -> bool:
        keys = (self.wandb_entity, self.wandb_group, self.wandb_mode, self.wandb_dir)
        return any(keys) if self.wandb is None else self.wandb


@dataclass
class Config:
    task: dict[str, Any] = field(default_factory=dict)
    """For the command line: `_target_`, the dotted path of a Task, and its arguments."""
    run: RunConfig = field(default_factory=RunConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    scaling: ScalingConfig = field(default_factory=ScalingConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    faults: FaultsConfig = field(default_factory=FaultsConfig)
    control: ControlConfig = field(default_factory=ControlConfig)
    track: TrackConfig = field(default_factory=TrackConfig)

    @property
    def min_workers(self) -> int:
        return self.scaling.min_workers or self.mesh.size

    @property
    def max_workers(self) -> int:
        return self.scaling.max_workers or self.min_workers
