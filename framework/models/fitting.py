"""What the models of torchvision and timm share: a trial on the data, and the words for what goes wrong."""

import errno
import inspect
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.error import HTTPError

import torch
from torch import Tensor, nn

from framework.config.model_schema import PRETRAINED_ARGS, Model
from framework.host.errors import SettingError, suggestion
from framework.models.backbone import backbone_of

# By name, as the hub's client has used three HTTP libraries, and none of them need be installed.
_NETWORK_ERRORS = {
    *("ConnectionError", "TimeoutError", "SSLError", "gaierror", "URLError", "HTTPException"),
    *("TransportError", "Timeout", "ChunkedEncodingError"),
}
_DISK_ERRORS = {errno.EACCES, errno.EEXIST, errno.ENOSPC, errno.ENOTDIR, errno.EROFS, errno.EDQUOT}


def library_args(settings: Model, outputs: int) -> dict[str, Any]:
    given = {name: value for name, value in settings.args.items() if name not in PRETRAINED_ARGS}
    return {**given, "num_classes": outputs}


def try_on(model: nn.Module, settings: Model, images: Tensor, own_size: tuple[int, int] | None) -> None:
    try:
        with torch.no_grad():
            model.eval()(images)
    except (RuntimeError, AssertionError, ValueError, IndexError) as error:
        raise unfit_images(settings, images, own_size, error) from None
    model.train()


def unfit_images(
    settings: Model, images: Tensor, own_size: tuple[int, int] | None, error: Exception
) -> SettingError:
    problem = f"can't take images of {images.shape[2]} x {images.shape[3]} pixels ({gist(error)})"
    cure = "Try resnet18 or convnet, or a larger data.image_size."
    if own_size:
        cure = f"Give it RGB images of its own size, as with data.image_size: {list(own_size)}."
    return SettingError("model.name", f"is {settings.name}, which {problem}. {cure}")


def lacking(model: nn.Module, settings: Model, left_out: Mapping[str, list[str]]) -> list[str]:
    """The backbone's parameters that a file did not give."""
    names = {name for some in left_out.values() for name in some}
    # Whatever model.head says is to be trained, it is the output layer that may be new.
    return [name for name in backbone_of(model, settings.model_copy(update={"head": None})) if name in names]


def require_backbone(model: nn.Module, settings: Model, left_out: Mapping[str, list[str]]) -> None:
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


def refuse_unused_args(model: nn.Module, settings: Model, build: Callable[..., nn.Module]) -> None:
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


def not_this_backbone(settings: Model, names: list[str]) -> SettingError:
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


def failed_download(settings: Model, place: str, error: BaseException) -> SettingError:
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
