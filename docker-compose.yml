# Settings for .env: TRAIN_ON, DATA_DIR, RUNS_DIR, CONFIG and more. See docs/platforms.md.
x-build: &build
  context: .
  target: environment
  args:
    # Unset, it leaves the choice to the Dockerfile.
    BASE_IMAGE:

x-service: &service
  build: *build
  # Builds on each start, so that a new dependency is there. With nothing new, that takes a second.
  pull_policy: build
  init: true
  # NCCL and a stock DataLoader need /dev/shm, of which Docker gives only 64 MB.
  shm_size: 8gb
  stop_grace_period: 60s
  environment:
    CROSSTRAIN_CONFIG: ${CONFIG:-}
    CROSSTRAIN_AUTO_RESUME: ${AUTO_RESUME:-true}
    GPUS: ${GPUS:-all}
    # Passed on if they are set. Add your own, such as those that a config reads with env:NAME.
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
    AWS_DEFAULT_REGION:
    AWS_ENDPOINT_URL:
    AWS_ENDPOINT_URL_S3:
    AWS_EC2_METADATA_DISABLED:
    FSSPEC_S3_ANON:
    HF_TOKEN:
    HF_ENDPOINT:
    HF_HUB_OFFLINE:
    MLFLOW_TRACKING_URI:
    MLFLOW_TRACKING_USERNAME:
    MLFLOW_TRACKING_PASSWORD:
    MLFLOW_TRACKING_TOKEN:
    MLFLOW_TRACKING_AUTH:
    MLFLOW_TRACKING_INSECURE_TLS:
    MLFLOW_EXPERIMENT_NAME:
    MLFLOW_EXPERIMENT_ID:
    MLFLOW_RUN_ID:
    MLFLOW_WORKSPACE:
    MLFLOW_S3_ENDPOINT_URL:
    MLFLOW_HTTP_REQUEST_TIMEOUT:
    MLFLOW_HTTP_REQUEST_MAX_RETRIES:
    MLFLOW_DISABLE_TELEMETRY:
    WANDB_API_KEY:
    WANDB_BASE_URL:
    WANDB_MODE:
    WANDB_PROJECT:
    WANDB_ENTITY:
    WANDB_NAME:
    WANDB_NOTES:
    WANDB_TAGS:
    WANDB_RUN_GROUP:
    WANDB_JOB_TYPE:
    WANDB_RUN_ID:
    WANDB_RESUME:
    # Under other names, since an unset one would remove the proxy that Docker's own settings give.
    HOST_HTTP_PROXY: ${http_proxy:-${HTTP_PROXY:-}}
    HOST_HTTPS_PROXY: ${https_proxy:-${HTTPS_PROXY:-}}
    HOST_ALL_PROXY: ${all_proxy:-${ALL_PROXY:-}}
    HOST_NO_PROXY: ${no_proxy:-${NO_PROXY:-}}
  extra_hosts:
    - host.docker.internal:host-gateway
  volumes:
    - .:/workspace
    - ${DATA_DIR:-./data}:/workspace/data
    - ${RUNS_DIR:-./runs}:/workspace/runs
    # The project with nothing mounted over it, to hand back the folders that Docker makes there as root.
    - .:/project
    - cache:/cache

services:
  # A service that asks for a GPU does not start on a host that has none, so .env has to say: cpu or gpu.
  train:
    <<: *service
    extends: {file: docker-compose.devices.yml, service: "TRAIN_ON-${TRAIN_ON:-cpu}"}

  # `docker compose run --rm use-gpu` tries each card, and then sets TRAIN_ON=gpu in .env.
  use-gpu:
    <<: *service
    extends: {file: docker-compose.devices.yml, service: TRAIN_ON-gpu}
    profiles: [use-gpu]
    command: [crosstrain, use-gpu]

  # On the GPU, whatever .env says.
  train-gpu:
    <<: *service
    extends: {file: docker-compose.devices.yml, service: TRAIN_ON-gpu}
    profiles: [gpu]

  # Two machines in one run: `docker compose up node-a node-b`. See docs/scaling.md.
  node-a: &node
    <<: *service
    extends: {file: docker-compose.devices.yml, service: TRAIN_ON-cpu}
    profiles: [nodes]
    command: [run.nodes=2, "run.rendezvous=node-a:29400", "run.max_restarts=${MAX_RESTARTS:-10}"]

  node-b: *node

  test:
    <<: *service
    profiles: [test]
    build:
      <<: *build
      target: test
    command: [pytest, -n, auto, --maxprocesses, "4"]

  tensorboard:
    <<: *service
    profiles: [tensorboard]
    command: [tensorboard, --logdir, runs, --host, 0.0.0.0]
    stop_grace_period: 1s
    ports:
      - 127.0.0.1:${TENSORBOARD_PORT:-6006}:6006

volumes:
  cache:
