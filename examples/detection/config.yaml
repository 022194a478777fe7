data:
  source: boxes.py:shapes
  args: {train: 2048, val: 128, test: 128}
  collate: boxes.py:as_lists

model:
  name: boxes.py:detector
  args: {width: 64, size: 64}

task:
  name: boxes.py:Detection

training:
  epochs: 5
  batch_size: 16
  precision: fp32
  optimizer: {name: adamw, lr: 0.003}
  schedule: {name: cosine, warmup_steps: 20}
