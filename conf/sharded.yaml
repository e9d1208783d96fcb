# A model that is split over four GPUs, in one to four replicas:
#   elastic submit sharded task.path=/shared/text
task:
  _target_: elastic.recipes.TextGPT
  path: ???                    # a text file, or a folder of them, that every node can read
  layers: 24
  width: 2048
  heads: 16                    # a multiple of mesh.tensor
  context: 1024
  lr: 2e-4

run:
  name: sharded
  storage_path: /shared/runs   # mounted on every node, the head included

train:
  steps: 20000
  global_batch_size: 128
  micro_batch_size: 4
  precision: bf16
  clip_norm: 1.0               # the norm of the whole gradient, over all shards
  eval_every_steps: 1000

mesh:                          # a replica is shard x tensor workers
  shard: 2                     # FSDP2 splits parameters, gradients and optimizer state
  tensor: 2                    # the Task's parallelize() splits single layers

scaling:                       # replicas come and go whole, so both are multiples of four
  min_workers: 4
  max_workers: 16
  use_gpu: true
  cpus_per_worker: 3

checkpoint:
  every_s: 600                 # with one replica left, losing any worker rolls back to this
  keep: 2
