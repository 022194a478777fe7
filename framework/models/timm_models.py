"""timm's models, by the name timm/NAME. timm itself replaces the head, and adapts channels and size."""

import importlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from framework.config.model_schema import TIMM, Model
from framework.data.preprocessing import InputFormat
from framework.host.errors import SettingError, suggestion
from framework.host.files import local_path
from framework.models import fitting
from framework.models.weights import RESHAPED, load_stored, read_weights, tell_left_out

# timm builds these otherwise when it loads their weights itself, as it does not for a resume or an export.
SET_BY_A_DOWNLOAD = {"fbnetc_100": {"bn_eps": 1e-3}}


def input_format(settings: Model) -> InputFormat:
    card = _card(settings)
    mean, std = (tuple(map(float, (*values, *values, *values)[:3])) for values in (card.mean, card.std))
    return InputFormat(_size(card), mean, std, min(1.0, card.crop_pct), card.interpolation, card.crop_mode)


def timm_model(settings: Model, outputs: int, images: Tensor, fresh: bool) -> nn.Module:
    card, (_, channels, *size) = _card(settings), images.shape
    fitted: dict[str, Any] = (
        {"img_size": tuple(size)} if card.fixed_input_size and tuple(size) != _size(card) else {}
    )
    if settings.is_pretrained:
        fitted |= SET_BY_A_DOWNLOAD.get(settings.name.removeprefix(TIMM).partition(".")[0], {})
    args = {"in_chans": channels, **fitted, **fitting.library_args(settings, outputs)}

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
            raise fitting.unfit_images(settings, images, _size(card), error) from None
        problem = f"does not fit {settings.name}: {fitting.gist(error)}"
        raise SettingError("model.args", f"{problem}. See timm's docs.") from None
    if fresh:
        fitting.refuse_unused_args(model, settings, partial(create, pretrained=False))
    fitting.try_on(model, settings, images, _size(card))
    if fresh and settings.weights:
        return _from_file(model, settings, create)
    return _downloaded(settings, create) if fresh and settings.is_pretrained else model


def _downloaded(settings: Model, create: Callable[..., nn.Module]) -> nn.Module:
    try:
        return create(pretrained=True)
    except Exception as error:  # the hub's client has changed its HTTP library, and with that its errors
        if "loading state_dict" in str(error):
            problem = f"is {settings.name}, whose weights don't fit it as it is set ({fitting.gist(error)})"
            raise SettingError("model.name", f"{problem}. Remove model.args and data.image_size.") from None
        if "pip install huggingface_hub" in str(error):
            raise _no_hub_client(settings) from None
        card = _card(settings)
        repository = card.hf_hub_id and f"https://huggingface.co/{card.hf_hub_id}"
        raise fitting.failed_download(settings, repository or card.url or card.file, error) from None


def _no_hub_client(settings: Model) -> SettingError:
    """timm says "not installed" whenever its import fails, as when a later client has dropped a name."""
    try:
        hub = importlib.import_module("huggingface_hub")
    except ImportError as error:
        cause = f"huggingface_hub can't be imported ({fitting.gist(error)})"
    else:
        cause = f"timm {_timm().__version__} can't use huggingface_hub {hub.__version__}"
    cure = "Run: pip install --upgrade timm huggingface_hub"
    return SettingError(
        "model.name", f"is {settings.name}, whose weights are on the Hub, but {cause}. {cure}"
    )


def _from_file(model: nn.Module, settings: Model, create: Callable[..., nn.Module]) -> nn.Module:
    stored = read_weights(local_path(settings.weights or ""))
    left_out = load_stored(model, stored)
    if not settings.is_pretrained:
        fitting.require_backbone(model, settings, left_out)
    if not (settings.is_pretrained and (names := fitting.lacking(model, settings, left_out))):
        tell_left_out(model, left_out)
        return model
    if set(names) <= set(left_out[RESHAPED]):
        # timm knows how to adapt a stem to other channels, and a transformer's positions to another size.
        with suppress(RuntimeError, ValueError, AssertionError, KeyError):
            return create(pretrained=True, pretrained_cfg_overlay={"state_dict": dict(stored.tensors)})
    raise fitting.not_this_backbone(settings, names)


def _card(settings: Model) -> Any:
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
