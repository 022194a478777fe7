"""The models of torchvision and timm, adapted to the data's channels, image size and classes.

Both libraries are imported on use, as each takes as long to import as torch.
"""

import errno
import http.client
import importlib
import inspect
import logging
import os
import re
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

import torch
from torch import Tensor, nn

from framework.config.fields import choice_hint
from framework.config.schema import CALLABLE, PRETRAINED_ARGS, TIMM, ModelConfig
from framework.data.preprocessing import InputFormat
from framework.host.errors import SettingError, suggestion
from framework.host.files import local_path
from framework.models.weights import (
    BackboneShapeError,
    UnsupportedWeightsError,
    WeightsFile,
    load_weights,
    read_weights,
)

log = logging.getLogger("crosstrain")

# On images up to this size, a stem made for ImageNet throws away too much.
_SMALL_IMAGE_SIDE = 64
_IMAGENET_CLASSES = 1000
_VIT_POSITIONS = "encoder.pos_embedding"
# timm adds these arguments only when it loads the weights itself, which it does not in a resume or export.
_TIMM_PRETRAINED_ARGS = {"fbnetc_100": {"bn_eps": 1e-3}}

# By name, as huggingface_hub has used three HTTP libraries, and none of them need be installed.
_NETWORK_ERRORS = {
    *("ConnectionError", "TimeoutError", "SSLError", "gaierror", "URLError", "HTTPException"),
    *("TransportError", "Timeout", "ChunkedEncodingError"),
}
_DISK_ERRORS = {errno.EACCES, errno.EEXIST, errno.ENOSPC, errno.ENOTDIR, errno.EROFS, errno.EDQUOT}


def input_format(settings: ModelConfig) -> InputFormat | None:
    """The preprocessing that pretrained weights expect, or None if there are none. Nothing is downloaded."""
    if not settings.is_pretrained:
        return None
    if settings.name.startswith(TIMM):
        config = _timm_config(settings)
        mean, std = (tuple(map(float, (*one, *one, *one)[:3])) for one in (config.mean, config.std))
        size, share = config.input_size[1:], min(1.0, config.crop_pct)
        return InputFormat(size, mean, std, share, config.interpolation, config.crop_mode)
    steps = _torchvision_weights(settings).transforms()
    side, share = steps.crop_size[0], min(1.0, steps.crop_size[0] / steps.resize_size[0])
    return InputFormat((side, side), tuple(steps.mean), tuple(steps.std), share, steps.interpolation.value)


# torchvision


def torchvision_name(settings: ModelConfig) -> str:
    """The model's name as torchvision spells it. Raise with a hint if it has no such model."""
    import torchvision

    names = torchvision.models.list_models(torchvision.models)
    if settings.name.lower() not in names:
        choices = f"Give mlp, convnet, a torchvision classifier such as resnet18, timm/NAME, or {CALLABLE}."
        hint = suggestion(settings.name, [*ModelConfig.built_in_args, *names]) or choices
        if "." in settings.name:
            hint = f"For a model of timm, write timm/{settings.name.rpartition('/')[2]}."
        raise SettingError("model.name", f"can't be {settings.name}. {hint}")
    return settings.name.lower()


def torchvision_model(settings: ModelConfig, outputs: int, images: Tensor, fresh: bool) -> nn.Module:
    """Build a torchvision classifier for `images`, and if `fresh`, load its weights."""
    import torchvision

    name, (_, channels, height, width) = torchvision_name(settings), images.shape
    native_size = expected.size if (expected := input_format(settings)) else None
    data_args: dict[str, Any] = {}
    if name.startswith("vit_"):
        data_args = {"image_size": height}
    if name in ("googlenet", "inception_v3"):
        # With auxiliary heads they return a tuple. Their published weights expect another normalisation.
        data_args = {"aux_logits": False, "init_weights": True, "transform_input": settings.is_pretrained}
    build = partial(torchvision.models.get_model, name, **(data_args | _library_args(settings, outputs)))
    try:
        model: nn.Module = build()
    except (TypeError, ValueError, AssertionError) as error:
        if not settings.args:
            raise _image_size_error(settings, images, native_size, error) from None
        raise SettingError("model.args", f"does not fit {name}: {error}. See torchvision's docs.") from None
    if fresh:
        _reject_unused_args(model, settings, build)
    is_small = max(height, width) <= _SMALL_IMAGE_SIDE
    stem = _adapt_stem(model, channels, small=is_small and not settings.is_pretrained)
    _check_forward(model, settings, images, native_size)
    if fresh and (settings.weights or settings.is_pretrained):
        _load_torchvision(model, settings, stem)
    return model


def _torchvision_weights(settings: ModelConfig) -> Any:
    import torchvision

    offered = torchvision.models.get_model_weights(torchvision_name(settings)).__members__
    wanted = settings.pretrained if isinstance(settings.pretrained, str) else "DEFAULT"
    # torchvision's docs write ResNet50_Weights.DEFAULT.
    wanted = wanted.rpartition("_Weights.")[2].upper()
    if wanted not in offered:
        hint = choice_hint(wanted, list(offered))
        if Path(wanted).suffix:
            hint = "A file goes in model.weights, with model.pretrained: true."
        raise SettingError("model.pretrained", f"can't be {settings.pretrained} for {settings.name}. {hint}")
    return offered[wanted]


def _adapt_stem(model: nn.Module, channels: int, small: bool) -> str:
    """Fit the first convolution to the channels, and to `small` images. Return the name of its weight."""
    layers = [(path, layer) for path, layer in model.named_modules() if not any(layer.children())]
    position = next(index for index, (_, layer) in enumerate(layers) if isinstance(layer, nn.Conv2d))
    path, first = layers[position]
    assert isinstance(first, nn.Conv2d)
    # A patch embedding (stride equals kernel size) stays, as it sets the shape of all that follows it.
    shrink = small and first.stride != (1, 1) and first.stride != first.kernel_size
    if shrink or channels != first.in_channels:
        kernel: Any = first.kernel_size, first.stride, first.padding
        size, stride, padding = (3, 1, 1) if shrink else kernel
        stem = nn.Conv2d(channels, first.out_channels, size, stride, padding, bias=first.bias is not None)
        nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
        model.set_submodule(path, stem)
    if shrink:
        # Remove the pool that follows the first convolution, its normalisation and its activation.
        for name, layer in layers[position + 1 : position + 4]:
            if isinstance(layer, nn.MaxPool2d):
                model.set_submodule(name, nn.Identity())
    return f"{path}.weight"


def _load_torchvision(model: nn.Module, settings: ModelConfig, stem: str) -> None:
    file = settings.weights
    stored = read_weights(local_path(file)) if file else _download_torchvision(settings)
    if settings.is_pretrained:
        _adapt_tensors(stored.tensors, model, stem)
    skipped = load_weights(model, settings, stored)
    shapes = (getattr(stored.tensors.get(name), "shape", ()) for name in skipped.reshaped)
    if settings.pretrained is None and (_IMAGENET_CLASSES,) in shapes:
        effect = "the model then keeps its own stem, size and normalisation"
        log.warning("If model.weights holds torchvision's weights, set model.pretrained: true: %s.", effect)


def _download_torchvision(settings: ModelConfig) -> WeightsFile:
    """Download into torchvision's cache, but not with its loader, which would run any code in the file."""
    url = _torchvision_weights(settings).url
    path = local_path(torch.hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]
    if not path.exists():
        log.warning("Downloading %s to %s", url, path.parent)
        digest = torch.hub.HASH_REGEX.search(path.name)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, os.fspath(path), digest and digest[1], sys.stderr.isatty())
        except (OSError, RuntimeError, http.client.HTTPException) as error:
            raise _download_error(settings, url, error) from None
    try:
        return read_weights(path)
    except SettingError as error:
        hint = "Delete it, and it is downloaded again."
        if isinstance(error, UnsupportedWeightsError):
            hint = "Name newer weights here, or take the model from timm."
        raise SettingError("model.pretrained", f"{error.problem.rpartition('. ')[0]}. {hint}") from None


def _adapt_tensors(tensors: dict[str, Any], model: nn.Module, stem: str) -> None:
    """Adapt torchvision's published weights, in place, to this model's names, channels and image size."""
    import torchvision

    own = model.state_dict()
    for name in list(tensors):
        # DenseNet's files date from when a layer could be named norm.1.
        renamed = re.sub(r"(denselayer\d+\.[a-z]+)\.(\d)\.", r"\1\2.", name)
        tensors[renamed] = tensors.pop(name)
    channels = own[stem].shape[1]
    if stem in tensors and tensors[stem].shape[1] != channels:
        # A grey image then has the effect that it would have as RGB.
        tensors[stem] = tensors[stem].sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels
    if _VIT_POSITIONS in tensors and _VIT_POSITIONS in own:
        resize = torchvision.models.vision_transformer.interpolate_embeddings
        tensors.update(resize(model.image_size, model.patch_size, tensors))


# timm


def timm_model(settings: ModelConfig, outputs: int, images: Tensor, fresh: bool) -> nn.Module:
    """Build a timm model for `images`, and if `fresh`, load its weights."""
    config, (_, channels, *size) = _timm_config(settings), images.shape
    native_size = config.input_size[1:]
    data_args: dict[str, Any] = {"in_chans": channels}
    if config.fixed_input_size and tuple(size) != native_size:
        data_args["img_size"] = tuple(size)
    if settings.is_pretrained:
        data_args |= _TIMM_PRETRAINED_ARGS.get(settings.name.removeprefix(TIMM).partition(".")[0], {})
    args = data_args | _library_args(settings, outputs)

    def create(**overrides: Any) -> nn.Module:
        model: nn.Module = _timm().create_model(settings.name.removeprefix(TIMM), **(args | overrides))
        # Or the model would keep the loaded file in memory.
        getattr(model, "pretrained_cfg", {}).pop("state_dict", None)
        return model

    # With random weights first, so that a wrong argument or size does not cost a download.
    try:
        model = create(pretrained=False)
    except (TypeError, ValueError, AssertionError, RuntimeError, KeyError) as error:
        if not settings.args:
            raise _image_size_error(settings, images, native_size, error) from None
        problem = f"does not fit {settings.name}: {_brief(error)}"
        raise SettingError("model.args", f"{problem}. See timm's docs.") from None
    if fresh:
        _reject_unused_args(model, settings, partial(create, pretrained=False))
    _check_forward(model, settings, images, native_size)
    if fresh and settings.weights:
        return _load_timm(model, settings, create)
    return _download_timm(settings, create) if fresh and settings.is_pretrained else model


def _download_timm(settings: ModelConfig, create: Callable[..., nn.Module]) -> nn.Module:
    try:
        return create(pretrained=True)
    except Exception as error:  # huggingface_hub has changed its HTTP library, and so its errors
        if "loading state_dict" in str(error):
            problem = f"is {settings.name}, whose weights don't fit it as it is set ({_brief(error)})"
            raise SettingError("model.name", f"{problem}. Remove model.args and data.image_size.") from None
        if "pip install huggingface_hub" in str(error):
            raise _hub_client_error(settings) from None
        config = _timm_config(settings)
        repository = config.hf_hub_id and f"https://huggingface.co/{config.hf_hub_id}"
        raise _download_error(settings, repository or config.url or config.file, error) from None


def _load_timm(model: nn.Module, settings: ModelConfig, create: Callable[..., nn.Module]) -> nn.Module:
    stored = read_weights(local_path(settings.weights or ""))
    try:
        load_weights(model, settings, stored)
    except BackboneShapeError:
        if settings.is_pretrained:
            # timm knows how to adapt a stem to other channels, and a transformer's positions to another size.
            with suppress(RuntimeError, ValueError, AssertionError, KeyError):
                return create(pretrained=True, pretrained_cfg_overlay={"state_dict": dict(stored.tensors)})
        raise
    return model


def _timm_config(settings: ModelConfig) -> Any:
    """timm's PretrainedCfg for the model's name. Raise with a hint if it has no such model or tag."""
    timm, name = _timm(), settings.name.removeprefix(TIMM)
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        hint = suggestion(architecture, timm.list_models(), TIMM) or "timm.list_models() gives the names."
        raise SettingError("model.name", f"can't be {settings.name}. {hint}")
    try:
        config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tagged = timm.list_pretrained(f"{architecture}.*")
        hint = suggestion(name, tagged, TIMM) or f"Choose from: {', '.join(tagged or [architecture])}."
        raise SettingError("model.name", f"can't be {settings.name}: timm has no such tag. {hint}") from None
    if settings.is_pretrained and not (config.has_weights or settings.weights):
        hint = "Set model.pretrained: false, or take another model."
        raise SettingError("model.name", f"is {settings.name}, which has no published weights. {hint}")
    return config


def _timm() -> Any:
    try:
        return importlib.import_module("timm")
    except ImportError as error:
        problem = f"names a model of timm, which can't be imported ({error})"
        raise SettingError("model.name", f"{problem}. Run: pip install timm") from None


def _hub_client_error(settings: ModelConfig) -> SettingError:
    """Find the real cause. timm says "not installed" for any failed import, as of a name that was dropped."""
    try:
        hub = importlib.import_module("huggingface_hub")
    except ImportError as error:
        cause = f"huggingface_hub can't be imported ({_brief(error)})"
    else:
        cause = f"timm {_timm().__version__} can't use huggingface_hub {hub.__version__}"
    problem = f"is {settings.name}, whose weights are on the Hub, but {cause}"
    return SettingError("model.name", f"{problem}. Run: pip install --upgrade timm huggingface_hub")


# Checks and errors for both libraries


def _library_args(settings: ModelConfig, outputs: int) -> dict[str, Any]:
    given = {name: value for name, value in settings.args.items() if name not in PRETRAINED_ARGS}
    return {**given, "num_classes": outputs}


def _check_forward(
    model: nn.Module, settings: ModelConfig, images: Tensor, native_size: tuple[int, int] | None
) -> None:
    """Run one forward pass, to refuse images of a size that the model can't take."""
    try:
        with torch.no_grad():
            model.eval()(images)
    except (RuntimeError, AssertionError, ValueError, IndexError) as error:
        raise _image_size_error(settings, images, native_size, error) from None
    model.train()


def _reject_unused_args(model: nn.Module, settings: ModelConfig, build: Callable[..., nn.Module]) -> None:
    """Refuse `model.args` that the builder accepts but ignores.

    Each is tried with a value that fails on any use. It is ignored if the model builds without keeping it.
    """
    parameters = inspect.signature(type(model)).parameters.values()
    known = [one.name for one in parameters if one.default is not one.empty]
    for name in sorted(settings.args.keys() - {*known, *PRETRAINED_ARGS, "num_classes"}):
        args = {name: _UnusableValue()}
        value, trial = weakref.ref(args[name]), None
        with suppress(Exception), torch.device("meta"), torch.random.fork_rng([]):
            trial = build(**args)
        del args
        if trial is not None and value() is None:
            hint = suggestion(name, known) or f"It takes: {', '.join(known)}."
            raise SettingError(f"model.args.{name}", f"has no effect on {settings.name}. {hint}")


class _UnusableValue:
    def __bool__(self) -> bool:
        raise TypeError

    def __eq__(self, other: object) -> bool:
        raise TypeError


def _image_size_error(
    settings: ModelConfig, images: Tensor, native_size: tuple[int, int] | None, error: Exception
) -> SettingError:
    problem = f"can't take images of {images.shape[2]} x {images.shape[3]} pixels ({_brief(error)})"
    hint = "Try resnet18 or convnet, or a larger data.image_size."
    if native_size:
        hint = f"Give it RGB images of its own size, as with data.image_size: {list(native_size)}."
    return SettingError("model.name", f"is {settings.name}, which {problem}. {hint}")


def _download_error(settings: ModelConfig, place: str, error: BaseException) -> SettingError:
    # huggingface_hub wraps every cause in the same advice.
    cause = error.__cause__ or error
    if fix := _download_hint(cause) or _download_hint(error):
        outcome, fix = f"downloaded ({_brief(cause)})", f"{fix}, or fetch"
    else:
        outcome, fix = f"loaded ({type(cause).__name__}: {_brief(cause)})", "Fetch"
    problem = f"needs the weights at {place}, which could not be {outcome}"
    hint = f"{fix} the file elsewhere and name it in model.weights."
    hint += " To train from random weights, set model.pretrained: false."
    return SettingError("model.name", f"is {settings.name}, and {problem}. {hint}")


def _download_hint(error: BaseException) -> str | None:
    """How to fix a failed download, or None if the error is not about the download itself."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if "OfflineModeIsEnabled" in kinds:
        return "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE"
    status = error.code if isinstance(error, HTTPError) else None
    if status := status or getattr(getattr(error, "response", None), "status_code", None):
        if status in (401, 403, 407):
            return "Check that you may read it (for the Hub, set HF_TOKEN) and that no proxy forbids it"
        return "Try again later" if status == 429 or status >= 500 else "Check that the address still holds"
    # A file that arrives cut short, or as a proxy's login page, has another hash.
    if kinds & _NETWORK_ERRORS or "invalid hash" in str(error):
        return "Check the network and try again"
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return "Point HF_HOME (for the Hub) or TORCH_HOME at a writable folder with room"
    return None


def _brief(error: BaseException) -> str:
    """The start of an error's message, on one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines[:2])[:200].rstrip(".") or type(error).__name__
