data:
  source: masks.py:shapes
  args: {train: 2048, val: 128, test: 128}

model:
  name: masks.py:UNet
  args: {width: 8}

task:
  name: masks.py:Segmentation

training:
  epochs: 5
  batch_size: 16
  precision: fp32
  optimizer: {name: adamw, lr: 0.005}
  schedule: {name: cosine, warmup_steps: 20}
