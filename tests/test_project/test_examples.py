"""The projects in examples/ do what their READMEs say."""

import shutil
from pathlib import Path

import pytest
import torch

from framework import PadCollate, load_config, train
from framework.config.imports import import_callable
from jobs_support import of
from support import (
    ROOT,
    assert_same_run,
    checkpoint,
    halt,
    lasting,
    quick_config,
    read_json,
    run,
    two_ranks,
    write,
)

QUIET = "run.device=cpu", "run.threads=1", "training.platform_settings.linux.num_workers=0"
SHORT = "data.args.size=1024", "training.epochs=3", "run.checkpoint_every_steps=5"
HALTING = f"callbacks=[{{name: 'gan/ring.py:FadingNoise'}}, {{name: '{lasting('Halt')}'}}]"


@pytest.fixture(autouse=True)
def _examples():
    shutil.copytree(ROOT / "examples", ".", ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)


def gan(*overrides):
    return train(load_config("gan/config.yaml", *QUIET, *overrides))


def test_the_text_model_learns_word_order_and_ignores_padding():
    summary = train(load_config("text/config.yaml", *QUIET, "training.epochs=2"))
    assert summary["metrics"]["test/accuracy"] > 0.97
    model, encode = (import_callable("", f"text/reviews.py:{name}") for name in ("Reader", "encode"))
    model = model()
    model.load_state_dict(checkpoint(summary)["model"])
    texts = "the soup was not good but the view was fine", "the soup was good but the view was not fine"
    samples = [{"tokens": encode(text)} for text in (*texts, "the room was grim")]
    together, alone = (model(*PadCollate()(some).values()) for some in (samples, samples[2:]))
    assert together.argmax(1).tolist() == [1, 0, 0]
    assert torch.allclose(together[2:], alone, atol=1e-5)


def test_the_gan_finds_the_clusters():
    metrics = gan()["metrics"]
    assert metrics["val/ring/clusters"] >= 6
    assert metrics["val/ring/distance"] < 0.25


def test_the_gan_resumes_exactly_with_its_callbacks_state():
    halt()
    whole = gan(*SHORT, HALTING, "run.dir=whole")
    halt("step 12 crash")
    with pytest.raises(Exception, match="crash"):
        gan(*SHORT, HALTING, "run.dir=out")
    assert checkpoint({"run_dir": "out"})["callbacks"][0] == {"levels": [0.5, 0.35]}
    assert_same_run(gan(*SHORT, HALTING, "run.dir=out"), whole)
    assert read_json("out/noise.json") == read_json("whole/noise.json")
    assert len(read_json("out/noise.json")) == 4


@pytest.mark.full
def test_the_gan_and_the_built_in_tasks_on_two_ranks():
    """In one launch, which costs more than all of these runs."""
    ring = "gan/config.yaml", *QUIET, *SHORT, "training.schedule.name=constant"
    tasks = [
        (*of("classification", "signs"), "model.backbone_lr_factor=0.1"),
        (*of("multilabel", "tags"), "model.freeze_backbone=true"),
        of("regression", "prices_and_rates"),
    ]
    runs = [(*ring, "run.dir=whole"), (*ring, "run.dir=out", "training.epochs=1"), (*ring, "run.dir=out")]
    runs += [(str(quick_config()), *one, f"run.dir=two{number}") for number, one in enumerate(tasks)]
    script = f"import framework\nfor one in {runs!r}: framework.train(framework.load_config(*one))"
    assert "Resuming after step 7" in two_ranks(write("script.py", script))

    whole, resumed = (read_json(Path(name, "summary.json")) for name in ("whole", "out"))
    assert whole["platform"]["processes"] == 2
    assert whole["metrics"]["val/count"] == 128
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    assert resumed["metrics"] == whole["metrics"]
    assert read_json("out/noise.json") == read_json("whole/noise.json")

    for number, settings in enumerate(tasks):
        one, two = run(*settings, f"run.dir=one{number}"), read_json(f"two{number}/summary.json")
        assert two["metrics"] == pytest.approx(one["metrics"], rel=1e-4)
        ours, theirs = (read_json(f"{name}{number}/scores.json")["test"] for name in ("one", "two"))
        assert theirs.get("confusion") == ours.get("confusion")
        for name, figures in ours["classes"].items():
            assert theirs["classes"][name] == pytest.approx(figures, rel=1e-4)
