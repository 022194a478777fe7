# What docker-compose.yml extends: TRAIN_ON in .env chooses one for `train`. See docs/platforms.md.
# The names hold the variable's, as Compose's error for a wrong value shows nothing else of it.
services:
  TRAIN_ON-cpu:
    environment:
      TRAIN_ON: cpu

  TRAIN_ON-gpu:
    environment:
      TRAIN_ON: gpu
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
