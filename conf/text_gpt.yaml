# A small byte-level GPT on your own text:
#   elastic train text_gpt task.path=FILE_OR_FOLDER
task:
  _target_: elastic.recipes.TextGPT
  path: ???
  layers: 2
  width: 64
  heads: 4
  context: 64
  dropout: 0.1
  lr: 3e-3

train:
  steps: 1000
  global_batch_size: 32
  micro_batch_size: 8
  clip_norm: 1.0
  eval_every_steps: 200

scaling:
  max_workers: 2
