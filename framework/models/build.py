"""From the `model` section to a module."""

from typing import Protocol

from torch import Tensor, nn

from framework.config.model_schema import TIMM, ConvNetArgs, MlpArgs, Model
from framework.config.references import build
from framework.data.examples import Examples
from framework.host.errors import SettingError
from framework.host.files import local_path
from framework.models.convnet import PATCH, ConvNet
from framework.models.fitting import require_backbone
from framework.models.mlp import mlp
from framework.models.target_scale import add_target_scale
from framework.models.timm_models import timm_model
from framework.models.weights import load_stored, read_weights, tell_left_out

WHITENING_IMAGES = 512


class Shapes(Protocol):
    """All that a model which is not fresh needs of `Examples`."""

    def inputs(self, most: int, /) -> Tensor: ...

    def classes(self) -> int: ...


def build_model(
    settings: Model, examples: Shapes, task: str = "classification", fresh: bool = True
) -> nn.Module:
    """Unless it is `fresh`, a checkpoint will overwrite every weight, so none is read or fitted."""
    if ":" in settings.name:
        model = build("model", settings.name, settings.args)
        if not isinstance(model, nn.Module):
            raise SettingError("model.name", f"returned a {type(model).__name__}. Return a torch.nn.Module.")
        return _with_weights(model, settings, fresh)
    if settings.name not in Model.built_in_args and not settings.name.startswith(TIMM):
        # On use: importing torchvision takes as long as importing torch.
        from framework.models import vision

        vision.known_name(settings)
    sample = examples.inputs(1) if settings.name == "mlp" else _images(settings.name, examples.inputs(1))
    outputs = settings.args.get("num_classes") or examples.classes()
    model = _built_in(settings, examples, sample, outputs, fresh)
    if task == "regression":
        targets = examples.targets() if fresh and isinstance(examples, Examples) else None
        add_target_scale(model, outputs, targets)
    return model


def _built_in(settings: Model, examples: Shapes, sample: Tensor, outputs: int, fresh: bool) -> nn.Module:
    if settings.name == "mlp":
        hidden = MlpArgs.model_validate(settings.args).hidden
        return _with_weights(mlp(sample.numel(), outputs, hidden), settings, fresh)
    if settings.name == "convnet":
        model = _convnet(ConvNetArgs.model_validate(settings.args), outputs, sample)
        if fresh:
            # As many pixels as that number of CIFAR images has.
            pixels = max(sample[0, 0].numel(), 1024)
            model.fit_whitening(examples.inputs(max(16, WHITENING_IMAGES * 1024 // pixels)))
        return _with_weights(model, settings, fresh)
    if settings.name.startswith(TIMM):
        return timm_model(settings, outputs, sample, fresh)
    from framework.models import vision

    return vision.torchvision_model(settings, outputs, sample, fresh)


def _with_weights(model: nn.Module, settings: Model, fresh: bool) -> nn.Module:
    if settings.weights and fresh:
        left_out = load_stored(model, read_weights(local_path(settings.weights)))
        require_backbone(model, settings, left_out)
        tell_left_out(model, left_out)
    return model


def _convnet(args: ConvNetArgs, outputs: int, images: Tensor) -> ConvNet:
    _, channels, height, width = images.shape
    # Each pool halves what the whitening layer leaves.
    room = (min(height, width) - PATCH + 1).bit_length() - 1
    if len(args.widths) > room:
        problem = (
            f"has {len(args.widths)} blocks, but images of {height} x {width} pixels allow {max(room, 0)}"
        )
        raise SettingError("model.args.widths", f"{problem}. Give fewer widths.")
    if (args.directions or 0) > (most := channels * PATCH * PATCH):
        problem = f"is {args.directions}, but a patch of {channels} channel(s) has {most}"
        raise SettingError("model.args.directions", f"{problem}. Lower it, or set it to null.")
    return ConvNet(channels, outputs, args)


def _images(name: str, inputs: Tensor) -> Tensor:
    if inputs.ndim != 4:
        problem = (
            f"needs images as channels x height x width, but a sample's shape is {list(inputs.shape[1:])}"
        )
        raise SettingError("model.name", f"is {name}, which {problem}. Use mlp, or a model of your own.")
    if inputs.shape[3] <= 4 < inputs.shape[1]:
        problem = f"gives images of shape {list(inputs.shape[1:])}, with the channels last"
        raise SettingError("data.source", f"{problem}. Put them first, with .permute(2, 0, 1).")
    return inputs
