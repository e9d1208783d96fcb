task: {_target_: tasks.Line}
train: {steps: 400, global_batch_size: 12, micro_batch_size: 2}
