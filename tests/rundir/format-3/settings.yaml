format: 1
spans:
- first_step: 1
  config:
    task:
      _target_: tests.rundir.test_format_3.Worded
    run:
      seed: 0
      init_from: null
    train:
      steps: 3
      epochs: null
      global_batch_size: 16
      micro_batch_size: 4
      precision: fp32
      clip_norm: null
      clip_norm_type: 2.0
      clip_value: null
      offload_optimizer: false
      deterministic: true
      deterministic_kernels: null
      compile: false
      shuffle: true
      drop_last: false
      eval_every_steps: 1
      loader_workers: 0
      max_skipped_steps: 25
      skip_steps: []
      lr_scale: 1.0
      shuffle_window: 10000
    scaling:
      cpus_per_worker: 1.0
    mesh:
      shard: 1
      tensor: 1
  hardware: x86_64 AVX512, torch 2.13.0+cpu
  hash_seed: null
  task: {}
  dataset: 50 samples
  samples: cfbbfa621bd7a46b
  assumed: false
