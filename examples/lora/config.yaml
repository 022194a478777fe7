model:
  name: tickets.py:adapted
  args:
    # A name on the Hugging Face Hub, or a folder. *pretrained repeats it below.
    pretrained: &pretrained distilbert/distilgpt2
    rank: 16

data:
  source: tickets.py:orders
  args: {pretrained: *pretrained, size: 800}
  # Orders of like length go together, as many as fit in this many tokens.
  batch_sampler: tokens
  batch_sampler_args: {max_tokens: 256}
  collate: framework:PadCollate
  collate_args: {value: {labels: -100}}

task:
  name: tickets.py:Tickets
  args: {pretrained: *pretrained}

training:
  epochs: 1
  validate_every_steps: 20
  optimizer: {name: adamw, lr: 0.003}
  schedule: {name: linear, warmup_steps: 5}
  clip_grad_norm: 1.0

run:
  # Checkpoints hold the adapter, and only a digest of each large frozen weight.
  checkpoint_weights: trainable
