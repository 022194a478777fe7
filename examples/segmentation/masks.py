"""Labels each pixel of made-up pictures as background, disc, square or triangle, with a small U-Net."""

import random
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import nn
from torchmetrics.classification import MulticlassJaccardIndex
from torchvision.transforms.functional import pil_to_tensor, to_pil_image, to_tensor

CLASSES = ["background", "disc", "square", "triangle"]
COLOURS = torch.tensor([[0, 0, 0], [0.9, 0.3, 0.2], [0.2, 0.7, 0.3], [0.3, 0.5, 1], [1, 1, 1]])
# As in Pascal VOC, the outline of each shape has no label.
SIZE, UNLABELLED = 48, 255


class Shapes:
    """Pictures with one to three shapes, and their masks. Each depends only on its split and index."""

    def __init__(self, split, size):
        self.split, self.size = split, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        rng = random.Random(f"{self.split} {range(self.size)[index]}")
        picture = Image.new("RGB", (SIZE, SIZE), tuple(rng.choices(range(80), k=3)))
        mask = Image.new("L", (SIZE, SIZE))
        for label in rng.choices([1, 2, 3], k=rng.randint(1, 3)):
            side, colour = rng.randint(12, 22), tuple(rng.choices(range(100, 256), k=3))
            box = rng.randrange(SIZE - side), rng.randrange(SIZE - side), side
            draw_shape(picture, CLASSES[label], *box, fill=colour)
            draw_shape(mask, CLASSES[label], *box, fill=label, outline=UNLABELLED)
        return to_tensor(picture), pil_to_tensor(mask)[0].long()


def draw_shape(picture, name, left, top, side, **colours):
    pen, right, bottom = ImageDraw.Draw(picture), left + side, top + side
    if name == "triangle":
        pen.polygon([(left, bottom), (right, bottom), (left + side // 2, top)], **colours)
    else:
        (pen.ellipse if name == "disc" else pen.rectangle)((left, top, right, bottom), **colours)


def shapes(train=2048, val=128, test=128):
    return {"train": Shapes("train", train), "val": Shapes("val", val), "test": Shapes("test", test)}


def layer(inputs, outputs, stride=1):
    # Unlike BatchNorm, GroupNorm gives the same result under gradient accumulation.
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        widths = [width, 2 * width, 4 * width]
        self.first, self.last = layer(3, width), nn.Conv2d(width, len(CLASSES), 1)
        self.down = nn.ModuleList(nn.Sequential(layer(n, 2 * n, 2), layer(2 * n, 2 * n)) for n in widths)
        self.up = nn.ModuleList(layer(3 * n, n) for n in reversed(widths))

    def forward(self, images):
        features, skipped = self.first(images), []
        for down in self.down:
            skipped.append(features)
            features = down(features)
        for up in self.up:
            features = up(torch.cat([F.interpolate(features, scale_factor=2), skipped.pop()], 1))
        return self.last(features)


class Segmentation:
    monitor = "val/iou"

    def loss(self, model, batch):
        images, masks = batch
        logits = model(images)
        # A loss for each pixel. Crosstrain divides their sum by the count of the whole batch.
        losses = F.cross_entropy(logits, masks, ignore_index=UNLABELLED, reduction="none")
        return {"loss": losses, "count": (masks != UNLABELLED).sum(), "outputs": (logits.argmax(1), masks)}

    def metrics(self):
        return {"iou": MulticlassJaccardIndex(len(CLASSES), ignore_index=UNLABELLED)}

    def predict(self, model, images):
        """For each image: the share of it that each class covers, and its mask of SIZE x SIZE."""
        inputs = torch.stack([to_tensor(image.resize((SIZE, SIZE))) for image in images])
        masks = model(inputs.to(next(model.parameters()).device)).argmax(1)
        return [
            {**{name: (mask == n).float().mean() for n, name in enumerate(CLASSES)}, "mask": mask}
            for mask in masks
        ]

    def export(self, model, folder):
        inputs = torch.zeros(2, 3, SIZE, SIZE)
        program = torch.export.export(
            model.cpu(), (inputs,), dynamic_shapes=({0: torch.export.Dim("batch")},)
        )
        torch.export.save(program, folder / "model.pt2")

    def visualize(self, batch, outputs):
        """The picture and its mask, above the predicted mask and its wrong pixels."""
        for number, (image, mask) in enumerate(zip(*batch, strict=True)):
            rows = [torch.cat([image, coloured(mask)], 2)]
            if not outputs:
                yield rows[0]
                continue
            wrong = (outputs[0][number] != mask) & (mask != UNLABELLED)
            rows.append(torch.cat([coloured(outputs[0][number]), wrong.expand(3, -1, -1)], 2))
            yield torch.cat(rows, 1), f"{int(wrong.sum())} wrong pixels"


def coloured(mask):
    return COLOURS[mask.clamp(max=len(CLASSES))].permute(2, 0, 1)


def write_pictures(folder, count=8):
    folder.mkdir(parents=True, exist_ok=True)
    for index, (image, _) in enumerate(Shapes("test", count)):
        to_pil_image(image).save(folder / f"{index:03}.png")


if __name__ == "__main__":
    write_pictures(Path(sys.argv[1] if sys.argv[1:] else "pictures"))
