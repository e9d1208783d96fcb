# A GPT of 12 layers on one to eight on-demand GPUs:
#   elastic submit gpu task.path=/shared/text
task:
  _target_: elastic.recipes.TextGPT
  path: ???                    # a text file, or a folder of them, that every node can read
  layers: 12
  width: 768
  heads: 12
  context: 512
  lr: 6e-4

run:
  name: gpu
  storage_path: /shared/runs   # mounted on every node, the head included

train:
  steps: 20000
  global_batch_size: 256
  micro_batch_size: 16         # lower this if a GPU runs out of memory
  precision: bf16              # fp16 on GPUs older than Ampere
  clip_norm: 1.0
  eval_every_steps: 1000
  loader_workers: 2

scaling:
  max_workers: 8
  use_gpu: true                # `auto` would choose CPUs on a cluster that has no GPU node yet
  cpus_per_worker: 3
  policy: efficient            # measure, then give back GPUs that add ...
  min_efficiency: 0.6          # ... less than this part of what one GPU does alone
