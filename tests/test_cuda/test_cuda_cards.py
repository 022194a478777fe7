"""Cards of other kinds, and how often the host waits for one. The pretend GPU can be any, and counts."""

import os

import pytest
import torch

from framework import train
from framework.engine import devices
from framework.engine.trainer import Trainer
from gpus import CUDA, host_waits, needs_gpu, needs_pretend_gpu
from support import GAN, checkpoint, config_of, crosstrain, quick_config, run
from using import command, refusal

pytestmark = [needs_gpu, needs_pretend_gpu]


def test_a_card_that_torch_has_no_kernels_for_is_named_and_never_used(monkeypatch):
    run(*CUDA, "run.dir=out")
    monkeypatch.setenv("FAKE_CUDA_OLDEST_CC", "999")
    why = f"can't use the {torch.cuda.get_device_name()}: it has no kernels for compute capability"
    assert why in refusal("train", quick_config(), *CUDA)
    for arguments in ["train", quick_config(), "run.device=auto", "run.processes=1"], ["evaluate", "out"]:
        devices._warn_once.cache_clear()
        done = command(*arguments)
        assert done.status == 0, done.err
        assert why in done.err, done.err
        assert "install torch" in done.err, done.err
    assert run("run.device=auto", "run.processes=1", "run.max_restarts=1")["platform"]["device"] == "cpu"


def test_a_gtx_1650_trains_in_fp32_and_says_that_it_emulates_bf16():
    card = {**os.environ, "FAKE_CUDA_CC": "75", "FAKE_CUDA_NAME": "NVIDIA GeForce GTX 1650"}
    done = crosstrain("train", quick_config(), *CUDA, "training={precision: bf16, epochs: 1}", env=card)
    assert done.returncode == 0, done.stderr
    assert "This card emulates bf16, slowly. training.precision=auto takes fp32 here." in done.stdout


def test_where_triton_cannot_compile_the_run_says_why_and_trains_uncompiled(monkeypatch, caplog):
    """Triton has no kernels for the pretend GPU."""
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    assert run(*CUDA, "run.compile=true")["weights_sha256"] == run(*CUDA)["weights_sha256"]
    assert "run.compile is ignored: a trial of torch.compile failed on this GPU" in caplog.text


def waits_of(monkeypatch, config):
    """The most waits inside one step, and the waits of a whole epoch for each of its steps, by kind."""
    inside, overall, start_step, train_epoch = [], [], Trainer.start_step, Trainer._train_epoch

    def counted_step(trainer, number, parts):
        before = host_waits()
        start_step(trainer, number, parts)
        inside.append(int((host_waits() - before).sum()))

    def counted_epoch(trainer):
        before, step = host_waits(), trainer.progress.step
        train_epoch(trainer)
        overall.append(((host_waits() - before) / (trainer.progress.step - step)).tolist())

    monkeypatch.setattr(Trainer, "start_step", counted_step)
    monkeypatch.setattr(Trainer, "_train_epoch", counted_epoch)
    summary = train(config)
    # The first step checks the labels.
    return max(inside[1:]), overall[-1], summary


SHORT = (
    *CUDA,
    "run.log_every_steps=10000",
    "training.epochs=2",
    "training={clip_grad_norm: 1, batch_size: 400}",
)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_no_step_waits_and_the_host_then_waits_for_one_event(monkeypatch, precision):
    config = config_of(
        *SHORT, "model={name: convnet, args: {widths: [4]}}", f"training.precision={precision}"
    )
    assert waits_of(monkeypatch, config)[:2] == (0, [0, 1])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_an_optimiser_with_no_fused_kernel_waits_once_even_as_fp16_overflows(monkeypatch, precision):
    steep = "training.optimizer={name: rmsprop, lr: 0.1}", f"training.precision={precision}"
    inside, overall, summary = waits_of(monkeypatch, config_of(*SHORT, *steep))
    assert inside == 1
    assert overall == [1, 0]
    assert precision != "fp16" or checkpoint(summary)["scaler"]["scale"] < 2**16


def test_a_task_with_its_own_step_waits_once_for_each_update(monkeypatch):
    assert waits_of(monkeypatch, config_of(*SHORT, *GAN, "training.precision=fp16"))[0] == 2
