"""Images of over 8 bits a channel. One range of values, the same for a whole data set, becomes 0 to 255."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# The values that become black and white.
Levels = tuple[float, float]
# So that a few dead or hot pixels don't decide.
PERCENTILES = 0.01, 99.99
# For the images that were not measured, as a share of the range.
MARGIN = 0.1
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def deep_values(opened: Callable[[], Image.Image]) -> NDArray[np.float32] | None:
    """None for an image of 8 bits. `opened` gives the image anew, before it has been loaded."""
    if is_deep_grey(image := opened()):
        return np.asarray(image).astype(np.float32)
    tiles: list[Any] = list(getattr(image, "tile", ()))
    if image.mode != "RGB" or not tiles or not all(_raw_mode(tile)[:-1] == "RGB;16" for tile in tiles):
        return None
    # Pillow keeps only the high bytes of a colour image. Told the other byte order, it keeps the low ones.
    high, again = np.asarray(image).astype(np.float32), opened()
    vars(again)["tile"] = [_for_low_bytes(tile) for tile in tiles]
    return np.asarray(256 * high + np.asarray(again), np.float32)


def _raw_mode(tile: Any) -> str:
    return str(tile[3] if isinstance(tile[3], str) else (tile[3] or [""])[0])


def _for_low_bytes(tile: Any) -> Any:
    mode = f"RGB;16{_OTHER_BYTE[_raw_mode(tile)[-1]]}"
    arguments = mode if isinstance(tile[3], str) else (mode, *tile[3][1:])
    return tile._replace(args=arguments) if hasattr(tile, "_replace") else (*tile[:3], arguments)


def usual_levels(image: Image.Image, low: float, high: float) -> Levels | None:
    """By convention, for an image with that range of values."""
    if image.mode not in ("I", "F") or (image.mode, image.format) in (("I", "PPM"), ("I", "PNG")):
        return 0.0, 65535.0
    if image.mode == "F" and low > -0.5 and high < 1.5:
        return 0.0, 1.0
    return (0.0, 255.0) if low >= 0 and high <= 255 else None


def range_of(values: NDArray[np.float32]) -> Levels | None:
    # GIS programs fill what has no data with the lowest float, or with one of these.
    known = values[(np.abs(values) < 1e30) & ~np.isin(values, (-9999, -32767, -32768, -99999))]
    if not known.size:
        return None
    low, high = np.percentile(known, PERCENTILES).tolist()
    return low, high


def common_levels(ranges: Iterable[Levels], example: Image.Image) -> Levels:
    """The usual ones, if the images fill half of that."""
    lows, highs = zip(*ranges, strict=True)
    low, high = min(lows), max(highs)
    usual = usual_levels(example, low, high)
    if usual and 2 * (high - low) >= usual[1] - usual[0]:
        return usual
    margin = MARGIN * (high - low) or 1.0
    return float(f"{max(0.0, low - margin) if low >= 0 else low - margin:.7g}"), float(f"{high + margin:.7g}")


def in_eight_bits(image: Image.Image, values: NDArray[np.float32], levels: Levels | None) -> Image.Image:
    """Pillow's own conversion cuts off at 255. With no `levels`, the image has to speak for itself."""
    if levels is None:
        finite = values[np.isfinite(values)]
        own = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        levels = usual_levels(image, *own) or own
    black, white = levels
    with np.errstate(over="ignore"):
        shares = np.nan_to_num((values - black) / (white - black or 1)).clip(0, 1)
    if "transparency" in image.info and values.ndim == 2:
        shares[values == image.info["transparency"]] = 1
    return Image.fromarray((shares * 255).round().astype(np.uint8))
