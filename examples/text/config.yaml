model:
  name: sentiment.py:classifier
  # A name on the Hugging Face Hub, or a folder. *pretrained repeats it below.
  args: {pretrained: &pretrained distilbert/distilbert-base-uncased}

data:
  source: sentiment.py:reviews
  args: {size: 480}
  collate: sentiment.py:Tokenize
  collate_args: {pretrained: *pretrained}

task:
  name: sentiment.py:Sentiment
  args: {pretrained: *pretrained}

training:
  epochs: 2
  batch_size: 16
  optimizer: {name: adamw, lr: 5e-5, weight_decay: 0.01, no_decay: true}
  schedule: {name: linear, warmup_steps: 5}
  clip_grad_norm: 1.0

run:
  # With AdamW's state, each one takes 800 MB.
  keep_checkpoints: 1
