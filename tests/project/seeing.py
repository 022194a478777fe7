"""A task that has its own `evaluate` and `visualize`, on lists of images of different sizes."""

import random

import numpy as np
import torch
from PIL import Image
from torch import nn


def pictures(bad=None, val=7):
    """`bad` is the split whose sample 4 holds NaN. The brighter an image, the larger its box."""

    def sample(number):
        image = torch.full((3, 8 + number % 3, 8 + number % 3), number % 10 / 10)
        box = torch.tensor([[0, 0, 10, 10 + number % 10.0]])
        return image, {"boxes": box, "labels": torch.tensor([number % 2]), "number": number}

    sizes = {"train": 12, "val": val, "test": 20}
    splits = {name: list(map(sample, range(size))) for name, size in sizes.items()}
    if bad:
        splits[bad][4][0][2, 0, 0] = torch.nan
    return splits


def as_lists(samples):
    return tuple(zip(*samples, strict=True))


class Detector(nn.Module):
    """As torchvision's do, it gives losses in train mode, and boxes in eval mode."""

    def __init__(self):
        super().__init__()
        self.height = nn.Linear(3, 1)

    def forward(self, images, targets=None):
        heights = 12 + self.height(torch.stack([one.mean((1, 2)) for one in images]))[:, 0]
        if self.training:
            return {
                "height": (heights - torch.stack([one["boxes"][0, 3] for one in targets])).square().mean()
            }
        boxes = torch.stack([0 * heights, 0 * heights, 0 * heights + 10, heights], 1)
        # Equal scores, so that the order of the samples matters.
        rest = {"scores": torch.ones(1), "labels": torch.tensor([0])}
        return [{"boxes": box[None], **rest} for box in boxes]


class Order:
    def reset(self):
        self.numbers = []

    def update(self, _, targets):
        self.numbers += [one["number"] for one in targets]

    def compute(self):
        return {"is_sorted": self.numbers == sorted(self.numbers), "seen": len(self.numbers)}


class Detection:
    monitor = "train/loss"

    def loss(self, model, batch):
        assert model.training
        return model(*batch)["height"]

    def evaluate(self, model, batch):
        return {"outputs": (model(batch[0]), batch[1])}

    def metrics(self):
        return {"order": Order()}


class WithMap(Detection):
    def metrics(self):
        from torchmetrics import Metric, MetricCollection
        from torchmetrics.detection import MeanAveragePrecision

        class Seen(Metric):
            def __init__(self, **options):
                super().__init__(**options)
                self.add_state("seen", torch.tensor(0), "sum")

            def update(self, found, _):
                self.seen += len(found)

            def compute(self):
                return self.seen

        counts = {"unsynced": Seen(sync_on_compute=False), "nested": MetricCollection({"seen": Seen()})}
        return {"boxes": MeanAveragePrecision(), "order": Order(), **counts}


class Unmonitored:
    loss, evaluate, metrics = Detection.loss, Detection.evaluate, Detection.metrics


class Summed(Detection):
    def loss(self, model, batch):
        return super().loss(model, batch) * len(batch[0])


class Unreadable(Detection):
    def evaluate(self, model, batch):
        return model(batch[0])


class WithHelper:
    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def evaluate(self, model, loader):
        raise AssertionError


class WithShortHelper(WithHelper):
    def evaluate(self, path):
        raise AssertionError


MARKUP = "<script>alert(1)</script>\n\n# ![a](b.png) \ud800"


class Showing(Detection):
    def __init__(self, kind="pair"):
        self.kind = kind

    def visualize(self, batch, outputs):
        torch.rand(1), np.random.rand(), random.random()
        for number, (image, target) in enumerate(zip(*batch, strict=True)):
            height = outputs and float(outputs[0][number]["boxes"][0, 3])
            yield {
                "pair": (image.clone(), f"sample {target['number']} {height}"),
                "pil": Image.new("P", (900, 30)),
                "bytes": (255 * image).byte().permute(1, 2, 0).numpy(),
                "mask": image[0] > 0,
                "text": MARKUP,
                "number": 3,
            }[self.kind]
            image.zero_()
