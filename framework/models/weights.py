"""Fine-tuning: loading weights from a file, and freezing layers."""

import importlib
import logging
import pickle
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

from framework.config.schema import ModelConfig
from framework.host.errors import SettingError, suggestion
from framework.host.files import retry_if_locked, why_unreadable

log = logging.getLogger("crosstrain")

MEAN, STD = "target_mean", "target_std"

KEY = "model.weights"
HOLDERS = ("model", "state_dict", "model_state_dict")
# What DataParallel, DDP and torch.compile add to a name.
WRAPPERS = ("module", "_orig_mod")
CURE = "Where it was made, save the tensors alone: torch.save(model.state_dict(), path)."
RESHAPED, MISSING, UNUSED = "of another shape", "not in the file", "not in the model"
Parts = tuple[str, ...]

USUAL_HEADS = ("head", "heads", "classifier", "fc")


def add_target_scale(model: nn.Module, outputs: int, targets: Tensor | None) -> None:
    """`targets` has a row for each sample; without it, a checkpoint is to fill in the scale."""
    mean, std = torch.zeros(outputs), torch.ones(outputs)
    # Training names the samples that are not finite. The task refuses another number of targets.
    known = None if targets is None else targets[targets.isfinite().all(1)].double()
    if known is not None and len(known) and known.shape[1] == outputs:
        mean, std = known.mean(0).float(), known.std(0, correction=0).float()
    model.register_buffer(MEAN, mean)
    model.register_buffer(STD, torch.where(std > 0, std, 1.0))
    # A hook, since a wrapper would rename every weight.
    model.register_forward_hook(_in_own_units)


def _in_own_units(model: nn.Module, inputs: Any, outputs: Tensor) -> Tensor:
    # fp16 ends at 65,504, and bf16 has three digits.
    scaled: Tensor = outputs.float() * getattr(model, STD) + getattr(model, MEAN)
    return scaled


class WeightsFile(NamedTuple):
    path: Path
    tensors: dict[str, Any]
    # Lightning's does: a teacher's tensors, say, beside the model's.
    may_hold_others: bool


def read_weights(path: Path) -> WeightsFile:
    stored = _read(path)
    holder = next((name for name in HOLDERS if _is_state(stored.get(name))), None)
    weights = stored[holder] if holder else stored
    if not _is_state(weights):
        where = f"at its top, or under {', '.join(HOLDERS)}"
        raise SettingError(KEY, f"names {path}, which has no named tensors {where}. {CURE}")
    return WeightsFile(path, weights, holder == "state_dict")


def load_stored(model: nn.Module, stored: WeightsFile) -> dict[str, list[str]]:
    """Returns the names of the tensors that were left out, under each reason."""
    path, weights, own = stored.path, stored.tensors, model.state_dict(keep_vars=True)
    prefix = _prefix(weights, own, stored.may_hold_others)
    names = _pairs(weights, own, prefix)
    fitting = OrderedDict((new, weights[old]) for old, new in names.items() if _fits(weights[old], own[new]))
    if not any(isinstance(own[name], nn.Parameter) for name in fitting):
        sides = f"It has {_example(weights)}, and the model has {_example(own)}"
        raise SettingError(KEY, f"names {path}, of which no parameter fits. {sides}. Check model.name.")
    # Some layers refuse to load without a version, and safetensors stores none.
    vars(fitting)["_metadata"] = {**getattr(own, "_metadata", {}), **_metadata(weights, own, prefix)}
    try:
        model.load_state_dict(fitting, strict=False)
    except RuntimeError as error:
        raise SettingError(KEY, f"names {path}, which the model refuses: {error} {CURE}") from None
    # Tied parameters may be stored under one of their names.
    found = {id(own[name]) for name in names.values()}
    return {
        RESHAPED: [name for name in names.values() if name not in fitting],
        MISSING: [name for name in own if id(own[name]) not in found],
        # A built-in model measures the scale of its targets anew.
        UNUSED: [name for name in weights if name not in names and name not in (MEAN, STD)],
    }


def tell_left_out(model: nn.Module, left_out: Mapping[str, list[str]]) -> None:
    loaded = len(model.state_dict()) - len(left_out[RESHAPED]) - len(left_out[MISSING])
    if lists := [f"{len(some)} {why} ({_first(some)})" for why, some in left_out.items() if some]:
        log.warning("%s: loaded %d tensors, and left out %s.", KEY, loaded, "; ".join(lists))


def without_wrappers(weights: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """`weights` under the model's names. A name that the model lacks stays as it is."""
    own = model.state_dict()
    names = _pairs(weights, own)
    renamed = OrderedDict((names.get(name, name), value) for name, value in weights.items())
    if hasattr(weights, "_metadata"):
        vars(renamed)["_metadata"] = _metadata(weights, own)
    return renamed


def _bare(name: str) -> Parts:
    return tuple(part for part in name.split(".") if part and part not in WRAPPERS)


def _pairs(theirs: Iterable[str], ours: Iterable[str], prefix: Parts = ()) -> dict[str, str]:
    """Our name for each of theirs. With a real child called `module`, several may share a bare name."""
    groups: dict[Parts, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for name in theirs:
        groups[_bare(name)][0].append(name)
    for name in ours:
        groups[prefix + _bare(name)][1].append(name)
    pairs: dict[str, str] = {}
    for old, new in groups.values():
        # From the inside out, as a wrapper has the same bare name as the layer within it.
        pairs.update(zip(reversed(_by_depth(old)), reversed(_by_depth(new)), strict=False))
    return pairs


def _by_depth(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: name.split(".").count("module"))


def _metadata(weights: Mapping[str, Any], own: Mapping[str, Any], prefix: Parts = ()) -> dict[str, Any]:
    layers = getattr(weights, "_metadata", {})
    return {new: layers[old] for old, new in _pairs(layers, getattr(own, "_metadata", {}), prefix).items()}


def _prefix(weights: Mapping[str, Any], own: Mapping[str, Any], may_hold_others: bool) -> Parts:
    """The start of the names, such as Lightning's `model.`, without which most tensors fit."""
    ours, theirs = {_bare(name): value for name, value in own.items()}, list(map(_bare, weights))
    fits = Counter[Parts]({(): 0})
    for parts, value in zip(theirs, weights.values(), strict=True):
        cuts = (cut for cut in range(len(parts)) if parts[cut:] in ours and _fits(value, ours[parts[cut:]]))
        fits.update(parts[:cut] for cut in cuts)
    allowed = (one for one in fits if may_hold_others or all(parts[: len(one)] == one for parts in theirs))
    return max(allowed, key=fits.__getitem__)


def _fits(theirs: Any, ours: Any) -> bool:
    if not isinstance(ours, Tensor):
        return True
    return isinstance(theirs, Tensor) and (nn.parameter.is_lazy(ours) or theirs.shape == ours.shape)


def _is_state(value: Any) -> bool:
    named = isinstance(value, Mapping) and all(isinstance(name, str) for name in value)
    return named and any(isinstance(entry, Tensor) for entry in value.values())


def _example(weights: Mapping[str, Any]) -> str:
    sized = (
        one for one in weights.items() if isinstance(one[1], Tensor) and not nn.parameter.is_lazy(one[1])
    )
    return next((f"{name} {list(tensor.shape)}" for name, tensor in sized), next(iter(weights), "none"))


def _first(names: list[str]) -> str:
    return ", ".join(names[:3]) + ", ..." * (len(names) > 3)


def _read(path: Path) -> dict[Any, Any]:
    if path.is_dir():
        raise SettingError(KEY, f"names {path}, which is a folder. Name the file of weights inside it.")
    try:
        # torch's own way to open a path fails on Windows outside the system's code page.
        file = retry_if_locked(lambda: path.open("rb"))
    except OSError as error:
        raise SettingError(KEY, f"names {path}, which {why_unreadable(error)}") from None
    with file:
        try:
            stored = _decode(file, path.suffix.lower())
        except ImportError:
            problem = "needs a package that is missing. Run: pip install safetensors"
        except PermissionError as error:  # a locked range
            problem = why_unreadable(error)
        except Exception as error:  # a damaged file can raise nearly anything
            state = "cut short, damaged, or not a file of weights" if path.stat().st_size else "empty"
            problem = f"is {state}. Copy or download it again."
            code = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
            if code or "TorchScript" in str(error):
                problem = f"holds code ({code[1] if code else 'TorchScript'}) that loading would run. {CURE}"
            elif "not in the zipfile format" in str(error) and _starts_as_a_pickle(file):
                problem = f"has the format of torch before 1.6, which this torch can't read safely. {CURE}"
        else:
            return stored if isinstance(stored, dict) else {}
    raise SettingError(KEY, f"names {path}, which {problem}")


def _starts_as_a_pickle(file: BinaryIO) -> bool:
    file.seek(0)
    return file.read(1) == pickle.PROTO


def _decode(file: BinaryIO, suffix: str) -> Any:
    if suffix == ".safetensors":
        return importlib.import_module("safetensors.torch").load(file.read())
    return torch.load(file, map_location="cpu", weights_only=True)


def head_of(model: nn.Module, settings: ModelConfig) -> list[str]:
    """The names of the layers that make the outputs."""
    weighted = [name for name, layer in model.named_modules() if name and _has_weights(layer)]
    names = [settings.head] if isinstance(settings.head, str) else settings.head
    for name in names or ():
        if name not in weighted:
            hint = suggestion(name, weighted) or _listed(weighted)
            raise SettingError("model.head", f"names {name}, which is no layer with parameters. {hint}")
    if names := names or _usual_head(model, weighted, is_built_in=":" not in settings.name):
        return names
    problem = "is needed, as the model's head can't be told from its backbone. Name the layer to train"
    raise SettingError("model.head", f"{problem}. {_listed(weighted)}")


def _usual_head(model: nn.Module, weighted: list[str], is_built_in: bool) -> list[str]:
    # A model of timm says so itself.
    declared = getattr(model, "pretrained_cfg", {}).get("classifier") or ()
    if names := [
        name for name in ([declared] if isinstance(declared, str) else declared) if name in weighted
    ]:
        return names
    if is_built_in:
        kinds = nn.Linear, nn.Conv2d
        return [name for name in weighted if isinstance(model.get_submodule(name), kinds)][-1:]
    children = [name for name in weighted if "." not in name]
    # In any other module, the order in which layers were made says nothing of the order in which they run.
    if isinstance(model, nn.Sequential):
        return children[-1:]
    usual = [name for name in children if name in USUAL_HEADS]
    return usual if len(usual) == 1 else []


def _has_weights(layer: nn.Module) -> bool:
    return next(layer.parameters(), None) is not None


def _listed(weighted: list[str]) -> str:
    children = [name for name in weighted if "." not in name]
    return f"The model has: {', '.join(children[-12:])}." if children else "The model has no such layer."


def backbone_of(model: nn.Module, settings: ModelConfig) -> dict[str, nn.Parameter]:
    """Every parameter outside the head, by name. One that both share counts as the head's."""
    heads = {one for name in head_of(model, settings) for one in model.get_submodule(name).parameters()}
    return {name: one for name, one in model.named_parameters() if one not in heads}


def freeze_backbone(model: nn.Module, settings: ModelConfig) -> None:
    for parameter in backbone_of(model, settings).values():
        parameter.requires_grad = False
    # In training mode, BatchNorm would go on changing its statistics.
    for layer in _outside(model, {model.get_submodule(name) for name in head_of(model, settings)}):
        layer.eval()


def freeze_batch_norm(model: nn.Module) -> None:
    for layer in model.modules():
        # A lazy one has no statistics yet.
        if isinstance(layer, _BatchNorm) and not isinstance(layer, LazyModuleMixin):
            layer.eval()


def _outside(module: nn.Module, heads: set[nn.Module]) -> Iterator[nn.Module]:
    """The outermost layers that hold none of `heads`."""
    for child in module.children():
        if heads.isdisjoint(child.modules()):
            yield child
        elif child not in heads:
            yield from _outside(child, heads)


def set_train_mode(model: nn.Module) -> None:
    """A part that has trainable parameters trains. A frozen part, or a lone norm layer, keeps its mode."""
    waking = [part for part in _parts_in_eval_mode(model) if trains(part) and not _is_norm(part)]
    if not waking and model.training:
        return
    kept = [part for part in _parts_in_eval_mode(model) if part not in waking and part is not model]
    kept += [frozen for part in waking for frozen in _frozen_backbone(part)]
    modes = {layer: layer.training for part in kept for layer in part.modules()}
    # From the top, so that a model's own train() has the last word on what it keeps in eval mode.
    model.train()
    for layer, training in modes.items():
        layer.training = training


def frozen_parts(model: nn.Module) -> list[nn.Module]:
    """Those that are in eval mode only for as long as they are frozen."""
    weighted = (part for part in _parts_in_eval_mode(model) if next(part.parameters(), None) is not None)
    return [part for part in weighted if not (trains(part) or _is_norm(part))]


def _parts_in_eval_mode(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones."""
    if not module.training:
        yield module
    else:
        for child in module.children():
            yield from _parts_in_eval_mode(child)


def _frozen_backbone(part: nn.Module) -> list[nn.Module]:
    """Its frozen children, if the others train whole. Around adapters, frozen layers need their dropout."""
    weighted = [child for child in part.children() if next(child.parameters(), None) is not None]
    frozen = [child for child in weighted if not trains(child)]
    others = (one for child in weighted if child not in frozen for one in child.parameters())
    return frozen if all(one.requires_grad for one in others) else []


def trains(module: nn.Module) -> bool:
    return any(one.requires_grad for one in module.parameters())


def _is_norm(layer: nn.Module) -> bool:
    # By name, as the norm layers of other libraries need have no parent in common with torch's.
    is_single = not any(next(child.parameters(), None) is not None for child in layer.children())
    return is_single and any("Norm" in kind.__name__ for kind in type(layer).__mro__)
