# A small GPT on up to four CPU workers, on a laptop or on a cluster:
#   elastic train cpu task.path=README.md
#   elastic submit cpu task.path=README.md run.storage_path=/shared/runs
task:
  _target_: elastic.recipes.TextGPT
  path: ???                 # a text file, or a folder of them, that every node can read

run:
  name: cpu                 # the same name and storage_path again resumes
  storage_path: ./runs      # a job needs an absolute path that all nodes share, or a URI

train:
  steps: 1000
  global_batch_size: 32     # the same on any number of workers
  micro_batch_size: 8       # four micro-batches, so a fifth worker would have nothing to do
  clip_norm: 1.0
  eval_every_steps: 200

scaling:
  min_workers: 1            # training starts with the first worker
  max_workers: 4            # what the run asks the cluster for
  use_gpu: false
  cpus_per_worker: 1        # also torch's number of threads
