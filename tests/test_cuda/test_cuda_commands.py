"""The commands other than `train`, and several ranks, on one GPU."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from framework.host.system import os_name
from gpus import CUDA, needs_gpu
from support import NOISY, checkpoint, lasting, quick_config, read_json, run
from using import ON_PHOTOS, command, on_houses, on_photos, on_tags, photos, predicted, scores_in

pytestmark = needs_gpu


def test_a_gpus_run_is_evaluated_predicted_from_and_exported():
    # Or cuDNN would pick its kernels by the clock in training alone, and they round differently.
    summary = on_photos(*CUDA, "model={name: resnet18}", "training.precision=auto", "run.deterministic=true")
    assert command("evaluate", "out", "--json").json["metrics"] == pytest.approx(scores_in(summary, "test"))
    there, here = (predicted("out", "photos/red", f"run.device={device}") for device in ("cuda", "cpu"))
    assert [one["label"] for one in there] == [one["label"] for one in here]
    done = command("export", "out", "--format", "safetensors,pt2")
    assert done.status == 0, done.err
    weights = load_file("out/export/model.safetensors")
    torch.testing.assert_close(weights, dict(checkpoint(summary)["model"]))
    assert "data:image" in Path("out/report.html").read_text("utf-8")


@pytest.mark.parametrize("trained", [on_houses, on_tags])
def test_the_other_tasks_score_alike_on_the_gpu(trained):
    summary = trained()
    on_gpu = command("evaluate", "out", "run.device=cuda", "--json").json["metrics"]
    assert on_gpu == pytest.approx(scores_in(summary, "test"), rel=1e-3, abs=1e-5)


def test_photographs_train_alike_through_workers_and_without():
    photos()
    chosen = *CUDA, *ON_PHOTOS, "training.batch_size=8", "run.deterministic=true"
    none, two = (run(*chosen, f"training.platform_settings.{os_name()}.num_workers={n}") for n in (0, 2))
    assert none["weights_sha256"] == two["weights_sha256"]


def test_doctor_finds_the_card_and_no_fault_in_it():
    done = command("doctor", "--json")
    (check,) = [one for one in done._replace(status=0).json["checks"] if one["name"] == "gpu"]
    assert check["status"] == "ok"
    assert torch.cuda.get_device_name() in check["finding"]


def test_profile_times_the_gpu():
    done = command("profile", quick_config(), *CUDA)
    assert done.status == 0, done.err
    assert "backward" in done.out, done.err


def test_a_sweep_trains_on_the_gpu():
    done = command("sweep", quick_config(), *CUDA, "training.optimizer.lr=0.01,0.1", "--dir", "all")
    assert done.status == 0, done.err
    assert read_json("all/trials/002/summary.json")["platform"]["device"] == torch.cuda.get_device_name()


def test_replay_finds_the_bad_sample_that_stopped_a_run():
    bad = f"data.source={lasting('poisoned')}", "data.args.bad=[7]"
    failed = command("train", quick_config(), *NOISY, *CUDA, *bad, "run.dir=out")
    assert failed.status == 2, failed.err
    done = command("replay", "out", "--step", read_json("out/summary.json")["steps"] + 1)
    assert done.status == 1, done.err
    assert "sample 7" in done.err, done.err
