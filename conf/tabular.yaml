# Classification or regression on a CSV, Parquet or JSON Lines table:
#   elastic train tabular task.path=FILE task.target=COLUMN run.name=mine
#   elastic predict runs/mine NEW_FILE
task:
  _target_: elastic.recipes.Tabular
  path: ???
  target: ???
  hidden: [128, 128]
  dropout: 0.1
  lr: 3e-3
  eval_fraction: 0.2

train:
  steps: 600
  global_batch_size: 64
  micro_batch_size: 32
  eval_every_steps: 200

scaling:
  max_workers: 2
