"""The paths that need a GPU."""

from importlib.util import find_spec

import pytest
import torch

from framework import PlatformAgnosticDataLoader, load_config, make_loader, train
from framework.config.schema import AugmentConfig
from framework.data.transforms import augment
from framework.engine.devices import seeded_on
from framework.engine.trainer import Trainer
from framework.host.errors import InputError, RunError
from framework.host.system import os_name
from framework.loader.rng import random_bits
from gpus import CUDA, needs_gpu, needs_real_gpu
from support import (
    GAN,
    HALT,
    NOISY,
    assert_same_run,
    checkpoint,
    config_of,
    halted,
    lasting,
    overflowing,
    own,
    run,
    write,
)

pytestmark = needs_gpu


def test_auto_takes_the_gpu_and_matches_the_cpu():
    summary = run("run.device=auto", "run.processes=1")
    assert summary["platform"]["device"] == torch.cuda.get_device_name()
    assert summary["metrics"]["test/loss"] == pytest.approx(run()["metrics"]["test/loss"], abs=1e-4)
    assert {tensor.device.type for tensor in checkpoint(summary)["model"].values()} == {"cpu"}


@pytest.mark.parametrize(
    "change",
    [
        "training.precision=auto",
        "training={precision: fp16, clip_grad_norm: 1, accumulation_steps: 2}",
        "training.optimizer={name: muon, lr: 0.02}",
        "training.averaging.decay=0.9",
    ],
)
def test_the_quickstart_learns(change):
    assert train(load_config("quickstart", *CUDA, change))["metrics"]["test/accuracy"] > 0.95


@needs_real_gpu
def test_it_learns_when_compiled_in_mixed_precision():
    summary = train(load_config("quickstart", *CUDA, "run.compile=true", "training.precision=auto"))
    assert summary["metrics"]["test/accuracy"] > 0.95
    assert summary["skipped_steps"] == 0


def test_deterministic_runs_repeat_bit_for_bit():
    first, second = (train(load_config("quickstart", *CUDA, "run.deterministic=true")) for _ in range(2))
    assert first["weights_sha256"] == second["weights_sha256"]


def test_batches_are_pinned():
    inputs, _ = next(iter(make_loader(config_of(*CUDA), "train")))
    assert inputs.is_pinned()


def test_augmentation_is_the_same_on_the_gpu():
    images, bits = torch.randint(256, (9, 3, 8, 8), dtype=torch.uint8), random_bits(0, 0, 9)
    settings = AugmentConfig(shift=2, flip=True)
    assert torch.equal(augment(images.cuda(), bits, settings).cpu(), augment(images, bits, settings))


def test_own_tasks_and_metrics_follow_the_model():
    assert run(*GAN, *CUDA, "training.precision=fp16")["status"] == "finished"
    metrics = run(*NOISY, *CUDA, f"task.name={own('WithTorchmetrics')}")["metrics"]
    assert metrics["val/hits"] == pytest.approx(metrics["val/right"])


def test_evaluation_has_its_own_randomness_on_the_gpu():
    device, before, draws = torch.device("cuda", 0), torch.cuda.get_rng_state(), []
    for _ in range(2):
        with seeded_on(device, 7):
            draws.append(torch.rand(4, device=device))
    assert torch.equal(*draws)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_more_processes_than_gpus_are_refused():
    with pytest.raises(InputError, match="there are only"):
        run("run.device=cuda", f"run.processes={torch.cuda.device_count() + 1}")


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loader_pins_batches(workers):
    rows = torch.rand(64, 10_000)
    batches = list(PlatformAgnosticDataLoader(rows, 8, num_workers=workers, pin_memory=True))
    assert all(batch.is_pinned() for batch in batches)
    assert torch.equal(torch.cat(batches), rows)


def test_a_dataset_on_the_gpu_loads_in_the_main_process():
    rows = torch.rand(8, 2, device="cuda")
    with pytest.warns(UserWarning, match="dataset is a tensor on cuda"):
        assert torch.equal(torch.cat(list(PlatformAgnosticDataLoader(rows, 4, num_workers=2))), rows)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_resume_is_exact_with_dropout_on_the_gpu(precision):
    model = "model.args={dropout: 0.3, norm: true}", "training.optimizer={name: adamw, args: {fused: true}}"
    chosen = *NOISY, *CUDA, *model, "run.deterministic=true", f"training.precision={precision}"
    halted("step 9 SIGTERM", *chosen)
    assert_same_run(run(HALT, *chosen, "run.dir=out"), run(HALT, *chosen))


def test_a_run_moves_from_the_cpu_to_the_gpu_and_back():
    momentum = "training.optimizer.momentum=0.9"
    halted("step 5 SIGTERM", momentum)
    halted("step 17 SIGTERM", momentum, *CUDA)
    assert run(HALT, momentum, "run.dir=out")["metrics"] == pytest.approx(run(momentum)["metrics"], abs=1e-4)


def test_a_bad_batch_is_skipped_on_the_gpu():
    assert (
        run(*overflowing(7), *CUDA, "model.args.norm=true", "training.precision=fp16")["skipped_steps"] == 2
    )


def test_a_really_full_gpu_names_the_cure():
    with pytest.raises(RunError, match=r"training\.accumulation_steps=2"):
        run(*NOISY, *CUDA, f"model.name={lasting('Greedy')}")


@pytest.fixture
def _no_waiting(monkeypatch):
    """After the first epoch, which tunes kernels and checks labels, a wait for the GPU raises an error."""
    train_epoch = Trainer._train_epoch

    def strictly(trainer):
        torch.cuda.set_sync_debug_mode("error" if trainer.progress.epoch else "default")
        try:
            train_epoch(trainer)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "_train_epoch", strictly)


QUICKSTART = "quickstart", *CUDA, "run.log_every_steps=10000", "training.epochs=3"


@pytest.mark.usefixtures("_no_waiting")
@pytest.mark.parametrize(
    "change",
    [
        "training={precision: auto, clip_grad_norm: 1, accumulation_steps: 2, averaging: {}}",
        "training.optimizer={name: muon, lr: 0.02, args: {fixed_norm: true}}",
        "training.optimizer={name: sgd, lr: 0.1, momentum: 0.9}",
        "training={precision: fp16, clip_grad_norm: 1}",
        "data.augment={shift: 1, flip: alternate, erasing: 0.5}",
        "task.args={class_weights: balanced, label_smoothing: 0.1}",
        f"training.platform_settings.{os_name()}.on_device=false",
    ],
)
def test_no_step_waits_for_the_gpu(change):
    assert train(load_config(*QUICKSTART, change))["status"] == "finished"


@pytest.mark.usefixtures("_no_waiting")
def test_an_optimiser_that_cannot_skip_by_itself_does_wait():
    with pytest.raises(RuntimeError, match="synchronizing"):
        train(load_config(*QUICKSTART, "training.optimizer={name: rmsprop}"))


@needs_real_gpu
@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
def test_cuda_graphs_are_replayed_and_resume_exactly(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    model = "model={name: convnet, args: {widths: [16]}}"
    chosen = *CUDA, model, "run.compile=true", "run.deterministic=true", "training.optimizer.momentum=0.9"
    unbroken = run(HALT, *chosen)
    assert len(replays) > unbroken["steps"]
    halted("step 17 SIGTERM", *chosen)
    assert_same_run(run(HALT, *chosen, "run.dir=out"), unbroken)
    assert unbroken["metrics"] == pytest.approx(run(*chosen, "run.compile=false")["metrics"], abs=0.02)


@needs_real_gpu
@pytest.mark.parametrize(("busy_ms", "is_starved"), [(60, False), (0, True)])
def test_loading_that_the_gpu_does_not_notice_is_not_called_waiting(busy_ms, is_starved):
    write(
        "slow.py",
        """
        import time, torch

        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 60

            def __getitem__(self, index):
                time.sleep(0.01)
                return torch.rand(4), index % 2

        def rows():
            return {"train": Rows()}

        class Busy(torch.nn.Linear):
            def __init__(self, ms):
                super().__init__(4, 2)
                self.cycles = ms * 2_000_000

            def forward(self, inputs):
                torch.cuda._sleep(self.cycles)
                return super().forward(inputs)
        """,
    )
    model = f"model={{name: 'slow.py:Busy', args: {{ms: {busy_ms}}}}}"
    workers = f"training.platform_settings.{os_name()}.num_workers=0"
    summary = run(*CUDA, "data.source=slow.py:rows", model, workers, "training.batch_size=2")
    assert (summary["data_wait_share"] > 0.2) == is_starved


def test_a_launched_rank_joins_its_group_on_the_gpu():
    assert run(*CUDA, "run.max_restarts=1")["metrics"] == pytest.approx(run(*CUDA)["metrics"], abs=1e-4)
