"""What every export says of itself, so that it can be used without Crosstrain (docs/using-a-model.md)."""

from typing import Any

from framework import __version__
from framework.data.preprocessing import Preprocessing
from framework.engine.plain import weights_sha256
from framework.workflows.trained.answers import meaning_of, names_of
from framework.workflows.trained.model_inputs import code_before_the_model
from framework.workflows.trained.run import TrainedRun

FORMAT = 1
_MEANINGS = {
    "classification": "A logit for each of `classes`. The largest wins, and softmax gives probabilities.",
    "multilabel": "A logit for each of `classes`. A label applies where its sigmoid is `threshold` or more.",
    "regression": "One value for each of `classes`, in the units of the targets.",
}
_OPENING = [
    "Open the file with Pillow, and turn it upright by its EXIF orientation (ImageOps.exif_transpose).",
    "Divide 16-bit grey by 257, and round. Convert CMYK to sRGB by its ICC profile, if it has one.",
    "If it has transparency, convert it to RGBA and paste it, through its alpha, on a white RGB image.",
    "Convert it to RGB.",
]


def describe(run: TrainedRun, input_shape: list[Any] | None, outputs: int | None) -> dict[str, Any]:
    """`outputs` is their number for a sample, if the model gives one row of them."""
    interface, weights = run.interface, run.weights
    kind = interface.label_kind if outputs is None else meaning_of(run, outputs)
    is_named = kind is not None and outputs is not None
    steps, seen = interface.preprocessing, interface.input
    own = [
        f"Do to the batch what the run's {key} does, if anything."
        for key in code_before_the_model(run.config)
    ]
    return {
        "format": FORMAT,
        "crosstrain": __version__,
        "model": run.record["settings"]["model"]["name"].replace("\\", "/").rpartition("/")[2],
        "step": weights.step,
        "weights_sha256": weights_sha256(weights.tensors),
        "task": kind,
        "classes": names_of(run, outputs or 0) if is_named else list(interface.classes),
        "threshold": run.threshold if kind == "multilabel" else None,
        "input": {"shape": input_shape, "dtype": seen.dtype} if seen and input_shape else None,
        "output": _MEANINGS.get(kind or ""),
        "preprocessing": steps and {**steps.as_record(), "steps": _in_words(steps) + own},
    }


def _in_words(steps: Preprocessing) -> list[str]:
    scaling = "Subtract `mean`, then divide by `std`. Each has one value for all, or one for each"
    batch = "Stack the samples along a new first axis, as float32."
    if steps.kind == "array":
        start = "Take the values of `columns`, in that order" if steps.columns else "Take an array of `shape`"
        return [f"{start}, as float64.", f"{scaling} entry of the sample's first axis.", batch]
    channels, height, width = steps.shape
    ending = [f"{scaling} channel.", batch]
    if channels not in (1, 3):
        return ["Take the uint8 pixels as channels x height x width, as float32.", *ending]
    resampling = f"Image.Resampling.{steps.interpolation.upper()}"
    margins = (
        f"scale = min(w / {width}, h / {height}) * {steps.crop_share}, "
        f"left = max(0, (w - scale * {width}) / 2), top = max(0, (h - scale * {height}) / 2)"
    )
    if steps.crop_mode == "squash":
        margins = f"left = w * (1 - {steps.crop_share}) / 2, top = h * (1 - {steps.crop_share}) / 2"
    padding = f"ImageOps.pad(image, ({width}, {height}), {resampling}, color=`mean`, rounded)"
    deep = "Of an image with over 8 bits, map `levels` to 0 and 255, clip, and round."
    return [
        *[deep] * bool(steps.levels),
        *_OPENING,
        *[padding] * (steps.crop_mode == "border"),
        f"For an image of w x h pixels: {margins}, not rounded.",
        f"image.resize(({width}, {height}), {resampling}, box=(left, top, w - left, h - top))",
        *["Convert it to L."] * (channels == 1),
        "Take the pixels as channels x height x width, as float32, and multiply them by `white` / 255.",
        *ending,
    ]
