data:
  source: reviews.py:splits
  args: {size: 3000}
  collate: framework:PadCollate

model:
  name: reviews.py:Reader
  args: {width: 32}

task:
  name: reviews.py:Sentiment

training:
  epochs: 4
  batch_size: 64
  precision: fp32
  optimizer: {name: adamw, lr: 0.01}
  schedule: {name: cosine}
  clip_grad_norm: 1.0
