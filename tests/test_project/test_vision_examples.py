"""The segmentation and detection examples do what their READMEs say."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from framework import load_config, train
from support import ROOT, assert_same_run, checkpoint, crosstrain, read_json, two_ranks, write
from using import command, predicted, scores_in

pytest.importorskip("torchmetrics")
pytest.importorskip("pycocotools")

QUIET = "run.device=cpu", "run.threads=1", "training.platform_settings.linux.num_workers=0"
# Uneven shares for two ranks, and a short last batch.
SHORT = "data.args={train: 45, val: 9, test: 13}", "training.batch_size=8", "training.epochs=2"
SHORT += ("training.schedule.warmup_steps=2",)
EXAMPLES = ["segmentation", "detection"]
KILLS = """
    from pathlib import Path

    import psutil

    class Kill:
        def on_step(self, event):
            if (order := Path(f"kill-{event.step}")).exists():
                order.unlink()
                psutil.Process().kill()
"""


@pytest.fixture(autouse=True)
def _examples():
    for name in EXAMPLES:
        shutil.copytree(ROOT / "examples" / name, name, ignore=shutil.ignore_patterns("__pycache__"))


def trained(example, *overrides):
    return train(load_config(f"{example}/config.yaml", *QUIET, *overrides))


def coco_map(predictions, annotations):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth, results = COCO(annotations), []
    for one in predictions:
        for (x, y, right, bottom), score, label in zip(
            one["boxes"], one["scores"], one["labels"], strict=True
        ):
            box = {"bbox": [x, y, right - x, bottom - y], "score": score, "category_id": label}
            results.append({"image_id": int(Path(one["file"]).stem), **box})
    scoring = COCOeval(truth, truth.loadRes(results), "bbox")
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    return scoring.stats[0]


def test_the_detectors_map_is_that_of_pycocotools_and_its_export_loads():
    sizes = "data.args={train: 320, val: 4, test: 16}", "training.batch_size=8", "training.epochs=1"
    summary = trained("detection", *sizes, "training.schedule.warmup_steps=4", "run.dir=out")
    assert command("evaluate", "out", "--json").json["metrics"] == scores_in(summary, "test")
    assert list(read_json("out/exhibits.json")["visualized"]) == ["train", "val", "test"]

    code = runpy.run_path("detection/boxes.py")
    code["write_test_set"](Path("pictures"), 16)
    theirs = coco_map(predicted("out", "pictures"), "pictures.json")
    assert theirs > 0.02
    assert summary["metrics"]["test/boxes/map"] == pytest.approx(theirs, abs=1e-6)

    assert command("export", "out", "--output", "exported").status == 0
    (model := code["detector"]()).load_state_dict(load_file("exported/model.safetensors"))
    torch.testing.assert_close(dict(model.state_dict()), dict(checkpoint(summary)["model"]), rtol=0, atol=0)


def test_the_u_net_predicts_masks_and_its_export_gives_the_same():
    summary = trained("segmentation", *SHORT, "run.dir=out")
    assert command("evaluate", "out", "--json").json["metrics"] == scores_in(summary, "test")
    assert list(read_json("out/exhibits.json")["visualized"]) == ["train", "val", "test"]

    code = runpy.run_path("segmentation/masks.py")
    code["write_pictures"](Path("pictures"), 1)
    (found,) = predicted("out", "pictures")
    assert sum(found[name] for name in code["CLASSES"]) == pytest.approx(1)

    assert command("export", "out", "--output", "exported").status == 0
    image, _ = code["Shapes"]("test", 1)[0]
    assert (
        torch.export.load("exported/model.pt2").module()(image[None]).argmax(1)[0].tolist() == found["mask"]
    )


@pytest.mark.full
@pytest.mark.parametrize("example", EXAMPLES)
def test_killed_twice_it_ends_as_the_unbroken_run(example):
    write("kills.py", KILLS)
    settings = *SHORT, "run.checkpoint_every_steps=2", "callbacks=[{name: 'kills.py:Kill'}]"
    whole = trained(example, *settings, "run.dir=whole")
    for step in 5, 11:
        write(f"kill-{step}")
        assert crosstrain("train", f"{example}/config.yaml", *QUIET, *settings, "run.dir=out").returncode
        assert not Path(f"kill-{step}").exists()
    assert_same_run(trained(example, *settings, "run.dir=out"), whole)
    assert read_json("out/run.json")["starts"][-1]["step"] >= 8


@pytest.mark.full
def test_two_ranks_give_the_same_scores():
    """In one launch, which costs more than the runs."""
    runs = [(f"{name}/config.yaml", *QUIET, *SHORT, f"run.dir=two-{name}") for name in EXAMPLES]
    script = f"import framework\nfor one in {runs!r}: framework.train(framework.load_config(*one))"
    two_ranks(write("script.py", script))
    for name in EXAMPLES:
        one, two = trained(name, *SHORT), read_json(f"two-{name}/summary.json")
        assert two["platform"]["processes"] == 2
        assert two["micro_batches"] == {}
        assert two["metrics"] == pytest.approx(one["metrics"], rel=1e-3, abs=1e-4)
