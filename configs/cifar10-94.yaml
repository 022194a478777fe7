# CIFAR-10 for a GPU, aimed at 94%. See docs/training.md.
# The method and its settings are Keller Jordan's: "94% on CIFAR-10 in 3.29 Seconds on a Single GPU"
# (arXiv:2404.00498), and airbench94_muon.py in github.com/KellerJordan/cifar10-airbench.
data:
  source: cifar10
  # It leaves 48,000 images, so every batch is full.
  val_fraction: 0.04
  augment: {shift: 2, flip: alternate}

model:
  name: convnet
  args: {widths: [64, 256, 256]}

task:
  name: classification
  args: {label_smoothing: 0.2, tta: mirror_shift}

training:
  epochs: 8
  batch_size: 2000
  optimizer:
    name: muon
    lr: 0.24
    momentum: 0.6
    bias_lr_factor: 324
    args:
      ns_steps: 3
      fixed_norm: true
      other: sgd
      other_lr: 0.327
      other_momentum: 0.85
      other_weight_decay: 0.0122
  schedule: {name: linear}
