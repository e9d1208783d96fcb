# Tune a chat model with LoRA on your own chats (needs the `hf` extra; see docs/chat.md):
#   elastic train chat task.path=chats.jsonl run.name=tuned
#   elastic export runs/tuned my-adapter          # or, with --merge, a whole model
task:
  _target_: elastic.recipes.CausalLM
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  path: ???
  text_field: null  # chats, even if the rows also have a field `text`
  context: 1024
  lr: 2e-4
  lora:
    r: 16
    lora_alpha: 32
    target_modules: all-linear
  packing: false

train:
  epochs: 1
  global_batch_size: 8
  micro_batch_size: 2
  clip_norm: 1.0
  eval_every_steps: 100

scaling:
  max_workers: 2
