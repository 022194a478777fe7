format: 1
seed: 0
data:
  source: digits
  root: data
  args: {}
  label_kind: null
  val_fraction: null
  test_fraction: null
  limit: null
  overfit: false
  augment:
    resized_crop: null
    crop_scale:
    - 0.35
    - 1.0
    crop_ratio:
    - 0.75
    - 1.3333333333333333
    shift: null
    padding: reflect
    flip: null
    color: 0.0
    transforms: []
    erasing: 0.0
    cutout: 0
    mixup: 0.0
    cutmix: 0.0
  image_size: null
  normalize: null
  cache: null
  on_error: raise
  sampler: null
  collate: null
  cache_dir: null
  mirrors: null
model:
  name: mlp
  args:
    hidden:
    - 4
  pretrained: null
  weights: null
  freeze_backbone: false
  freeze_batch_norm: false
  backbone_lr_factor: 1.0
  head: null
task:
  name: classification
  args: {}
callbacks: []
training:
  max_steps: null
  epochs: 1
  batch_size: 256
  accumulation_steps: 1
  precision: fp32
  optimizer:
    name: sgd
    lr: 0.01
    momentum: null
    weight_decay: null
    bias_lr_factor: 1.0
    args: {}
  schedule:
    name: constant
    warmup_steps: null
    warmup_epochs: null
    final_factor: 0.0
    milestones: null
    gamma: 0.1
  clip_grad_norm: null
  averaging: null
  monitor: null
  monitor_mode: auto
  early_stopping: null
  platform_settings:
    linux:
      num_workers: auto
      pin_memory: auto
      start_method: auto
      prefetch_factor: null
      preload: false
      on_device: auto
      data_root: null
    windows:
      num_workers: auto
      pin_memory: auto
      start_method: auto
      prefetch_factor: null
      preload: false
      on_device: auto
      data_root: null
    macos:
      num_workers: auto
      pin_memory: auto
      start_method: auto
      prefetch_factor: null
      preload: false
      on_device: auto
      data_root: null
run:
  dir: null
  device: cpu
  processes: 1
  nodes: 1
  rendezvous: null
  max_restarts: 0
  timeout_minutes: 30.0
  strategy: ddp
  threads: 1
  deterministic: false
  compile: false
  channels_last: auto
  debug: false
  find_unused_parameters: false
  log_every_steps: 10
  checkpoint_every_steps: null
  checkpoint_every_minutes: 5.0
  keep_checkpoints: 3
  max_skipped_steps: 10
