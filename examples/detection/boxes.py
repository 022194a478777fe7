"""Finds discs, squares and triangles in made-up pictures, with torchvision's FCOS on a tiny backbone."""

import json
import random
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from torch import nn
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOS, FCOSHead
from torchvision.ops import box_convert
from torchvision.transforms.functional import to_pil_image, to_tensor

CLASSES = ["disc", "square", "triangle"]


class Shapes:
    """Pictures of different sizes, with one to three shapes. Each depends only on its split and index."""

    def __init__(self, split, size):
        self.split, self.size = split, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        rng = random.Random(f"{self.split} {range(self.size)[index]}")
        width, height = rng.randint(64, 96), rng.randint(64, 96)
        picture = Image.new("RGB", (width, height), tuple(rng.choices(range(80), k=3)))
        pen, boxes, labels = ImageDraw.Draw(picture), [], rng.choices(range(3), k=rng.randint(1, 3))
        for label in labels:
            side, colour = rng.randint(18, 36), tuple(rng.choices(range(100, 256), k=3))
            left, top = rng.randint(0, width - side), rng.randint(0, height - side)
            right, bottom = left + side - 1, top + side - 1
            if CLASSES[label] == "triangle":
                pen.polygon([(left, bottom), (right, bottom), (left + side // 2, top)], colour)
            else:
                (pen.ellipse if CLASSES[label] == "disc" else pen.rectangle)(
                    (left, top, right, bottom), colour
                )
            boxes.append([left, top, left + side, top + side])
        return to_tensor(picture), {"boxes": torch.tensor(boxes).float(), "labels": torch.tensor(labels)}


def shapes(train=2048, val=128, test=128):
    return {"train": Shapes("train", train), "val": Shapes("val", val), "test": Shapes("test", test)}


def as_lists(samples):
    """A detector takes a list of images and a list of targets."""
    return [image for image, _ in samples], [target for _, target in samples]


class CountingHead(FCOSHead):
    """FCOS divides its losses by the number of anchors that match a box. This head says how many did."""

    def compute_loss(self, targets, head_outputs, anchors, matched_idxs):
        losses = super().compute_loss(targets, head_outputs, anchors, matched_idxs)
        return {**losses, "count": (torch.stack(matched_idxs) >= 0).sum()}


def detector(width=64, size=64):
    def layer(inputs, outputs, stride):
        convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        return nn.Sequential(convolution, nn.GroupNorm(8, outputs), nn.ReLU())

    backbone = nn.Sequential(layer(3, 16, 2), layer(16, 32, 2), layer(32, width, 2), layer(width, width, 1))
    backbone.out_channels = width
    head = CountingHead(width, 1, len(CLASSES), num_convs=1)
    # Boxes start with a size, or the ReLU after this layer would pass little gradient.
    nn.init.ones_(head.regression_head.bbox_reg.bias)
    anchors = AnchorGenerator(((8,),), ((1.0,),))
    # Without a fixed size, an image is padded to the largest of its batch, and its loss depends on that.
    return FCOS(backbone, len(CLASSES), anchor_generator=anchors, head=head, fixed_size=(size, size))


class Detection:
    monitor = "val/boxes/map"

    def loss(self, model, batch):
        losses = model(*batch)
        count = losses.pop("count")
        return {"loss": sum(losses.values()), "count": count, **losses}

    def evaluate(self, model, batch):
        """In eval mode, the detector gives boxes and no loss."""
        images, targets = batch
        return {"outputs": (model(images), targets)}

    def metrics(self):
        # As pycocotools has them. torchmetrics' own are rounded to float32, which can move the score.
        overlaps, recalls = np.linspace(0.5, 0.95, 10).tolist(), np.linspace(0, 1, 101).tolist()
        return {"boxes": MeanAveragePrecision(iou_thresholds=overlaps, rec_thresholds=recalls)}

    def predict(self, model, images):
        device = next(model.parameters()).device
        return model([to_tensor(image).to(device) for image in images])

    def export(self, model, folder):
        weights = {name: one.contiguous() for name, one in model.state_dict().items()}
        save_file(weights, folder / "model.safetensors")
        (folder / "classes.json").write_text(json.dumps(CLASSES), encoding="utf-8")

    def visualize(self, batch, outputs):
        """The true boxes in white, and the confident predictions in red."""
        for number, (image, target) in enumerate(zip(*batch, strict=True)):
            picture = to_pil_image(image).resize((3 * image.shape[2], 3 * image.shape[1]))
            caption = "is " + outline(picture, target["boxes"], target["labels"], "white")
            if outputs:
                found = outputs[0][number]
                sure = found["scores"] > 0.5
                caption += "\nfound " + outline(picture, found["boxes"][sure], found["labels"][sure], "red")
            yield picture, caption


def outline(picture, boxes, labels, colour):
    """Draw the boxes, and return their names."""
    for box in boxes:
        ImageDraw.Draw(picture).rectangle((3 * box).tolist(), outline=colour, width=2)
    return ", ".join(sorted(CLASSES[label] for label in labels)) or "nothing"


def write_test_set(folder, size=128):
    """The pictures as PNG files, and their boxes in COCO's format."""
    folder.mkdir(parents=True, exist_ok=True)
    categories = [{"id": number, "name": name} for number, name in enumerate(CLASSES)]
    coco = {"info": {}, "images": [], "annotations": [], "categories": categories}
    for index, (image, target) in enumerate(Shapes("test", size)):
        to_pil_image(image).save(folder / f"{index:03}.png")
        coco["images"].append({"id": index, "file_name": f"{index:03}.png"})
        for box, label in zip(
            box_convert(target["boxes"], "xyxy", "xywh").tolist(), target["labels"], strict=True
        ):
            about = {"id": len(coco["annotations"]) + 1, "image_id": index, "category_id": int(label)}
            coco["annotations"].append({**about, "bbox": box, "area": box[2] * box[3], "iscrowd": 0})
    folder.with_suffix(".json").write_text(json.dumps(coco), encoding="utf-8")


if __name__ == "__main__":
    write_test_set(Path(sys.argv[1] if sys.argv[1:] else "pictures"))
