# This CUDA 12.6 build runs on older drivers, but not on Blackwell cards: see docs/platforms.md.
ARG BASE_IMAGE=pytorch/pytorch:2.14.1-cuda12.6-cudnn9-runtime

# A stage of its own, so that an edit elsewhere in pyproject.toml installs nothing.
FROM ${BASE_IMAGE} AS requirements
WORKDIR /requirements
COPY pyproject.toml .
RUN python -c "import pathlib, tomllib; \
project = tomllib.loads(pathlib.Path('pyproject.toml').read_text('utf-8-sig'))['project']; \
pathlib.Path('train.txt').write_text('\n'.join(project['dependencies'])); \
pathlib.Path('test.txt').write_text('\n'.join(project['optional-dependencies']['test']))"

# Everything but the code, which Compose mounts.
FROM ${BASE_IMAGE} AS environment
ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1
# A dependency that wants another torch fails the build, and does not replace the base's.
RUN python -m pip list --format=freeze | grep -E '^torch(vision)?==' > /etc/torch-constraints.txt
COPY --from=requirements /requirements/train.txt /etc/requirements.txt
RUN --mount=type=cache,target=/root/.cache/pip \
    python -m pip install -c /etc/torch-constraints.txt -r /etc/requirements.txt
RUN printf '#!/bin/sh\nexec python -m framework "$@"\n' > /usr/local/bin/crosstrain \
    && chmod 755 /usr/local/bin/crosstrain \
    && install -d -m 1777 /cache
# No bytecode: the entry point starts as root, and would leave root's files in the mounted project.
ENV CROSSTRAIN_CONTAINER=1 PYTHONPATH=/workspace PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1
# Each run records it. After the installs, as every RUN that follows an ARG depends on its value.
ARG BASE_IMAGE
ENV CROSSTRAIN_BASE_IMAGE=${BASE_IMAGE}
WORKDIR /workspace
ENTRYPOINT ["python", "-m", "framework.cli.container"]

FROM environment AS test
COPY --from=requirements /requirements/test.txt /etc/test-requirements.txt
RUN --mount=type=cache,target=/root/.cache/pip \
    python -m pip install -c /etc/torch-constraints.txt -r /etc/test-requirements.txt

# What a plain `docker build` gives: an image that holds the code too.
FROM environment AS standalone
COPY . .
