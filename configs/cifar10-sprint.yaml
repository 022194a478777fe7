# CIFAR-10 to 77% in the least time on two CPU cores. See docs/training.md.
# The method is Keller Jordan's, "94% on CIFAR-10 in 3.29 Seconds on a Single GPU" (arXiv:2404.00498)
# and its Muon follow-up, on a much cheaper net.
data:
  source: cifar10
  # To tune it, hold out 0.04, as was done to choose these settings.
  val_fraction: 0
  augment: {shift: 0, flip: alternate}

model:
  name: convnet
  args: {widths: [16, 64, 160], depths: [1, 2, 2], directions: 8}

task:
  name: classification
  args: {label_smoothing: 0.1}

training:
  epochs: 1
  batch_size: 128
  optimizer:
    name: muon
    lr: 0.12
    momentum: 0.7
    bias_lr_factor: 100
    args:
      ns_steps: 3
      fixed_norm: true
      other: sgd
      other_lr: 0.04
      other_momentum: 0.85
      other_weight_decay: 0.005
  schedule: {name: linear}
