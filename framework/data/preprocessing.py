"""The fixed steps from an image or a row of numbers to a model's input."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from framework.host.resources import span

# Left, top, right and bottom, in whole pixels.
Box = tuple[int, int, int, int]


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """To `device`, if it is a GPU. A copy from memory that is not pinned would wait for the GPU's work."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class InputFormat(NamedTuple):
    """The RGB images that a pretrained model was trained on. `mean` and `std` count white as 1."""

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # The share of each side that its evaluation kept.
    crop_share: float = 1.0
    interpolation: str = "bilinear"
    # As in timm: center, squash (that share of both sides) or border (the whole image, padded with the mean).
    crop_mode: str = "center"


@dataclass(frozen=True)
class Preprocessing:
    kind: Literal["image", "array"]
    # Of one input. For an image: channels, height, width.
    shape: tuple[int, ...]
    # In the units of the raw values, so up to `white` for pixels. One for each entry of the first axis, or
    # one for all.
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_share: float = 1.0
    interpolation: str = "bilinear"
    white: int = 255
    columns: tuple[str, ...] = ()
    crop_mode: str = "center"
    # The values that become black and white, in an image file of over 8 bits.
    levels: tuple[float, float] | None = None

    def as_record(self) -> dict[str, Any]:
        return {name: list(one) if isinstance(one, tuple) else one for name, one in asdict(self).items()}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        given: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in record.items()}
        return cls(**given)

    def pixels(self, image: Image.Image) -> NDArray[np.uint8]:
        return self.planes(self.resized(image))

    def resized(self, image: Image.Image, box: Box | None = None) -> Image.Image:
        """A part of the image, by default its centre, at the input's size."""
        channels, height, width = self.shape
        resampling = Image.Resampling[self.interpolation.upper()]
        if self.crop_mode == "border" and not box:
            fill = tuple(round(255 * one / self.white) for one in (self.mean * 3)[:3])
            image = ImageOps.pad(image.convert("RGB"), (width, height), resampling, fill)
        resized = image.resize((width, height), resampling, box or self._centre(*image.size))
        return resized.convert("L" if channels == 1 else "RGB")

    def cropped(self, part: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """All of `part`, which is height x width x RGB, as the input's planes."""
        channels, height, width = self.shape
        pixels = self.scaled(part, height, width)
        return (
            pixels.transpose(2, 0, 1) if channels == 3 else self.planes(Image.fromarray(pixels).convert("L"))
        )

    def scaled(self, pixels: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
        """For training, as height x width x RGB. torch's is Pillow's filter to a rounding, and quicker."""
        # A copy of our own: torch's may start threads, and it takes no mirrored or read-only array.
        if not pixels.flags.carray:
            pixels = pixels.copy()
        if self.interpolation not in ("bilinear", "bicubic"):
            resampling = Image.Resampling[self.interpolation.upper()]
            return np.asarray(Image.fromarray(pixels).resize((width, height), resampling))
        # With exactly these strides, it leaves the channels side by side, which saves two passes.
        # The views are NumPy's, as each of torch's would hand the GIL to another thread.
        batch = torch.from_numpy(pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
        scaled = F.interpolate(batch, (height, width), mode=self.interpolation, antialias=True)
        planes: NDArray[np.uint8] = scaled.numpy()[0]
        return planes.transpose(1, 2, 0)

    @staticmethod
    def planes(image: Image.Image) -> NDArray[np.uint8]:
        """As channels x height x width."""
        return np.asarray(image).reshape(image.height, image.width, -1).transpose(2, 0, 1)

    @staticmethod
    def image_of(planes: NDArray[np.uint8]) -> Image.Image:
        return Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))

    def _centre(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The largest part that has the input's proportions, less the margin that `crop_share` leaves."""
        if self.crop_mode == "squash":
            left, top = (side * (1 - self.crop_share) / 2 for side in (width, height))
            return left, top, width - left, height - top
        scale = min(height / self.shape[1], width / self.shape[2]) * self.crop_share
        left = max(0.0, (width - scale * self.shape[2]) / 2)
        top = max(0.0, (height - scale * self.shape[1]) / 2)
        return left, top, width - left, height - top

    def from_image(self, image: Image.Image) -> Tensor:
        """The input for an image whose white is 255, as that of a file is."""
        pixels = torch.from_numpy(self.pixels(image).copy()).float()
        return self.normalised(pixels[None].mul_(self.white / 255))[0]

    def normalise_into(self, target: NDArray[np.float32], planes: NDArray[np.uint8]) -> None:
        """As `normalised`, for one image, which stays in the core's cache through all three steps."""
        mean, scale = _for_planes(self.mean, self.std)
        np.copyto(target, planes)
        target -= mean
        target *= scale

    def normalised(self, batch: Tensor) -> Tensor:
        """As float32. A batch that already has that type is changed in place."""
        with span("transform", "normalisation"):
            # A table's column may be large and vary little, as times do.
            exact = torch.float64 if self.kind == "array" and batch.dtype != torch.float32 else torch.float32
            mean, scale = _mean_and_scale(self, exact, batch.device)
            return batch.to(exact).sub_(mean).mul_(scale).float()


@lru_cache(maxsize=16)
def _for_planes(*statistics: tuple[float, ...]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    mean, std = (np.array(one, np.float32).reshape(-1, 1, 1) for one in statistics)
    return mean, np.float32(1) / std


@lru_cache(maxsize=16)
def _mean_and_scale(steps: Preprocessing, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Worked out on the CPU, so that every device gives the same bits. The host does not wait for a GPU."""
    along_first_axis = (-1, *[1] * (len(steps.shape) - 1))
    mean, std = (torch.tensor(one, dtype=dtype).view(along_first_axis) for one in (steps.mean, steps.std))
    return to_device(mean.numpy(), device), to_device((1 / std).numpy(), device)
