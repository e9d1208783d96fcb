# A small GPT on three sources of text. The weights are shares of its tokens.
#   elastic train mixture task.path.web.path=SHARDS task.path.books.path=FILE_OR_FOLDER
# The Hub's dataset needs the `hf` extra. To leave it out, add task.path.wiki.weight=0.
# elastic.recipes.CausalLM takes the same `path`.
task:
  _target_: elastic.recipes.TextGPT
  path:
    web:
      path: ???  # Parquet, JSON Lines or tar files of any size: a folder, a glob or a URI
      stream: true
      text_field: text
      weight: 6
    wiki:
      path: hf://datasets/wikimedia/wikipedia  # add @COMMIT, so that it cannot change
      subset: 20231101.simple
      split: train
      weight: 3
    books:
      path: ???  # text files or tables that fit in memory
      weight: 1
  context: 128
  max_eval_samples: 256

train:
  steps: 1000  # a mixture has no epochs
  global_batch_size: 32
  micro_batch_size: 8
  clip_norm: 1.0
  eval_every_steps: 200

scaling:
  max_workers: 2
