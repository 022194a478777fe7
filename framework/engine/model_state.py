"""Copies and loads the state of a model and a task: weights, buffers, frozen layers and the RNGs."""

import copy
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

from framework.engine.devices import (
    SIXTEEN_BITS,
    STATE_DICT_METADATA,
    buffer_of,
    buffers_dict,
    foreach_copy,
    non_persistent_buffers,
    parameters_dict,
    tensor_version,
)
from framework.engine.distributed import Ranks, is_sharded, sliced_like, whole
from framework.host.errors import InputError, ResumeError, SettingError
from framework.models.weights import (
    STAND_IN,
    frozen_parts,
    set_train_mode,
    stand_in,
    trains,
    without_wrappers,
)
from framework.tasks.base import all_parameters, members_of, modules_of, move_task, own_parameters

log = logging.getLogger("crosstrain")

# A larger buffer that the first step leaves alone is taken for a constant, such as a mask.
_MAX_VALUES_ALWAYS_COPIED = 1 << 12
# Under run.checkpoint_weights=trainable, a smaller tensor is stored even if it is frozen: it costs little,
# and may have been fitted to the data.
_MAX_VALUES_ALWAYS_STORED = 1 << 12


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
        if hasattr(value, STATE_DICT_METADATA):
            plain = OrderedDict(plain)
            setattr(plain, STATE_DICT_METADATA, as_plain(getattr(value, STATE_DICT_METADATA), where))
        return plain
    if isinstance(value, list | tuple):
        items = [as_plain(item, f"{where}[{index}]", copies) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    hint = "Have state_dict() return tensors, numbers, text, lists and dicts."
    raise InputError(f"{where} is a {type(value).__name__}, which a checkpoint can't hold. {hint}")


def _copy(tensor: Tensor, copies: dict[Any, tuple[Tensor, Tensor]]) -> Tensor:
    if is_sharded(tensor) or tensor.layout is not torch.strided:
        return whole(tensor.detach()).to("cpu", copy=True)
    # Tied weights are stored once. The original is kept, so that no other tensor can take its address.
    if (place := _place_of(tensor)) not in copies:
        copies[place] = tensor, tensor.detach().to("cpu", copy=True)
    return copies[place][1]


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def as_own_copies(nested: Any) -> dict[Any, tuple[Tensor, Tensor]]:
    """`copies` for `as_plain`, by which each large tensor on the CPU stands for its own copy."""
    dense = (one for one in tensors_in(nested) if one.is_cpu and one.layout is torch.strided)
    # Not a part of a larger tensor, as torch.save would write all of that.
    large = (one for one in dense if 2**20 <= one.nbytes == one.untyped_storage().nbytes())
    return {_place_of(one): (one, one.detach()) for one in large}


def leaves(nested: Any) -> Iterator[Any]:
    """Every value in nested mappings, lists and tuples, the mappings' keys included."""
    if isinstance(nested, Mapping | list | tuple):
        for item in nested.items() if isinstance(nested, Mapping) else nested:
            yield from leaves(item)
    else:
        yield nested


def tensors_in(nested: Any) -> Iterator[Tensor]:
    return (leaf for leaf in leaves(nested) if isinstance(leaf, Tensor))


def digest(plain: Any) -> int:
    """A quick hash of what `as_plain` returned, to compare states without sending them."""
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


def digests_as_built(model: nn.Module) -> dict[str, str]:
    """For each large tensor of a model that has just been built, the text that may stand in for it."""
    tensors = {name: one for name, one in model.state_dict().items() if isinstance(one, Tensor)}
    large = (
        name for name, one in tensors.items() if not is_lazy(one) and one.numel() > _MAX_VALUES_ALWAYS_STORED
    )
    return {name: stand_in(tensors[name]) for name in large}


def left_out(weights: Mapping[str, Any]) -> dict[str, str]:
    """The stand-ins among a checkpoint's weights. If there are any, the model must be built in full."""
    return {name: one for name, one in weights.items() if isinstance(one, str) and STAND_IN.fullmatch(one)}


def without_frozen(weights: dict[str, Any], model: nn.Module, as_built: Mapping[str, str]) -> dict[str, Any]:
    """Put stand-ins in place of the weights that `model` does not train, and that are still as built."""
    live, smaller = model.state_dict(keep_vars=True) if as_built else {}, copy.copy(weights)
    for name, text in as_built.items():
        is_frozen = name in weights and name in live and not live[name].requires_grad
        if is_frozen and stand_in(whole(weights[name])) == text:
            smaller[name] = text
    return smaller


def with_frozen(weights: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Put the model's own tensors in place of the stand-ins, if they are those that the run had."""
    if not (stand_ins := left_out(weights)):
        return weights
    built, complete = model.state_dict(), copy.copy(weights)
    for name, text in stand_ins.items():
        if not isinstance(built.get(name), Tensor) or stand_in(whole(built[name])) != text:
            problem = f"The checkpoint leaves out the frozen weights, and the model now has another {name}."
            hint = "Build the model again, from the same pretrained weights and seed as for training."
            raise ResumeError(problem, hint)
        complete[name] = whole(built[name])
    return complete


def load_model(model: nn.Module, weights: dict[str, Any]) -> None:
    """Load a checkpoint's weights, also into a sharded model or one whose buffers have other shapes."""
    given = copy.copy(with_frozen(without_wrappers(weights, model), model))
    _resize_and_recast(model, given)
    targets = model.state_dict(keep_vars=True)
    given.update({name: sliced_like(value, targets.get(name)) for name, value in given.items()})
    try:
        model.load_state_dict(given)
    except RuntimeError as error:
        found = "\n".join(f"  {line.strip()[:200]}" for line in str(error).splitlines()[1:4])
        hint = "Restore the model that it was trained with, or start a new run."
        raise ResumeError(f"The checkpoint's weights don't fit the model:\n{found}", hint) from None


def _resize_and_recast(model: nn.Module, weights: dict[str, Any]) -> None:
    """Since the model was built, the run may have made or grown a buffer, or converted 16-bit weights."""
    device = next(model.parameters(), torch.empty(0)).device
    for path, layer in model.named_modules():
        for name, own in (*parameters_dict(layer).items(), *buffers_dict(layer).items()):
            saved = weights.get(f"{path}.{name}".lstrip("."))
            if not isinstance(saved, Tensor) or (own is not None and is_lazy(own)) or is_sharded(own):
                continue
            if name in buffers_dict(layer) and (own is None or own.shape != saved.shape):
                buffers_dict(layer)[name] = saved.to(device if own is None else own.device, copy=True)
            elif own is not None and own.dtype in SIXTEEN_BITS and saved.dtype is torch.float32:
                own.data = own.data.float()


def plain_state_dict(component: Any, name: str) -> Any:
    """A copy of a task's or a callback's `state_dict()`, or None if it has none."""
    if not hasattr(component, "state_dict"):
        return None
    return as_plain(component.state_dict(), f"{name}'s state_dict()")


def load_component(component: Any, state: Any) -> None:
    if state is not None and hasattr(component, "load_state_dict"):
        component.load_state_dict(copy.deepcopy(state))


def load_task(task: Any, state: Any, device: torch.device) -> None:
    """Load a task's state, and move it to the device: a task may keep the CPU tensors that it is given."""
    if state is not None:
        load_component(task, state)
        move_task(task, device)


class BufferBackup:
    """A copy of a model's buffers, to undo what the forward pass of a skipped step did to them."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = {
            f"{path}.{name}": (layer, name)
            for path, layer in model.named_modules()
            for name, _ in buffers_dict(layer).items()
        }
        self._statistics = [place for place in self._slots.values() if place[1].startswith("running_")]
        self._held: dict[str, Tensor | None] = {}
        self._copies: dict[str, Tensor] = {}
        # Checkpoints keep this, or what is restored would depend on where a run was resumed.
        self.constants: list[str] | None = None

    def statistics(self) -> list[Tensor]:
        """The running means and variances. Other buffers aren't checked for Inf, as a mask may hold it."""
        held = (buffer_of(layer, name) for layer, name in self._statistics)
        present = (one for one in held if one is not None and not is_lazy(one))
        return [one for one in present if one.is_floating_point() or one.is_complex()]

    def save(self) -> None:
        if self._slots:
            self._copy_buffers()

    @torch.no_grad()
    def _copy_buffers(self) -> None:
        self._held = {key: buffer_of(layer, name) for key, (layer, name) in self._slots.items()}
        present = {
            key: one for key, one in self._held.items() if not (one is None or is_lazy(one) or one.is_sparse)
        }
        if _shapes(present) != _shapes(self._copies):
            self._copies = {key: one.clone() for key, one in present.items()}
            return
        # A GPU copies a list in one kernel only if it is all of one type, and BatchNorm has a counter.
        for dtype in {one.dtype for one in present.values()}:
            keys = [key for key, one in present.items() if one.dtype is dtype]
            foreach_copy([self._copies[key] for key in keys], [present[key] for key in keys])

    @torch.no_grad()
    def restore(self) -> None:
        for key, (layer, name) in self._slots.items():
            held, backup = self._held[key], self._copies.get(key)
            if held is not None and backup is not None and not torch.equal(held, backup):
                held = held.copy_(backup) if held.shape == backup.shape else backup.clone()
            if name in buffers_dict(layer):
                buffers_dict(layer)[name] = held
            # A lazy layer had no statistics yet.
            if held is not None and backup is None and name == "running_mean" and not is_lazy(held):
                getattr(layer, "reset_running_stats", bool)()

    def stop_copying_unchanged(self) -> None:
        """After the first good step, stop copying the large buffers that it left unchanged."""
        if self.constants is None:
            large = [
                key for key, backup in self._copies.items() if backup.numel() > _MAX_VALUES_ALWAYS_COPIED
            ]
            self.ignore([key for key in large if self._is_unchanged(key)])

    def _is_unchanged(self, key: str) -> bool:
        layer, name = self._slots[key]
        now = buffer_of(layer, name)
        return now is not None and not name.startswith("running_") and torch.equal(now, self._copies[key])

    def ignore(self, constants: list[str] | None) -> None:
        self.constants = constants
        for key in constants or ():
            self._slots.pop(key, None)


def _shapes(tensors: dict[str, Tensor]) -> list[tuple[str, torch.Size]]:
    return [(key, tensor.shape) for key, tensor in tensors.items()]


class NonPersistentBuffers:
    """The buffers that a state_dict leaves out. Those that the run has changed are saved all the same."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._as_built = {path: (ref(one), tensor_version(one)) for path, one in self._held()}

    def _held(self) -> Iterator[tuple[str, Tensor]]:
        for path, layer in self._model.named_modules():
            for name in sorted(non_persistent_buffers(layer)):
                if (buffer := buffer_of(layer, name)) is not None and not is_lazy(buffer):
                    yield f"{path}.{name}", buffer

    def changed(self) -> dict[str, Tensor]:
        def is_as_built(path: str, buffer: Tensor) -> bool:
            built, version = self._as_built.get(path, (lambda: None, 0))
            return built() is buffer and version == tensor_version(buffer)

        return {path: one for path, one in self._held() if not is_as_built(path, one)}

    def restore(self, saved: Mapping[str, Tensor], device: torch.device) -> None:
        layers = dict(self._model.named_modules())
        for path, value in saved.items():
            owner, _, name = path.rpartition(".")
            if owner in layers and name in non_persistent_buffers(layers[owner]):
                buffers_dict(layers[owner])[name] = value.to(device, copy=True)


class FreezeState:
    """Tracks `requires_grad` and `training`, which callbacks change to freeze or unfreeze layers.

    Only the flags that the run has changed are saved, so that an edit to the model's code takes effect.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._as_built = {(kind, name): getattr(part, kind) for (kind, name), part in self._parts().items()}
        frozen = frozen_parts(model)
        self._frozen = {name: part for name, part in model.named_modules() if part in frozen}

    def train_unfrozen(self) -> None:
        """Put a part that a callback has unfrozen in train mode, unless its mode was changed too."""
        for name, part in self._frozen.items():
            if ("training", name) in self._as_built and trains(part):
                set_train_mode(part)
                self.record_changes()

    def _parts(self) -> dict[tuple[str, str], Any]:
        weights = {("requires_grad", name): part for name, part in self._model.named_parameters()}
        return weights | {("training", name): part for name, part in self._model.named_modules()}

    def record_changes(self) -> dict[str, dict[str, bool]]:
        """Return the present value of each flag that has ever been seen to differ from the built model's."""
        changes: dict[str, dict[str, bool]] = {}
        for (kind, name), part in self._parts().items():
            if getattr(part, kind) != self._as_built.get((kind, name)):
                self._as_built.pop((kind, name), None)
                changes.setdefault(kind, {})[name] = getattr(part, kind)
        return changes

    def restore(self, changes: Mapping[str, Mapping[str, bool]]) -> None:
        for (kind, name), part in self._parts().items():
            if name in changes.get(kind, {}):
                self._as_built.pop((kind, name), None)
                setattr(part, kind, changes[kind][name])


def random_state(device: torch.device) -> dict[str, Any]:
    """The state of Python's, numpy's and torch's global generators, as a checkpoint stores it."""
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


def freeze_task(task: Any, model: nn.Module) -> None:
    """Freeze the parameters that the task holds and the model does not."""
    for parameter in {one for _, one in all_parameters(task)} - set(model.parameters()):
        parameter.requires_grad_(False)


def load_task_weights(task: Any, saved: Mapping[str, Tensor]) -> None:
    with torch.no_grad():
        for name, parameter in all_parameters(task):
            if name in saved and saved[name].shape == parameter.shape:
                parameter.copy_(saved[name])


class TaskWeights:
    """The parameters that the task holds outside the model, which DDP does not see."""

    def __init__(self, task: Any, model: nn.Module, optimizers: Iterable[Optimizer], ranks: Ranks) -> None:
        self._ranks = ranks
        optimized = {one for each in optimizers for group in each.param_groups for one in group["params"]}
        of_model, own = set(model.parameters()), own_parameters(task)
        held = {name: one for name, one in all_parameters(task) if one not in of_model}
        self.trained = {name: one for name, one in held.items() if one in optimized}
        # A layer in eval mode, such as a teacher, is meant to stay as it is.
        meant = {
            *own.values(),
            *(one for part in modules_of(task) if part.training for one in part.parameters()),
        }
        self._unoptimized = {name: one for name, one in held.items() if one in meant - optimized}
        # A task's own step computes gradients only for what is optimised, so `after_backward` would miss it.
        for name in own.keys() & self._unoptimized.keys() if members_of(task).step else ():
            raise _never_trained(name)
        ranks.copy_from_main(self.trained.values())

    def after_backward(self) -> None:
        """Average their gradients over the ranks. Refuse one that has a gradient but no optimiser."""
        for name, parameter in self._unoptimized.items():
            if parameter.grad is not None:
                raise _never_trained(name)
        self._unoptimized = {}
        if self.trained:
            self._ranks.average_gradients([one for one in self.trained.values() if one.requires_grad])


def _never_trained(name: str) -> SettingError:
    problem = f"holds {name}, which requires a gradient, but is in no optimiser"
    to_train = "To train it, move it into the model, or list it in the task's optimizers()."
    return SettingError("task.name", f"{problem}. {to_train} To keep it fixed, call requires_grad_(False).")
