"""The state of a model and a task beyond their parameters: buffers, frozen layers and RNG."""

import hashlib
import logging
import random
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from weakref import ref

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from framework.engine.distributed import Ranks, can_sync, is_sharded, whole
from framework.host.errors import InputError, SettingError
from framework.loader.rng import derive_seed
from framework.models.weights import frozen_parts, set_train_mode, trains

log = logging.getLogger("crosstrain")

# A larger buffer that the first step leaves alone is taken for a constant, such as a mask.
MOST_ALWAYS_COPIED = 1 << 12

MOST_SEARCHED = 256
_LISTS = nn.ParameterList, nn.ParameterDict


def as_plain(value: Any, where: str, copies: dict[Any, tuple[Tensor, Tensor]] | None = None) -> Any:
    """A copy of `value`, with whole tensors on the CPU and built-in containers. Ranks call it together."""
    copies = {} if copies is None else copies
    if isinstance(value, Tensor):
        return _copy(value, copies)
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype, torch.device):
        return value
    if isinstance(value, Mapping):
        plain = {as_plain(k, where): as_plain(item, f"{where}[{k!r}]", copies) for k, item in value.items()}
        # A module's state_dict carries its layers' versions here, and some refuse to load without them.
        if hasattr(value, "_metadata"):
            plain = OrderedDict(plain)
            vars(plain)["_metadata"] = as_plain(value._metadata, where)
        return plain
    if isinstance(value, list | tuple):
        items = [as_plain(item, f"{where}[{index}]", copies) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    cure = "Have state_dict() return tensors, numbers, text, lists and dicts."
    raise InputError(f"{where} is a {type(value).__name__}, which a checkpoint can't hold. {cure}")


def _copy(tensor: Tensor, copies: dict[Any, tuple[Tensor, Tensor]]) -> Tensor:
    if is_sharded(tensor) or tensor.layout is not torch.strided:
        return whole(tensor.detach()).to("cpu", copy=True)
    # Tied weights are stored once. The original is kept, so that no other tensor can take its address.
    place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    if place not in copies:
        copies[place] = tensor, tensor.detach().to("cpu", copy=True)
    return copies[place][1]


def leaves(plain: Any) -> Iterator[Any]:
    if isinstance(plain, dict | list | tuple):
        for part in plain.items() if isinstance(plain, dict) else plain:
            yield from leaves(part)
    else:
        yield plain


def digest(plain: Any) -> int:
    """To tell whether ranks hold the same, without sending it."""
    running = xxhash.xxh3_64()
    for leaf in leaves(plain):
        running.update(_bytes(leaf) if isinstance(leaf, Tensor) else f"{leaf!r},".encode())
    return running.intdigest()


def weights_sha256(weights: Mapping[str, Any]) -> str:
    """A digest of each tensor's name, type, shape and bytes, in the order of the names."""
    running = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        if isinstance(tensor, Tensor):
            running.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
            running.update(_bytes(whole(tensor)))
    return running.hexdigest()


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy().data


def buffer_of(layer: nn.Module, name: str) -> Tensor | None:
    # TorchScript's stand-in for this dict has no get().
    return layer._buffers[name] if name in layer._buffers else None  # noqa: SIM401


class BufferBackup:
    def __init__(self, model: nn.Module) -> None:
        self._places = {
            f"{path}.{name}": (layer, name)
            for path, layer in model.named_modules()
            for name, _ in layer._buffers.items()
        }
        self._of_statistics = [place for place in self._places.values() if place[1].startswith("running_")]
        self._held: dict[str, Tensor | None] = {}
        self._copies: dict[str, Tensor] = {}
        # Checkpoints keep this, or what is undone would depend on where a run was resumed.
        self.constants: list[str] | None = None

    def statistics(self) -> list[Tensor]:
        """Only what training changes, as a mask may hold -inf; and no counter, which is always finite."""
        held = (buffer_of(layer, name) for layer, name in self._of_statistics)
        present = (one for one in held if one is not None and not is_lazy(one))
        return [one for one in present if one.is_floating_point() or one.is_complex()]

    def remember(self) -> None:
        if self._places:
            self._remember()

    @torch.no_grad()
    def _remember(self) -> None:
        self._held = {key: buffer_of(layer, name) for key, (layer, name) in self._places.items()}
        present = {
            key: one for key, one in self._held.items() if not (one is None or is_lazy(one) or one.is_sparse)
        }
        if _shapes(present) != _shapes(self._copies):
            self._copies = {key: one.clone() for key, one in present.items()}
            return
        # A GPU copies a list in one kernel only if it is all of one type, and BatchNorm has a counter.
        for dtype in {one.dtype for one in present.values()}:
            keys = [key for key, one in present.items() if one.dtype is dtype]
            torch._foreach_copy_([self._copies[key] for key in keys], [present[key] for key in keys])

    @torch.no_grad()
    def undo(self) -> None:
        for key, (layer, name) in self._places.items():
            held, copy = self._held[key], self._copies.get(key)
            if held is not None and copy is not None and not torch.equal(held, copy):
                held = held.copy_(copy) if held.shape == copy.shape else copy.clone()
            if name in layer._buffers:
                layer._buffers[name] = held
            # A lazy layer had no statistics yet.
            if held is not None and copy is None and name == "running_mean" and not is_lazy(held):
                getattr(layer, "reset_running_stats", bool)()

    def note_good_step(self) -> None:
        if self.constants is None:
            large = [key for key, copy in self._copies.items() if copy.numel() > MOST_ALWAYS_COPIED]
            self.pass_over([key for key in large if self._is_unchanged(key)])

    def _is_unchanged(self, key: str) -> bool:
        layer, name = self._places[key]
        now = buffer_of(layer, name)
        return now is not None and not name.startswith("running_") and torch.equal(now, self._copies[key])

    def pass_over(self, constants: list[str] | None) -> None:
        self.constants = constants
        for key in constants or ():
            self._places.pop(key, None)


def _shapes(tensors: dict[str, Tensor]) -> list[tuple[str, torch.Size]]:
    return [(key, tensor.shape) for key, tensor in tensors.items()]


class NonPersistentBuffers:
    """The buffers that a state_dict leaves out. Those that the run has changed are saved all the same."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._as_built = {path: (ref(one), one._version) for path, one in self._held()}

    def _held(self) -> Iterator[tuple[str, Tensor]]:
        for path, layer in self._model.named_modules():
            for name in sorted(layer._non_persistent_buffers_set):
                if (buffer := buffer_of(layer, name)) is not None and not is_lazy(buffer):
                    yield f"{path}.{name}", buffer

    def changed(self) -> dict[str, Tensor]:
        def is_as_built(path: str, buffer: Tensor) -> bool:
            built, version = self._as_built.get(path, (lambda: None, 0))
            return built() is buffer and version == buffer._version

        return {path: one for path, one in self._held() if not is_as_built(path, one)}

    def restore(self, saved: Mapping[str, Tensor], device: torch.device) -> None:
        layers = dict(self._model.named_modules())
        for path, value in saved.items():
            owner, _, name = path.rpartition(".")
            if owner in layers and name in layers[owner]._non_persistent_buffers_set:
                layers[owner]._buffers[name] = value.to(device, copy=True)


def share_buffers(model: nn.Module, ranks: Ranks, but_batch_norm: bool = False) -> None:
    """Give every rank those of the main rank, which are the ones that get saved."""
    if ranks.size == 1:
        return
    buffers = {
        f"{path}.{name}": buffer
        for path, layer in model.named_modules()
        if not (but_batch_norm and can_sync(layer))
        for name, buffer in layer._buffers.items()
        if name not in getattr(layer, "_non_persistent_buffers_set", ())
    }
    if not buffers:
        return
    fit = {path: one for path, one in buffers.items() if one is not None and _can_be_written(one)}
    layout = {path: (tuple(one.shape), str(one.dtype)) for path, one in fit.items()}
    most, least = ranks.highest(number := derive_seed(repr(layout)) >> 2, -number)
    # A cache may have grown on one rank. It stays that rank's own.
    layouts = [] if most == -least else ranks.gather(layout)
    ranks.copy_from_main(
        one for path, one in fit.items() if all(t.get(path) == layout[path] for t in layouts)
    )


def _can_be_written(buffer: Tensor) -> bool:
    return not (is_lazy(buffer) or buffer.is_sparse or 0 in buffer.stride())


class FreezeState:
    """Only those that the run has flipped are saved, so that an edit to the model's code takes effect."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._as_built = {(kind, name): getattr(part, kind) for (kind, name), part in self._parts().items()}
        frozen = frozen_parts(model)
        self._frozen = {name: part for name, part in model.named_modules() if part in frozen}

    def wake_unfrozen(self) -> None:
        """A part that a callback has unfrozen trains in train mode, unless its mode has been flipped."""
        for name, part in self._frozen.items():
            if ("training", name) in self._as_built and trains(part):
                set_train_mode(part)
                self.note_flips()

    def _parts(self) -> dict[tuple[str, str], Any]:
        weights = {("requires_grad", name): part for name, part in self._model.named_parameters()}
        return weights | {("training", name): part for name, part in self._model.named_modules()}

    def note_flips(self) -> dict[str, dict[str, bool]]:
        """Each that has been seen to differ from the model as built, as it is now."""
        flipped: dict[str, dict[str, bool]] = {}
        for (kind, name), part in self._parts().items():
            if getattr(part, kind) != self._as_built.get((kind, name)):
                self._as_built.pop((kind, name), None)
                flipped.setdefault(kind, {})[name] = getattr(part, kind)
        return flipped

    def restore(self, flipped: Mapping[str, Mapping[str, bool]]) -> None:
        for (kind, name), part in self._parts().items():
            if name in flipped.get(kind, {}):
                self._as_built.pop((kind, name), None)
                setattr(part, kind, flipped[kind][name])


def random_state(device: torch.device) -> dict[str, Any]:
    version, words, spare = random.getstate()
    of_numpy: Any = np.random.get_state(legacy=False)
    inner = {name: np.asarray(part).tolist() for name, part in of_numpy["state"].items()}
    # As lists, these 1,250 words would be most of what a small model's save costs.
    if of_numpy["bit_generator"] == "MT19937":
        inner["key"] = torch.tensor(inner["key"])
    state: dict[str, Any] = {
        "python": (version, torch.tensor(words), spare),
        "numpy": {**of_numpy, "state": inner},
    }
    state["cpu"] = torch.get_rng_state()
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    inner = {
        name: one.tolist() if torch.is_tensor(one) else one for name, one in state["numpy"]["state"].items()
    }
    np.random.set_state({**state["numpy"], "state": inner})
    try:
        torch.set_rng_state(state["cpu"].clone())
        if device.type != "cpu" and device.type in state:
            torch.get_device_module(device).set_rng_state(state[device.type].clone(), device)
    except RuntimeError:
        log.warning("This build of torch can't read the saved random state, so dropout draws anew.")


def own_parameters(task: Any) -> dict[str, Tensor]:
    """Those outside any layer. Such a tensor requires a gradient only to be trained."""
    return {name: one for name, one in _held(task) if isinstance(one, Tensor) and one.requires_grad}


def modules_of(task: Any) -> list[nn.Module]:
    return [one for _, one in _held(task) if isinstance(one, nn.Module)]


def freeze_task(task: Any, model: nn.Module) -> None:
    for parameter in {one for _, one in _all_parameters(task)} - set(model.parameters()):
        parameter.requires_grad_(False)


def load_task_weights(task: Any, saved: Mapping[str, Tensor]) -> None:
    with torch.no_grad():
        for name, parameter in _all_parameters(task):
            if name in saved and saved[name].shape == parameter.shape:
                parameter.copy_(saved[name])


class TaskWeights:
    def __init__(self, task: Any, model: nn.Module, optimizers: Iterable[Optimizer]) -> None:
        optimized = {one for each in optimizers for group in each.param_groups for one in group["params"]}
        of_model, own = set(model.parameters()), own_parameters(task)
        held = {name: one for name, one in _all_parameters(task) if one not in of_model}
        self.trained = {name: one for name, one in held.items() if one in optimized}
        # A layer in eval mode, such as a teacher, is meant to stay as it is.
        meant = {
            *own.values(),
            *(one for part in modules_of(task) if part.training for one in part.parameters()),
        }
        self._strays = {name: one for name, one in held.items() if one in meant - optimized}
        # Its own step takes gradients only for what is optimised, so none would show later.
        for name in own.keys() & self._strays.keys() if hasattr(task, "step") else ():
            raise _never_trained(name)

    def after_backward(self, ranks: Ranks) -> None:
        for name, parameter in self._strays.items():
            if parameter.grad is not None:
                raise _never_trained(name)
        self._strays = {}
        if self.trained:
            ranks.average_gradients([one for one in self.trained.values() if one.requires_grad])


def _never_trained(name: str) -> SettingError:
    problem = f"holds {name}, which requires a gradient, but is in no optimiser"
    to_train = "To train it, move it into the model, or list it in the task's optimizers()."
    return SettingError("task.name", f"{problem}. {to_train} To keep it fixed, call requires_grad_(False).")


def _all_parameters(task: Any) -> Iterator[tuple[str, Tensor]]:
    for name, value in _held(task):
        if isinstance(value, nn.Module):
            yield from value.named_parameters(name)
        elif value.requires_grad or isinstance(value, nn.Parameter):
            yield name, value


def _held(task: Any) -> Iterator[tuple[str, Tensor | nn.Module]]:
    """Its leaf tensors and outermost layers, also in lists, tuples and dicts. Each comes once."""
    waiting, seen = [("", task)], set[int]()
    for path, value in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            yield from [(path, value)] * value.is_leaf
        elif isinstance(value, nn.Module) and value is not task and not isinstance(value, _LISTS):
            yield path, value
        elif value is task or isinstance(value, (dict, list, tuple, *_LISTS)):
            waiting += [(f"{path}.{name}".lstrip("."), one) for name, one in _entries(value)]


def _entries(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict | list | tuple):
        few = len(value) <= MOST_SEARCHED
        return () if not few else value.items() if isinstance(value, dict) else enumerate(value)
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    named: dict[str, Any] = {name: getattr(value, name, None) for name in slots}
    named |= getattr(value, "__dict__", {})
    if isinstance(value, nn.Module):
        named = {**named.pop("_parameters"), **named.pop("_modules"), **named}
    return named.items()
