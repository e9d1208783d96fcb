# The model of gpu.yaml on spot GPUs, which may go at any time:
#   elastic submit spot task.path=/shared/text run.storage_path=s3://BUCKET/runs
task:
  _target_: elastic.recipes.TextGPT
  path: ???                    # a text file, or a folder of them, that every node can read
  layers: 12
  width: 768
  heads: 12
  context: 512
  lr: 6e-4

run:
  name: spot
  storage_path: /shared/runs   # must outlive the nodes: a network filesystem, or a bucket's URI

train:
  steps: 20000
  global_batch_size: 384
  micro_batch_size: 16         # 24 micro-batches divide evenly among 1, 2, 3, 4, 6 or 8 workers
  precision: bf16
  clip_norm: 1.0
  eval_every_steps: 1000

scaling:
  min_workers: 1               # go on with whatever is left
  max_workers: 8
  spares: 1                    # a warm worker steps in without waiting for a new machine
  use_gpu: true
  cpus_per_worker: 3

checkpoint:
  every_s: 300                 # the most that is redone when all workers go at once

faults:
  startup_timeout_s: 7200      # how long to wait when there is no spot capacity at all
  max_failures: 10             # recoveries in a row without a new step
