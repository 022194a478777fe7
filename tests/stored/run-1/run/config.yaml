format: 1
seed: 0
data:
  source: digits
  root: data
  args: {}
  val_fraction: null
  augment:
    shift: null
    padding: reflect
    flip: null
  image_size: null
  cache: null
  sampler: null
  collate: null
  cache_dir: null
  mirrors: []
model:
  name: mlp
  args:
    hidden:
    - 8
  weights: null
task:
  name: classification
  args: {}
callbacks: []
training:
  max_steps: null
  epochs: 3
  batch_size: 100
  accumulation_steps: 1
  precision: fp32
  optimizer:
    name: adamw
    lr: 0.02
    momentum: null
    weight_decay: null
    args: {}
  schedule:
    name: cosine
    warmup_steps: null
    warmup_epochs: null
    final_factor: 0.0
    milestones: null
    gamma: 0.1
  clip_grad_norm: null
  averaging:
    name: ema
    decay: 0.8
    start: 0.0
  monitor: null
  monitor_mode: auto
  early_stopping:
    patience: 3
    min_delta: 0.0
    restore_best: true
  platform_settings:
    linux:
      num_workers: auto
      pin_memory: auto
      start_method: auto
      prefetch_factor: null
      data_root: null
    windows:
      num_workers: auto
      pin_memory: auto
      start_method: auto
      prefetch_factor: null
      data_root: null
    macos:
      num_workers: auto
      pin_memory: auto
      start_method: auto
      prefetch_factor: null
      data_root: null
run:
  dir: null
  device: cpu
  processes: auto
  nodes: 1
  rendezvous: null
  max_restarts: 0
  timeout_minutes: 30.0
  strategy: ddp
  threads: 1
  deterministic: false
  compile: false
  find_unused_parameters: false
  log_every_steps: 4
  checkpoint_every_steps: null
  checkpoint_every_minutes: 5.0
  keep_checkpoints: 2
  max_skipped_steps: 10
