# CIFAR-10 for a GPU, aimed at 96%. See docs/training.md.
# The method and its settings are Keller Jordan's: "94% on CIFAR-10 in 3.29 Seconds on a Single GPU"
# (arXiv:2404.00498), and airbench96.py in github.com/KellerJordan/cifar10-airbench.
data:
  source: cifar10
  # It leaves 48,000 images, so every batch is full.
  val_fraction: 0.04
  augment: {shift: 4, flip: alternate, cutout: 12}

model:
  name: convnet
  args: {widths: [128, 512, 512], depths: [3, 3, 3], logit_scale: 0.111}

task:
  name: classification
  args: {label_smoothing: 0.2, tta: mirror_shift}

training:
  epochs: 31
  batch_size: 1000
  optimizer:
    name: sgd
    lr: 1.146
    momentum: 0.85
    weight_decay: 0.00133
    bias_lr_factor: 64
    args: {nesterov: true}
  schedule: {name: linear, warmup_epochs: 3}
