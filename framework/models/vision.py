"""torchvision's classifiers, fitted to the data's channels, size and classes."""

import http.client
import logging
import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision.models
from torch import Tensor, nn

from framework.config.components import CALLABLE
from framework.config.model_schema import Model
from framework.config.values import choice_hint
from framework.data.preprocessing import InputFormat
from framework.host.errors import SettingError, suggestion
from framework.host.files import local_path
from framework.models import fitting
from framework.models.weights import CURE, RESHAPED, Stored, load_stored, read_weights, tell_left_out

log = logging.getLogger("crosstrain")

# Up to this side, a stem made for ImageNet throws away too much of the image.
SMALL_SIDE = 64
IMAGENET_CLASSES = 1000
VIT_POSITIONS = "encoder.pos_embedding"


def known_name(settings: Model) -> str:
    names = torchvision.models.list_models(torchvision.models)
    if settings.name.lower() not in names:
        choices = f"Give mlp, convnet, a torchvision classifier such as resnet18, timm/NAME, or {CALLABLE}."
        hint = suggestion(settings.name, [*Model.built_in_args, *names]) or choices
        if "." in settings.name:
            hint = f"For a model of timm, write timm/{settings.name.rpartition('/')[2]}."
        raise SettingError("model.name", f"can't be {settings.name}. {hint}")
    return settings.name.lower()


def input_format(settings: Model) -> InputFormat:
    steps = _published(settings).transforms()
    side, share = steps.crop_size[0], min(1.0, steps.crop_size[0] / steps.resize_size[0])
    return InputFormat((side, side), tuple(steps.mean), tuple(steps.std), share, steps.interpolation.value)


def _published(settings: Model) -> Any:
    offered = torchvision.models.get_model_weights(known_name(settings)).__members__
    wanted = settings.pretrained if isinstance(settings.pretrained, str) else "DEFAULT"
    # torchvision's docs write ResNet50_Weights.DEFAULT.
    wanted = wanted.rpartition("_Weights.")[2].upper()
    if wanted not in offered:
        hint = choice_hint(wanted, list(offered))
        if Path(wanted).suffix:
            hint = "A file goes in model.weights, with model.pretrained: true."
        raise SettingError("model.pretrained", f"can't be {settings.pretrained} for {settings.name}. {hint}")
    return offered[wanted]


def torchvision_model(settings: Model, outputs: int, images: Tensor, fresh: bool) -> nn.Module:
    name, (_, channels, height, width) = known_name(settings), images.shape
    own_size = input_format(settings).size if settings.is_pretrained else None
    fitted: dict[str, Any] = {}
    if name.startswith("vit_"):
        fitted = {"image_size": height}
    if name in ("googlenet", "inception_v3"):
        # With their extra heads they return a tuple. Their published weights come from another normalisation.
        fitted = {"aux_logits": False, "init_weights": True, "transform_input": settings.is_pretrained}
    build = partial(torchvision.models.get_model, name, **(fitted | fitting.library_args(settings, outputs)))
    try:
        model: nn.Module = build()
    except (TypeError, ValueError, AssertionError) as error:
        if not settings.args:
            raise fitting.unfit_images(settings, images, own_size, error) from None
        raise SettingError("model.args", f"does not fit {name}: {error}. See torchvision's docs.") from None
    if fresh:
        fitting.refuse_unused_args(model, settings, build)
    stem = _fit_stem(model, channels, small=max(height, width) <= SMALL_SIDE and not settings.is_pretrained)
    fitting.try_on(model, settings, images, own_size)
    if fresh and (settings.weights or settings.is_pretrained):
        _load(model, settings, stem)
    return model


def _fit_stem(model: nn.Module, channels: int, small: bool) -> str:
    """Returns the name of the first convolution's weight."""
    layers = [(path, layer) for path, layer in model.named_modules() if not any(layer.children())]
    at = next(index for index, (_, layer) in enumerate(layers) if isinstance(layer, nn.Conv2d))
    path, first = layers[at]
    assert isinstance(first, nn.Conv2d)
    # A layer that cuts the image into patches sets the shape of all that follows it.
    shrink = small and first.stride != (1, 1) and first.stride != first.kernel_size
    if shrink or channels != first.in_channels:
        shape: tuple[Any, Any, Any] = (
            (3, 1, 1) if shrink else (first.kernel_size, first.stride, first.padding)
        )
        stem = nn.Conv2d(channels, first.out_channels, *shape, bias=first.bias is not None)
        nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
        model.set_submodule(path, stem)
    if shrink:
        # The pool that follows the first convolution, past its normalisation and activation.
        for later, layer in layers[at + 1 : at + 4]:
            if isinstance(layer, nn.MaxPool2d):
                model.set_submodule(later, nn.Identity())
    return f"{path}.weight"


def _load(model: nn.Module, settings: Model, stem: str) -> None:
    stored = read_weights(local_path(settings.weights)) if settings.weights else _downloaded(settings)
    if settings.is_pretrained:
        _adapt(stored.tensors, model, stem)
    left_out = load_stored(model, stored)
    if settings.is_pretrained and (names := fitting.lacking(model, settings, left_out)):
        raise fitting.not_this_backbone(settings, names)
    if not settings.is_pretrained:
        fitting.require_backbone(model, settings, left_out)
    if settings.weights:
        tell_left_out(model, left_out)
    replaced = (getattr(stored.tensors.get(name), "shape", ()) for name in left_out[RESHAPED])
    if settings.pretrained is None and (IMAGENET_CLASSES,) in replaced:
        effect = "the model then keeps its own stem, size and normalisation"
        log.warning("If model.weights holds torchvision's weights, set model.pretrained: true: %s.", effect)


def _downloaded(settings: Model) -> Stored:
    """Into torchvision's own cache. Its loader is not used, as that would run any code in the file."""
    url = _published(settings).url
    path = local_path(torch.hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]
    if not path.exists():
        log.warning("Downloading %s to %s", url, path.parent)
        digest = torch.hub.HASH_REGEX.search(path.name)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, os.fspath(path), digest and digest[1], sys.stderr.isatty())
        except (OSError, RuntimeError, http.client.HTTPException) as error:
            raise fitting.failed_download(settings, url, error) from None
    try:
        return read_weights(path)
    except SettingError as error:
        cure = "Delete it, and it is downloaded again."
        # It is whole then, and another download would be the same.
        if error.problem.endswith(CURE):
            cure = "Name newer weights here, or take the model from timm."
        raise SettingError("model.pretrained", f"{error.problem.rpartition('. ')[0]}. {cure}") from None


def _adapt(tensors: dict[str, Any], model: nn.Module, stem: str) -> None:
    """In place, from torchvision's published files to this model's names, channels and size."""
    own = model.state_dict()
    for name in list(tensors):
        # DenseNet's files date from when a layer could be named norm.1.
        renamed = re.sub(r"(denselayer\d+\.[a-z]+)\.(\d)\.", r"\1\2.", name)
        tensors[renamed] = tensors.pop(name)
    channels = own[stem].shape[1]
    if stem in tensors and tensors[stem].shape[1] != channels:
        # A grey image then has the effect that it would have as RGB.
        tensors[stem] = tensors[stem].sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels
    if VIT_POSITIONS in tensors and VIT_POSITIONS in own:
        resize = torchvision.models.vision_transformer.interpolate_embeddings
        tensors.update(resize(model.image_size, model.patch_size, tensors))
