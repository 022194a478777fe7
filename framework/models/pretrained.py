"""The models of torchvision and timm, adapted to the data's channels, size and classes.

Both libraries are imported on use, as each takes seconds.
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
from collections.abc import Callable, Mapping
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
    CURE,
    RESHAPED,
    WeightsFile,
    backbone_of,
    load_stored,
    read_weights,
    tell_left_out,
)

log = logging.getLogger("crosstrain")

# By name, as the hub's client has used three HTTP libraries, and none of them need be installed.
_NETWORK_ERRORS = {
    *("ConnectionError", "TimeoutError", "SSLError", "gaierror", "URLError", "HTTPException"),
    *("TransportError", "Timeout", "ChunkedEncodingError"),
}
_DISK_ERRORS = {errno.EACCES, errno.EEXIST, errno.ENOSPC, errno.ENOTDIR, errno.EROFS, errno.EDQUOT}

# Up to this side, a stem made for ImageNet throws away too much of the image.
SMALL_SIDE = 64
IMAGENET_CLASSES = 1000
VIT_POSITIONS = "encoder.pos_embedding"

# timm builds these otherwise when it loads their weights itself, as it does not for a resume or an export.
SET_BY_A_DOWNLOAD = {"fbnetc_100": {"bn_eps": 1e-3}}


def library_args(settings: ModelConfig, outputs: int) -> dict[str, Any]:
    given = {name: value for name, value in settings.args.items() if name not in PRETRAINED_ARGS}
    return {**given, "num_classes": outputs}


def try_on(model: nn.Module, settings: ModelConfig, images: Tensor, own_size: tuple[int, int] | None) -> None:
    try:
        with torch.no_grad():
            model.eval()(images)
    except (RuntimeError, AssertionError, ValueError, IndexError) as error:
        raise unfit_images(settings, images, own_size, error) from None
    model.train()


def unfit_images(
    settings: ModelConfig, images: Tensor, own_size: tuple[int, int] | None, error: Exception
) -> SettingError:
    problem = f"can't take images of {images.shape[2]} x {images.shape[3]} pixels ({gist(error)})"
    cure = "Try resnet18 or convnet, or a larger data.image_size."
    if own_size:
        cure = f"Give it RGB images of its own size, as with data.image_size: {list(own_size)}."
    return SettingError("model.name", f"is {settings.name}, which {problem}. {cure}")


def lacking(model: nn.Module, settings: ModelConfig, left_out: Mapping[str, list[str]]) -> list[str]:
    """The backbone's parameters that a file did not give."""
    names = {name for some in left_out.values() for name in some}
    # Whatever model.head says is to be trained, it is the output layer that may be new.
    return [name for name in backbone_of(model, settings.model_copy(update={"head": None})) if name in names]


def require_backbone(model: nn.Module, settings: ModelConfig, left_out: Mapping[str, list[str]]) -> None:
    """For a model that is not pretrained. It would otherwise train from nearly random weights."""
    if settings.partial_weights:
        return
    absent = {name for some in left_out.values() for name in some}
    every = [name for name, _ in model.named_parameters()]
    names = [name for name in every if name in absent]
    try:
        names = [name for name in backbone_of(model, settings) if name in absent] if names else []
    except SettingError:
        # Where the head can't be told, it is any one child that is a small part of the model.
        is_head = len({name.partition(".")[0] for name in names}) == 1 and 2 * len(names) <= len(every)
        if is_head and not settings.head:
            return
    if names:
        raise not_this_backbone(settings, names)


class _Unusable:
    def __bool__(self) -> bool:
        raise TypeError

    def __eq__(self, other: object) -> bool:
        raise TypeError

    __hash__ = None  # type: ignore[assignment]


def refuse_unused_args(model: nn.Module, settings: ModelConfig, build: Callable[..., nn.Module]) -> None:
    """Some builders take any keyword. One is unused if a value that nothing can take is dropped untouched."""
    known = [
        one.name for one in inspect.signature(type(model)).parameters.values() if one.default is not one.empty
    ]
    for name in sorted(settings.args.keys() - {*known, *PRETRAINED_ARGS, "num_classes"}):
        args = {name: _Unusable()}
        value, trial = weakref.ref(args[name]), None
        with suppress(Exception), torch.device("meta"), torch.random.fork_rng([]):
            trial = build(**args)
        del args
        if trial is not None and value() is None:
            hint = suggestion(name, known) or f"It takes: {', '.join(known)}."
            raise SettingError(f"model.args.{name}", f"has no effect on {settings.name}. {hint}")


def not_this_backbone(settings: ModelConfig, names: list[str]) -> SettingError:
    problem = f"{len(names)} of the backbone's tensors, such as {names[0]}, are missing or of another shape"
    if not settings.weights:
        return SettingError("model.args", f"does not fit the published weights: {problem}. Remove it.")
    cure = "Check model.name, model.args and data.image_size."
    if settings.is_pretrained:
        cure += " To load what fits, set model.pretrained: false and model.partial_weights: true."
    else:
        cure += " For published weights, set model.pretrained: true." * (":" not in settings.name)
        cure += " To load what fits, set model.partial_weights: true."
    return SettingError("model.weights", f"names {settings.weights}, in which {problem}. {cure}")


def failed_download(settings: ModelConfig, place: str, error: BaseException) -> SettingError:
    # The hub's client puts the same advice around every cause.
    cause = error.__cause__ or error
    if remedy := _cure_for_download(cause) or _cure_for_download(error):
        outcome, remedy = f"downloaded ({gist(cause)})", f"{remedy}, or fetch"
    else:
        outcome, remedy = f"loaded ({type(cause).__name__}: {gist(cause)})", "Fetch"
    problem = f"needs the weights at {place}, which could not be {outcome}"
    cure = (
        f"{remedy} the file elsewhere and name it in model.weights. "
        "To train from random weights, set model.pretrained: false."
    )
    return SettingError("model.name", f"is {settings.name}, and {problem}. {cure}")


def _cure_for_download(error: BaseException) -> str | None:
    """None if nothing shows that the download itself is at fault."""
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


def gist(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines[:2])[:200].rstrip(".") or type(error).__name__


def known_name(settings: ModelConfig) -> str:
    import torchvision

    names = torchvision.models.list_models(torchvision.models)
    if settings.name.lower() not in names:
        choices = f"Give mlp, convnet, a torchvision classifier such as resnet18, timm/NAME, or {CALLABLE}."
        hint = suggestion(settings.name, [*ModelConfig.built_in_args, *names]) or choices
        if "." in settings.name:
            hint = f"For a model of timm, write timm/{settings.name.rpartition('/')[2]}."
        raise SettingError("model.name", f"can't be {settings.name}. {hint}")
    return settings.name.lower()


def torchvision_input_format(settings: ModelConfig) -> InputFormat:
    steps = _published(settings).transforms()
    side, share = steps.crop_size[0], min(1.0, steps.crop_size[0] / steps.resize_size[0])
    return InputFormat((side, side), tuple(steps.mean), tuple(steps.std), share, steps.interpolation.value)


def _published(settings: ModelConfig) -> Any:
    import torchvision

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


def torchvision_model(settings: ModelConfig, outputs: int, images: Tensor, fresh: bool) -> nn.Module:
    import torchvision

    name, (_, channels, height, width) = known_name(settings), images.shape
    own_size = torchvision_input_format(settings).size if settings.is_pretrained else None
    fitted: dict[str, Any] = {}
    if name.startswith("vit_"):
        fitted = {"image_size": height}
    if name in ("googlenet", "inception_v3"):
        # With their extra heads they return a tuple. Their published weights come from another normalisation.
        fitted = {"aux_logits": False, "init_weights": True, "transform_input": settings.is_pretrained}
    build = partial(torchvision.models.get_model, name, **(fitted | library_args(settings, outputs)))
    try:
        model: nn.Module = build()
    except (TypeError, ValueError, AssertionError) as error:
        if not settings.args:
            raise unfit_images(settings, images, own_size, error) from None
        raise SettingError("model.args", f"does not fit {name}: {error}. See torchvision's docs.") from None
    if fresh:
        refuse_unused_args(model, settings, build)
    stem = _fit_stem(model, channels, small=max(height, width) <= SMALL_SIDE and not settings.is_pretrained)
    try_on(model, settings, images, own_size)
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


def _load(model: nn.Module, settings: ModelConfig, stem: str) -> None:
    stored = (
        read_weights(local_path(settings.weights)) if settings.weights else _download_torchvision(settings)
    )
    if settings.is_pretrained:
        _adapt(stored.tensors, model, stem)
    left_out = load_stored(model, stored)
    if settings.is_pretrained and (names := lacking(model, settings, left_out)):
        raise not_this_backbone(settings, names)
    if not settings.is_pretrained:
        require_backbone(model, settings, left_out)
    if settings.weights:
        tell_left_out(model, left_out)
    replaced = (getattr(stored.tensors.get(name), "shape", ()) for name in left_out[RESHAPED])
    if settings.pretrained is None and (IMAGENET_CLASSES,) in replaced:
        effect = "the model then keeps its own stem, size and normalisation"
        log.warning("If model.weights holds torchvision's weights, set model.pretrained: true: %s.", effect)


def _download_torchvision(settings: ModelConfig) -> WeightsFile:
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
            raise failed_download(settings, url, error) from None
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
    if VIT_POSITIONS in tensors and VIT_POSITIONS in own:
        resize = torchvision.models.vision_transformer.interpolate_embeddings
        tensors.update(resize(model.image_size, model.patch_size, tensors))


def timm_input_format(settings: ModelConfig) -> InputFormat:
    card = _card(settings)
    mean, std = (tuple(map(float, (*values, *values, *values)[:3])) for values in (card.mean, card.std))
    return InputFormat(_size(card), mean, std, min(1.0, card.crop_pct), card.interpolation, card.crop_mode)


def timm_model(settings: ModelConfig, outputs: int, images: Tensor, fresh: bool) -> nn.Module:
    card, (_, channels, *size) = _card(settings), images.shape
    fitted: dict[str, Any] = (
        {"img_size": tuple(size)} if card.fixed_input_size and tuple(size) != _size(card) else {}
    )
    if settings.is_pretrained:
        fitted |= SET_BY_A_DOWNLOAD.get(settings.name.removeprefix(TIMM).partition(".")[0], {})
    args = {"in_chans": channels, **fitted, **library_args(settings, outputs)}

    def create(**how: Any) -> nn.Module:
        model: nn.Module = _timm().create_model(settings.name.removeprefix(TIMM), **(args | how))
        # A loaded file would stay in memory with it.
        getattr(model, "pretrained_cfg", {}).pop("state_dict", None)
        return model

    # With random weights first, so that a wrong argument or size does not cost a download.
    try:
        model = create(pretrained=False)
    except (TypeError, ValueError, AssertionError, RuntimeError, KeyError) as error:
        if not settings.args:
            raise unfit_images(settings, images, _size(card), error) from None
        problem = f"does not fit {settings.name}: {gist(error)}"
        raise SettingError("model.args", f"{problem}. See timm's docs.") from None
    if fresh:
        refuse_unused_args(model, settings, partial(create, pretrained=False))
    try_on(model, settings, images, _size(card))
    if fresh and settings.weights:
        return _from_file(model, settings, create)
    return _download_timm(settings, create) if fresh and settings.is_pretrained else model


def _download_timm(settings: ModelConfig, create: Callable[..., nn.Module]) -> nn.Module:
    try:
        return create(pretrained=True)
    except Exception as error:  # the hub's client has changed its HTTP library, and with that its errors
        if "loading state_dict" in str(error):
            problem = f"is {settings.name}, whose weights don't fit it as it is set ({gist(error)})"
            raise SettingError("model.name", f"{problem}. Remove model.args and data.image_size.") from None
        if "pip install huggingface_hub" in str(error):
            raise _no_hub_client(settings) from None
        card = _card(settings)
        repository = card.hf_hub_id and f"https://huggingface.co/{card.hf_hub_id}"
        raise failed_download(settings, repository or card.url or card.file, error) from None


def _no_hub_client(settings: ModelConfig) -> SettingError:
    """timm says "not installed" whenever its import fails, as when a later client has dropped a name."""
    try:
        hub = importlib.import_module("huggingface_hub")
    except ImportError as error:
        cause = f"huggingface_hub can't be imported ({gist(error)})"
    else:
        cause = f"timm {_timm().__version__} can't use huggingface_hub {hub.__version__}"
    cure = "Run: pip install --upgrade timm huggingface_hub"
    return SettingError(
        "model.name", f"is {settings.name}, whose weights are on the Hub, but {cause}. {cure}"
    )


def _from_file(model: nn.Module, settings: ModelConfig, create: Callable[..., nn.Module]) -> nn.Module:
    stored = read_weights(local_path(settings.weights or ""))
    left_out = load_stored(model, stored)
    if not settings.is_pretrained:
        require_backbone(model, settings, left_out)
    if not (settings.is_pretrained and (names := lacking(model, settings, left_out))):
        tell_left_out(model, left_out)
        return model
    if set(names) <= set(left_out[RESHAPED]):
        # timm knows how to adapt a stem to other channels, and a transformer's positions to another size.
        with suppress(RuntimeError, ValueError, AssertionError, KeyError):
            return create(pretrained=True, pretrained_cfg_overlay={"state_dict": dict(stored.tensors)})
    raise not_this_backbone(settings, names)


def _card(settings: ModelConfig) -> Any:
    """What timm knows of a name's weights."""
    timm, name = _timm(), settings.name.removeprefix(TIMM)
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        hint = suggestion(architecture, timm.list_models(), TIMM) or "timm.list_models() gives the names."
        raise SettingError("model.name", f"can't be {settings.name}. {hint}")
    try:
        card = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tagged = timm.list_pretrained(f"{architecture}.*")
        hint = suggestion(name, tagged, TIMM) or f"Choose from: {', '.join(tagged or [architecture])}."
        raise SettingError("model.name", f"can't be {settings.name}: timm has no such tag. {hint}") from None
    if settings.is_pretrained and not (card.has_weights or settings.weights):
        cure = "Set model.pretrained: false, or take another model."
        raise SettingError("model.name", f"is {settings.name}, which has no published weights. {cure}")
    return card


def _size(card: Any) -> tuple[int, int]:
    return card.input_size[1], card.input_size[2]


def _timm() -> Any:
    try:
        return importlib.import_module("timm")
    except ImportError as error:
        problem = f"names a model of timm, which can't be imported ({error})"
        raise SettingError("model.name", f"{problem}. Run: pip install timm") from None


def input_format(settings: ModelConfig) -> InputFormat | None:
    """None for a model that is not pretrained. Nothing is downloaded."""
    if not settings.is_pretrained:
        return None
    # On use: importing either library takes as long as importing torch.
    if settings.name.startswith(TIMM):
        return timm_input_format(settings)

    return torchvision_input_format(settings)
