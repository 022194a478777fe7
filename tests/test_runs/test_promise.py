"""Experiment settings decide the result, and platform settings do not: on drawn jobs and platforms.

TEST_DRAWS=200 runs more of them.
"""

import multiprocessing
import os
import random
from typing import NamedTuple

import pytest

from framework.host.system import os_name
from jobs_support import assert_close_runs, job, kill_at, settings
from support import run

MODELS = "mlp", "dropout", "Normed", "lazy", "Cached", "Wrapping"
LOSSES = None, "Mean", "Tokens", "ClassWeights", "Temperature", "Noise", "MixUp", "Sum", "Contrastive"
DATASETS = "TensorDataset", "Augmented", "Stream", "Shuffled", "ByEpoch", "CountsPasses", "Dividing", "ByRank"
OPTIMIZERS = (
    "{name: sgd, lr: 0.05, momentum: 0.9}",
    # A large eps, or a gradient of 0 would have its rounding error blown up to a whole step.
    "{name: adamw, lr: 0.01, args: {eps: 0.001}}",
    "{name: rmsprop, lr: 0.003, args: {eps: 0.001}}",
    f"{{name: '{job('ScheduleFree')}', lr: 0.05}}",
)
AVERAGING = "null", "{name: ema}", "{name: uniform, start: 0.5}"


class Job(NamedTuple):
    model: str
    loss: str | None
    dataset: str
    ignored: float
    others: tuple[str, ...]

    @property
    def overrides(self):
        model = self.model.replace("dropout", "mlp")
        chosen = settings(model, self.loss, kind=self.dataset, ignored=self.ignored)
        return *chosen, *self.others, *["model.args.dropout=0.3"] * (self.model == "dropout")

    @property
    def draws(self):
        return self.model == "dropout" or self.loss in ("Noise", "MixUp")

    def may_be_refused(self, platform):
        has_no_count = self.loss in ("Sum", "Contrastive")
        is_split = platform.ranks * platform.accumulation > 1
        by_rank = self.dataset == "ByRank" and platform.ranks > 1
        return self.dataset == "Dividing" or by_rank or (has_no_count and is_split)


class Platform(NamedTuple):
    workers: int | str
    method: str
    ranks: int
    accumulation: int
    kill: int


def draw_job(draw):
    loss, dataset = draw.choice(LOSSES), draw.choice(DATASETS)
    ignored = draw.choice([0, 0.5]) if loss in (None, "Tokens", "ClassWeights") else 0
    others = [
        f"training.optimizer={draw.choice(OPTIMIZERS)}",
        f"training.averaging={draw.choice(AVERAGING)}",
        f"training={{batch_size: {draw.choice([12, 13, 16, 20])}, epochs: 3, max_steps: 8}}",
        f"training.schedule.name={draw.choice(['constant', 'cosine'])}",
        f"seed={draw.randrange(1000)}",
    ]
    if dataset in ("TensorDataset", "Augmented") and draw.random() < 0.4:
        others.append(f"data.sampler={job('weighted')}")
    return Job(draw.choice(MODELS), loss, dataset, ignored, tuple(others))


def draw_platform(draw):
    # Each worker that is not forked takes seconds to start.
    methods = multiprocessing.get_all_start_methods()
    method = draw.choice(methods) if draw.random() < 0.15 or "fork" not in methods else "fork"
    kill = draw.choice([0, draw.randint(3, 7)])
    return Platform(
        draw.choice([0, "auto", 1, 2]), method, draw.choice([1, 2]), draw.choice([1, 1, 2, 3]), kill
    )


def result_of(job, platform, folder, on_two):
    """None if it is refused."""
    here = f"{{num_workers: {platform.workers}, start_method: {platform.method}}}"
    chosen = *job.overrides, f"training.platform_settings.{os_name()}={here}", f"run.dir={folder}"
    chosen += (f"training.accumulation_steps={platform.accumulation}",)
    train = on_two if platform.ranks == 2 else run
    try:
        if platform.kill:
            try:
                train(*chosen, *kill_at(platform.kill))
            except BaseException as error:
                if "Killed" not in f"{type(error)}{error}":
                    raise
        return train(*chosen)
    except ValueError:
        if job.may_be_refused(platform):
            return None
        raise


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_DRAWS", "8"))))
def test_a_job_ends_alike_on_any_two_platforms_or_is_refused(seed, on_two):
    draw = random.Random(seed)
    job, platforms = draw_job(draw), [draw_platform(draw), draw_platform(draw)]
    if job.draws:
        # A model's own draws follow the split.
        platforms[1] = platforms[1]._replace(ranks=platforms[0].ranks, accumulation=platforms[0].accumulation)
    elif job.model in ("Normed", "lazy"):
        # Under BatchNorm, accumulation is an experiment setting.
        platforms[1] = platforms[1]._replace(accumulation=platforms[0].accumulation)
    print(job, platforms)
    one, other = (
        result_of(job, platform, name, on_two) for platform, name in zip(platforms, "ab", strict=True)
    )
    if one and other:
        assert one["micro_batches"] == other["micro_batches"]
        assert_close_runs(one, other, tolerance=2e-4)
        if platforms[0][2:4] == platforms[1][2:4]:
            assert one["weights_sha256"] == other["weights_sha256"]
