"""Fine-tuning: loading `model.weights`, telling a model's head from its backbone, and freezing layers."""

import importlib
import json
import logging
import pickle
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

from framework.config.schema import ModelConfig
from framework.host.errors import SettingError, suggestion
from framework.host.files import retry_if_locked, why_unreadable

log = logging.getLogger("crosstrain")

# The buffers in which a built-in regression model keeps the scale of its targets.
MEAN, STD = "target_mean", "target_std"

# Under run.checkpoint_weights=trainable, a checkpoint holds such a text in place of a frozen tensor.
_STAND_IN = re.compile(r"as built: (\[(?:[1-9]\d{0,8}(?:, [1-9]\d{0,8})*)\]) \w+")

_SETTING = "model.weights"
# Where a checkpoint may keep its state dict.
_STATE_DICT_KEYS = ("model", "state_dict", "model_state_dict")
# What DataParallel, DDP and torch.compile add to a name.
_WRAPPERS = ("module", "_orig_mod")
_RESAVE_HINT = "Where it was made, save the tensors alone: torch.save(model.state_dict(), path)."
_USUAL_HEADS = ("head", "heads", "classifier", "fc")

# A tensor's name, split at its dots.
_NameParts = tuple[str, ...]


class WeightsFile(NamedTuple):
    path: Path
    tensors: dict[str, Any]
    # A Lightning checkpoint may hold other tensors beside the model's, such as a teacher's.
    may_hold_others: bool
    # The stand-ins for the frozen tensors that a checkpoint leaves out. `tensors` has only their shapes.
    left_out: Mapping[str, str] = {}


class SkippedTensors(NamedTuple):
    """The names of the tensors that were not loaded."""

    reshaped: list[str]
    missing: list[str]
    unused: list[str]


class UnsupportedWeightsError(SettingError):
    """A file of weights that is intact but can't be used, so that downloading it again would not help."""


class BackboneShapeError(SettingError):
    """A file of weights that has the whole backbone, but some of it in another shape."""


# Loading a file of weights


def read_weights(path: Path) -> WeightsFile:
    """Read a state dict from a .safetensors or torch file, without running any code in it."""
    stored = _load_file(path)
    key = next((name for name in _STATE_DICT_KEYS if _is_state_dict(stored.get(name))), None)
    weights = stored[key] if key else stored
    if not _is_state_dict(weights):
        where = f"at its top, or under {', '.join(_STATE_DICT_KEYS)}"
        problem = f"names {path}, which has no named tensors {where}"
        raise UnsupportedWeightsError(_SETTING, f"{problem}. {_RESAVE_HINT}")
    left_out = {}
    for name, value in weights.items():
        if isinstance(value, str) and (found := _STAND_IN.fullmatch(value)):
            left_out[name], weights[name] = value, torch.empty(json.loads(found[1]), device="meta")
    return WeightsFile(path, weights, key == "state_dict", left_out)


def stand_in(tensor: Tensor) -> str:
    """The text that a checkpoint may hold in place of a frozen tensor: its shape and a digest."""
    # In float32, as a run or a prediction may convert 16-bit weights.
    values = tensor.detach().cpu().to_dense().contiguous()
    values = values.float() if values.dtype in (torch.float16, torch.bfloat16) else values
    digest = xxhash.xxh3_128_hexdigest(values.view(-1).view(torch.uint8).numpy().data)
    return f"as built: {list(values.shape)} {digest}"


def load_weights(model: nn.Module, settings: ModelConfig, stored: WeightsFile) -> SkippedTensors:
    """Load a file into a model. Only the head may be left out, unless `model.partial_weights` is set."""
    skipped = load_stored(model, stored)
    if names := _missing_backbone(model, settings, skipped):
        kind = BackboneShapeError if set(names) <= set(skipped.reshaped) else SettingError
        raise kind(*_describe_mismatch(settings, names))
    # Published weights are expected to have another head.
    if settings.weights:
        warn_of_skipped(model, skipped)
    return skipped


def load_stored(model: nn.Module, stored: WeightsFile) -> SkippedTensors:
    """Load every tensor that fits by name and shape, ignoring wrappers and a common prefix in the names."""
    path, weights, own = stored.path, stored.tensors, model.state_dict(keep_vars=True)
    prefix = _best_prefix(weights, own, stored.may_hold_others)
    names = _match_names(weights, own, prefix)
    loadable = OrderedDict((new, weights[old]) for old, new in names.items() if _fits(weights[old], own[new]))
    if not any(isinstance(own[name], nn.Parameter) for name in loadable):
        sides = f"It has {_example(weights)}, and the model has {_example(own)}"
        raise SettingError(_SETTING, f"names {path}, of which no parameter fits. {sides}. Check model.name.")
    for old, new in names.items():
        if old in stored.left_out and new in loadable:
            if nn.parameter.is_lazy(own[new]) or stand_in(own[new]) != stored.left_out[old]:
                problem = (
                    f"names {path}, which leaves out the frozen weights, and this model has another {new}"
                )
                hint = "Name the whole weights, which `crosstrain export RUN --format safetensors` writes."
                raise UnsupportedWeightsError(_SETTING, f"{problem}. {hint}")
            loadable[new] = own[new].detach()
    # Some layers refuse to load without a version, and safetensors stores none.
    vars(loadable)["_metadata"] = {**getattr(own, "_metadata", {}), **_renamed_metadata(weights, own, prefix)}
    try:
        model.load_state_dict(loadable, strict=False)
    except RuntimeError as error:
        problem = f"names {path}, which the model refuses: {error}"
        raise SettingError(_SETTING, f"{problem} {_RESAVE_HINT}") from None
    # Tied parameters may be stored under one of their names.
    found = {id(own[name]) for name in names.values()}
    return SkippedTensors(
        reshaped=[name for name in names.values() if name not in loadable],
        missing=[name for name in own if id(own[name]) not in found],
        # A built-in model measures the scale of its targets again.
        unused=[name for name in weights if name not in names and name not in (MEAN, STD)],
    )


def warn_of_skipped(model: nn.Module, skipped: SkippedTensors) -> None:
    reasons = "of another shape", "not in the file", "not in the model"
    groups = [
        f"{len(names)} {reason} ({', '.join(names[:3])}{', ...' if len(names) > 3 else ''})"
        for reason, names in zip(reasons, skipped, strict=True)
        if names
    ]
    if groups:
        loaded = len(model.state_dict()) - len(skipped.reshaped) - len(skipped.missing)
        log.warning("%s: loaded %d tensors, and left out %s.", _SETTING, loaded, "; ".join(groups))


def _missing_backbone(model: nn.Module, settings: ModelConfig, skipped: SkippedTensors) -> list[str]:
    """The skipped parameters that had to be loaded, or the model would train from nearly random weights."""
    if settings.is_pretrained:
        # Only the output layer may be new, whichever layers model.head names for training.
        settings = settings.model_copy(update={"head": None})
    elif settings.partial_weights:
        return []
    parameters, left_out = [name for name, _ in model.named_parameters()], set().union(*skipped)
    if not (names := [name for name in parameters if name in left_out]):
        return []
    try:
        return [name for name in backbone_of(model, settings) if name in left_out]
    except SettingError:
        # If the head is not known, any one child that is a small part of the model may be it.
        is_head = len({name.partition(".")[0] for name in names}) == 1 and 2 * len(names) <= len(parameters)
        return [] if is_head and not settings.head else names


def _describe_mismatch(settings: ModelConfig, names: list[str]) -> tuple[str, str]:
    """The setting to blame for these tensors of the backbone, and the message."""
    problem = f"{len(names)} of the backbone's tensors, such as {names[0]}, are missing or of another shape"
    if not settings.weights:
        return "model.args", f"does not fit the published weights: {problem}. Remove it."
    hint = "Check model.name, model.args and data.image_size."
    if settings.is_pretrained:
        hint += " To load what fits, set model.pretrained: false and model.partial_weights: true."
    else:
        if not settings.is_callable:
            hint += " For published weights, set model.pretrained: true."
        hint += " To load what fits, set model.partial_weights: true."
    return _SETTING, f"names {settings.weights}, in which {problem}. {hint}"


def _load_file(path: Path) -> dict[Any, Any]:
    if path.is_dir():
        raise SettingError(_SETTING, f"names {path}, which is a folder. Name the file of weights inside it.")
    try:
        # Given a path, torch.load fails on Windows for characters outside the system's code page.
        file = retry_if_locked(lambda: path.open("rb"))
    except OSError as error:
        raise SettingError(_SETTING, f"names {path}, which {why_unreadable(error)}") from None
    with file:
        try:
            if path.suffix.lower() == ".safetensors":
                stored = importlib.import_module("safetensors.torch").load(file.read())
            else:
                stored = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file can raise nearly anything
            raise _load_error(path, file, error) from None
    return stored if isinstance(stored, dict) else {}


def _load_error(path: Path, file: BinaryIO, error: Exception) -> SettingError:
    start = f"names {path}, which"
    if isinstance(error, ImportError):
        return SettingError(_SETTING, f"{start} needs a missing package. Run: pip install safetensors")
    if isinstance(error, PermissionError):  # part of the file is locked
        return SettingError(_SETTING, f"{start} {why_unreadable(error)}")
    code = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
    file.seek(0)
    if code or "TorchScript" in str(error):
        problem = f"holds code ({code[1] if code else 'TorchScript'}) that loading would run"
    elif "not in the zipfile format" in str(error) and file.read(1) == pickle.PROTO:
        problem = "has the format of torch before 1.6, which this torch can't read safely"
    else:
        state = "cut short, damaged, or not a file of weights" if path.stat().st_size else "empty"
        return SettingError(_SETTING, f"{start} is {state}. Copy or download it again.")
    return UnsupportedWeightsError(_SETTING, f"{start} {problem}. {_RESAVE_HINT}")


def _is_state_dict(value: Any) -> bool:
    named = isinstance(value, Mapping) and all(isinstance(name, str) for name in value)
    return named and any(isinstance(entry, Tensor) for entry in value.values())


def _fits(theirs: Any, ours: Any) -> bool:
    if not isinstance(ours, Tensor):
        return True
    return isinstance(theirs, Tensor) and (nn.parameter.is_lazy(ours) or theirs.shape == ours.shape)


def _example(weights: Mapping[str, Any]) -> str:
    for name, value in weights.items():
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            return f"{name} {list(value.shape)}"
    return next(iter(weights), "none")


# Matching the names of tensors


def without_wrappers(weights: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Rename `weights` to the model's names, whatever wraps either. Unknown names stay as they are."""
    own = model.state_dict()
    names = _match_names(weights, own)
    renamed = OrderedDict((names.get(name, name), value) for name, value in weights.items())
    if hasattr(weights, "_metadata"):
        vars(renamed)["_metadata"] = _renamed_metadata(weights, own)
    return renamed


def _match_names(theirs: Iterable[str], ours: Iterable[str], prefix: _NameParts = ()) -> dict[str, str]:
    """Map their names to ours. If a real child is called `module`, several share an unwrapped name."""
    groups: dict[_NameParts, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for name in theirs:
        groups[_unwrapped(name)][0].append(name)
    for name in ours:
        groups[prefix + _unwrapped(name)][1].append(name)
    pairs: dict[str, str] = {}
    for old, new in groups.values():
        # From the inside out, as a wrapper has the same bare name as the layer within it.
        pairs.update(zip(reversed(_by_depth(old)), reversed(_by_depth(new)), strict=False))
    return pairs


def _unwrapped(name: str) -> _NameParts:
    return tuple(part for part in name.split(".") if part and part not in _WRAPPERS)


def _by_depth(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: name.split(".").count("module"))


def _renamed_metadata(
    weights: Mapping[str, Any], own: Mapping[str, Any], prefix: _NameParts = ()
) -> dict[str, Any]:
    """The state dict's layer versions, under the model's names."""
    theirs, ours = getattr(weights, "_metadata", {}), getattr(own, "_metadata", {})
    return {new: theirs[old] for old, new in _match_names(theirs, ours, prefix).items()}


def _best_prefix(weights: Mapping[str, Any], own: Mapping[str, Any], may_hold_others: bool) -> _NameParts:
    """The prefix, such as Lightning's `model.`, whose removal makes the most tensors fit."""
    ours, theirs = {_unwrapped(name): value for name, value in own.items()}, list(map(_unwrapped, weights))
    fits = Counter[_NameParts]({(): 0})
    for parts, value in zip(theirs, weights.values(), strict=True):
        cuts = (cut for cut in range(len(parts)) if parts[cut:] in ours and _fits(value, ours[parts[cut:]]))
        fits.update(parts[:cut] for cut in cuts)
    allowed = (one for one in fits if may_hold_others or all(parts[: len(one)] == one for parts in theirs))
    return max(allowed, key=fits.__getitem__)


# Head and backbone


def head_of(model: nn.Module, settings: ModelConfig) -> list[str]:
    """The names of the head's layers: those in `model.head`, or else the output layer."""
    weighted = [name for name, layer in model.named_modules() if name and _has_parameters(layer)]
    names = [settings.head] if isinstance(settings.head, str) else settings.head
    for name in names or ():
        if name not in weighted:
            hint = suggestion(name, weighted) or _layers_hint(weighted)
            raise SettingError("model.head", f"names {name}, which is no layer with parameters. {hint}")
    if names := names or _usual_head(model, weighted, is_built_in=not settings.is_callable):
        return names
    problem = "is needed, as the model's head can't be told from its backbone. Name the layer to train"
    raise SettingError("model.head", f"{problem}. {_layers_hint(weighted)}")


def backbone_of(model: nn.Module, settings: ModelConfig) -> dict[str, nn.Parameter]:
    """Every parameter outside the head, by name. One that is tied to the head counts as the head's."""
    heads = {one for name in head_of(model, settings) for one in model.get_submodule(name).parameters()}
    return {name: one for name, one in model.named_parameters() if one not in heads}


def _usual_head(model: nn.Module, weighted: list[str], is_built_in: bool) -> list[str]:
    # A timm model declares its head.
    declared = getattr(model, "pretrained_cfg", {}).get("classifier") or ()
    declared = [declared] if isinstance(declared, str) else declared
    if names := [name for name in declared if name in weighted]:
        return names
    if is_built_in:
        kinds = nn.Linear, nn.Conv2d
        return [name for name in weighted if isinstance(model.get_submodule(name), kinds)][-1:]
    children = [name for name in weighted if "." not in name]
    # Only in a Sequential is the last layer made also the last to run.
    if isinstance(model, nn.Sequential):
        return children[-1:]
    usual = [name for name in children if name in _USUAL_HEADS]
    return usual if len(usual) == 1 else []


def _layers_hint(weighted: list[str]) -> str:
    children = [name for name in weighted if "." not in name]
    return f"The model has: {', '.join(children[-12:])}." if children else "The model has no such layer."


# Freezing, and train and eval mode


def freeze_backbone(model: nn.Module, settings: ModelConfig) -> None:
    for parameter in backbone_of(model, settings).values():
        parameter.requires_grad = False
    # In training mode, BatchNorm would go on changing its statistics.
    for layer in _modules_outside(model, {model.get_submodule(name) for name in head_of(model, settings)}):
        layer.eval()


def freeze_batch_norm(model: nn.Module) -> None:
    for layer in model.modules():
        # A lazy layer has no statistics yet.
        if isinstance(layer, _BatchNorm) and not isinstance(layer, LazyModuleMixin):
            layer.eval()


def set_train_mode(model: nn.Module) -> None:
    """Like model.train(), but frozen modules and single norm layers stay in eval mode if they are in it."""
    to_train = [part for part in _parts_in_eval_mode(model) if trains(part) and not _is_norm(part)]
    if not to_train and model.training:
        return
    kept = [part for part in _parts_in_eval_mode(model) if part not in to_train and part is not model]
    kept += [frozen for part in to_train for frozen in _frozen_backbone(part)]
    modes = {layer: layer.training for part in kept for layer in part.modules()}
    # On the whole model, so that a train() of its own still decides what it keeps in eval mode.
    model.train()
    for layer, training in modes.items():
        layer.training = training


def frozen_parts(model: nn.Module) -> list[nn.Module]:
    """The modules that are in eval mode only because they are frozen."""
    weighted = filter(_has_parameters, _parts_in_eval_mode(model))
    return [part for part in weighted if not (trains(part) or _is_norm(part))]


def trains(module: nn.Module) -> bool:
    """Whether any parameter requires a gradient."""
    return any(one.requires_grad for one in module.parameters())


def _has_parameters(layer: nn.Module) -> bool:
    return next(layer.parameters(), None) is not None


def _modules_outside(module: nn.Module, heads: set[nn.Module]) -> Iterator[nn.Module]:
    """The outermost modules that contain none of `heads`."""
    for child in module.children():
        if heads.isdisjoint(child.modules()):
            yield child
        elif child not in heads:
            yield from _modules_outside(child, heads)


def _parts_in_eval_mode(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that are in eval mode."""
    if not module.training:
        yield module
    else:
        for child in module.children():
            yield from _parts_in_eval_mode(child)


def _frozen_backbone(part: nn.Module) -> list[nn.Module]:
    """The frozen children, if all the others train in full. Around adapters, frozen layers need dropout."""
    weighted = list(filter(_has_parameters, part.children()))
    frozen = [child for child in weighted if not trains(child)]
    others = (one for child in weighted if child not in frozen for one in child.parameters())
    return frozen if all(one.requires_grad for one in others) else []


def _is_norm(layer: nn.Module) -> bool:
    # By name, as other libraries' norm layers may share no base class with torch's.
    is_single = not any(map(_has_parameters, layer.children()))
    return is_single and any("Norm" in kind.__name__ for kind in type(layer).__mro__)


# The scale of regression targets


def add_target_scale(model: nn.Module, outputs: int, targets: Tensor | None) -> None:
    """Make a regression model predict standardised targets, and scale its outputs back.

    `targets` has a row for each sample. If it is None, a checkpoint will fill in the scale.
    """
    mean, std = torch.zeros(outputs), torch.ones(outputs)
    # Neither is an error here: training names the samples with NaN, and the task refuses a wrong width.
    known = None if targets is None else targets[targets.isfinite().all(1)].double()
    if known is not None and len(known) and known.shape[1] == outputs:
        mean, std = known.mean(0).float(), known.std(0, correction=0).float()
    model.register_buffer(MEAN, mean)
    model.register_buffer(STD, torch.where(std > 0, std, 1.0))
    # A hook, since a wrapper would rename every weight.
    model.register_forward_hook(_rescale_outputs)


def _rescale_outputs(model: nn.Module, inputs: Any, outputs: Tensor) -> Tensor:
    # In float32, as fp16 overflows at 65,504, and bf16 has only three digits.
    scaled: Tensor = outputs.float() * getattr(model, STD) + getattr(model, MEAN)
    return scaled
