"""Starts a model from the weights in a file, however the model that saved them was wrapped."""

import importlib
import logging
import pickle
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor, nn

from framework.host.errors import SettingError
from framework.host.files import patiently, why_unreadable
from framework.models.target_scale import MEAN, STD

log = logging.getLogger("crosstrain")

KEY = "model.weights"
HOLDERS = ("model", "state_dict", "model_state_dict")
# What DataParallel, DDP and torch.compile add to a name.
WRAPPERS = ("module", "_orig_mod")
CURE = "Where it was made, save the tensors alone: torch.save(model.state_dict(), path)."
RESHAPED, MISSING, UNUSED = "of another shape", "not in the file", "not in the model"
Parts = tuple[str, ...]


class Stored(NamedTuple):
    path: Path
    tensors: dict[str, Any]
    # Lightning's does: a teacher's tensors, say, beside the model's.
    may_hold_others: bool


def read_weights(path: Path) -> Stored:
    stored = _read(path)
    holder = next((name for name in HOLDERS if _is_state(stored.get(name))), None)
    weights = stored[holder] if holder else stored
    if not _is_state(weights):
        where = f"at its top, or under {', '.join(HOLDERS)}"
        raise SettingError(KEY, f"names {path}, which has no named tensors {where}. {CURE}")
    return Stored(path, weights, holder == "state_dict")


def load_stored(model: nn.Module, stored: Stored) -> dict[str, list[str]]:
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
        file = patiently(lambda: path.open("rb"))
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
