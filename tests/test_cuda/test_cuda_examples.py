"""The segmentation and detection examples score on a GPU as they do on a CPU."""

import shutil
from pathlib import Path

import pytest
import torch

from framework import load_config, train
from gpus import CUDA, needs_gpu, needs_real_gpu
from support import ROOT

pytest.importorskip("torchmetrics")
pytest.importorskip("pycocotools")
pytestmark = needs_gpu

SHORT = "data.args={train: 16, val: 4, test: 4}", "training.batch_size=8", "training.epochs=1"
SHORT += "training.schedule.warmup_steps=1", "training.platform_settings.linux.num_workers=0"
# The pretend GPU lacks nms, and the indexing in FCOS's loss. This detector does those two on the CPU.
PARTLY_ON_THE_CPU = """

from torch.utils._pytree import tree_leaves, tree_map_only

def on_the_cpu(method):
    def moved(self, *args):
        device = tree_leaves(args)[0].device
        result = method(self, *tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
        return tree_map_only(torch.Tensor, lambda one: one.to(device), result)
    return moved

CountingHead.compute_loss = on_the_cpu(CountingHead.compute_loss)

class FCOS(FCOS):
    postprocess_detections = on_the_cpu(FCOS.postprocess_detections)
"""


@pytest.mark.parametrize(
    ("example", "added"),
    [
        pytest.param("segmentation", "", id="segmentation"),
        pytest.param("detection", "", id="detection", marks=needs_real_gpu),
        pytest.param("detection", PARTLY_ON_THE_CPU, id="detection, partly on the CPU"),
    ],
)
def test_the_scores_are_those_of_a_cpu(example, added):
    shutil.copytree(ROOT / "examples" / example, example, ignore=shutil.ignore_patterns("__pycache__"))
    (code,) = Path(example).glob("*.py")
    code.write_text(code.read_text("utf-8") + added, "utf-8")
    on_gpu, on_cpu = (
        train(load_config(f"{example}/config.yaml", *SHORT, *where)) for where in (CUDA, ["run.device=cpu"])
    )
    assert on_gpu["platform"]["device"] == torch.cuda.get_device_name()
    assert on_gpu["metrics"] == pytest.approx(on_cpu["metrics"], rel=1e-3, abs=1e-3)
