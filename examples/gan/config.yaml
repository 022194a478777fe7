data:
  source: ring.py:points
  args: {size: 8192}
  val_fraction: 0.125

model:
  name: ring.py:networks
  args: {width: 64}

# This task has its own optimisers, so training.optimizer is not used.
task:
  name: ring.py:Gan
  args: {lr: 0.002}

callbacks:
  - name: ring.py:FadingNoise
    args: {start: 0.5, decay: 0.7}

training:
  epochs: 15
  batch_size: 128
  precision: fp32
  schedule: {name: linear}
