# Fine-tune a Hugging Face model on text files or JSON Lines (needs the `hf` extra):
#   elastic train causal_lm task.path=FILE_OR_FOLDER run.name=tuned
#   elastic export runs/tuned my-model
task:
  _target_: elastic.recipes.CausalLM
  model: distilbert/distilgpt2
  path: ???
  context: 256
  lr: 5e-5
  activation_checkpointing: false

train:
  epochs: 1
  global_batch_size: 8
  micro_batch_size: 2
  clip_norm: 1.0
  eval_every_steps: 100

scaling:
  max_workers: 2
