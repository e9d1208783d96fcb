task:
  _target_: tests.rundir.test_format_3.Worded
run:
  name: run
  storage_path: /runs
  seed: 0
  init_from: null
  fork_from: null
  local: true
  detached: false
train:
  steps: 3
  epochs: null
  global_batch_size: 16
  micro_batch_size: 4
  precision: fp32
  clip_norm: null
  clip_norm_type: 2.0
  clip_value: null
  offload_optimizer: false
  deterministic: true
  deterministic_kernels: null
  compile: false
  shuffle: true
  drop_last: false
  eval_every_steps: 1
  loader_workers: 0
  max_skipped_steps: 25
  skip_steps: []
  lr_scale: 1.0
  shuffle_window: 10000
scaling:
  min_workers: null
  max_workers: null
  spares: 0
  use_gpu: auto
  cpus_per_worker: 1.0
  resources_per_worker: {}
  shared_memory: true
  policy: max
  min_efficiency: 0.5
  gpus_per_worker: 1.0
mesh:
  shard: 1
  tensor: 1
checkpoint:
  every_steps: null
  every_s: 600.0
  keep: 3
  exclude: []
faults:
  silence_timeout_s: 15.0
  hang_timeout_s: 600.0
  startup_timeout_s: 900.0
  max_failures: 5
  audit_every_steps: 100
  preemption_notices: null
  preemption_endpoint: null
control:
  enabled: true
  host: 127.0.0.1
  port: 0
  tls_cert: null
  tls_key: null
