"""Optimisers: building them, Muon, their fused kernels, and their state in checkpoints."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import compress, count, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import ParamsT

from framework.config.fields import choice_hint, format_value
from framework.config.imports import call_with_args, import_callable
from framework.config.schema import OptimizerConfig, ParameterGroupConfig
from framework.engine.devices import (
    fused_sgd,
    has_step_hooks,
)
from framework.engine.distributed import is_sharded, sliced_like, whole
from framework.engine.model_state import as_plain, digest
from framework.engine.schedules import PEAK_LR
from framework.host.errors import InputError, ResumeError, SettingError, suggestion
from framework.tasks.base import members_of, own_parameters

log = logging.getLogger("crosstrain")

# Muon's published coefficients. They leave singular values near 1, not at it, in very few steps.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
# Each step on the Gram matrix alone multiplies its rounding errors by about 12.
_MAX_STEPS_ON_GRAM = 3

_KEY = "training.optimizer"
_SGD_LR = 0.1

# A weight's shape and strides.
_Layout = tuple[torch.Size, tuple[int, ...]]

# Options whose state torch makes only in a parameter's first step.
_NEED_STATE = "amsgrad", "centered", "momentum", "fused", "capturable"
GroupSettings = Mapping[str, list[dict[str, Any]]]


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


def clear_gradients(optimizers: Iterable[Optimizer]) -> None:
    """As zero_grad does, which takes several times as long over a small model."""
    for parameter in parameters_of(optimizers):
        parameter.grad = None


def build_optimizers(settings: OptimizerConfig, model: nn.Module, task: Any) -> dict[str, Optimizer]:
    """Build the task's own optimisers if it has any, or else those of `training.optimizer`."""
    optimizers = _create_optimizers(settings, model, task)
    if settings.no_decay:
        hint = "Take another, or set it to false."
        decaying = [
            one for one in optimizers.values() if any(g.get("weight_decay") for g in one.param_groups)
        ]
        for group in _split_groups(decaying, _without_decay(model), f"{_KEY}.no_decay", hint):
            group["weight_decay"] = 0.0
    _apply_groups(settings.groups, list(optimizers.values()), model)
    if (factor := settings.bias_lr_factor) != 1:
        _scale_bias_lr(optimizers.values(), model, factor)
    return optimizers


def _create_optimizers(settings: OptimizerConfig, model: nn.Module, task: Any) -> dict[str, Optimizer]:
    if from_task := members_of(task).optimizers:
        return _named("task.name", from_task(model))
    parameters = list(dict.fromkeys([*_weights(model), *own_parameters(task).values()]))
    if not any(parameter.requires_grad for parameter in parameters):
        raise SettingError("model.name", "has no parameters to train. Leave some with requires_grad=True.")
    typed = settings.model_dump(include={"lr", "momentum", "weight_decay"}, exclude_none=True)
    # YAML has no tuples, and some optimisers insist on one for betas.
    args = typed | {name: tuple(v) if isinstance(v, list) else v for name, v in settings.args.items()}
    name = settings.name.lower()
    if ":" in name:
        factory = import_callable(f"{_KEY}.name", settings.name)
        return _named(f"{_KEY}.name", call_with_args(_KEY, factory, args, parameters))
    kinds = {kind.__name__.lower(): kind for kind in vars(torch.optim).values() if _is_optimizer(kind)}
    if name not in kinds and name != "muon":
        hint = choice_hint(name, sorted({*kinds, "muon"}))
        raise SettingError(f"{_KEY}.name", f"can't be {settings.name}. {hint}")
    try:
        if name == "muon":
            return _named(_KEY, call_with_args(_KEY, muon, args, model, parameters))
        defaults = {"lr": _SGD_LR} if name == "sgd" else {}
        return {name: call_with_args(_KEY, kinds[name], defaults | args, parameters)}
    except InputError:
        raise
    except (ValueError, TypeError, RuntimeError, IndexError) as error:
        raise SettingError(_KEY, f"does not fit {settings.name}: {error}. Change that argument.") from None


def _weights(model: nn.Module) -> list[nn.Parameter]:
    """Frozen ones too: they get no gradient and so no update, until a callback unfreezes them."""
    return [one for one in model.parameters() if one.is_floating_point() or one.is_complex()]


def _is_optimizer(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer


def _named(key: str, given: Any) -> dict[str, Optimizer]:
    listed = given if isinstance(given, list | tuple) else [given]
    named = dict(given) if isinstance(given, Mapping) else {str(n): one for n, one in enumerate(listed)}
    if not named or not all(isinstance(one, Optimizer) for one in named.values()):
        hint = "Return a torch.optim.Optimizer, or a dict or list of them."
        raise SettingError(key, f"gave a {type(given).__name__} in place of optimisers. {hint}")
    return named


def scale_lr(optimizers: Iterable[Optimizer], backbone: Set[Tensor], factor: float) -> None:
    """Multiply the learning rate of the backbone's parameters by `factor`."""
    hint = "Take another optimiser, or use model.freeze_backbone."
    for group in _split_groups(optimizers, backbone, "model.backbone_lr_factor", hint):
        group["lr"] = group["lr"] * factor


def _norm_layers(model: nn.Module) -> Iterator[nn.Module]:
    # By name, as the LayerNorm2d of other libraries need have no parent in common with torch's.
    return (one for one in model.modules() if any("Norm" in kind.__name__ for kind in type(one).__mro__))


def norm_biases(model: nn.Module) -> set[Any]:
    """The biases of the normalisation layers."""
    return {one.bias for one in _norm_layers(model) if isinstance(getattr(one, "bias", None), nn.Parameter)}


def _without_decay(model: nn.Module) -> set[Any]:
    biases = {one for name, one in model.named_parameters() if "bias" in name.rpartition(".")[2].split("_")}
    # Not all of a layer's own: torchvision's Conv2dNormActivation holds a convolution.
    return biases | {one for layer in _norm_layers(model) for one in layer.parameters(recurse=False)}


def _apply_groups(groups: list[ParameterGroupConfig], optimizers: list[Optimizer], model: nn.Module) -> None:
    """Give the parameters that each entry names its settings. A later entry overrides an earlier one."""
    named = list(model.named_parameters(remove_duplicate=False))
    for number, entry in enumerate(groups):
        key, chosen = f"{_KEY}.groups.{number}", set[Any]()
        for pattern in entry.params:
            found = {
                one for name, one in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
            }
            if not found:
                layers = [name for name, _ in model.named_modules()]
                hint = (
                    suggestion(pattern, layers) or f"Its first parameter is {named[0][0]}, and * is any text."
                )
                raise SettingError(f"{key}.params", f"has {pattern}, which is not in the model. {hint}")
            chosen |= found
        own = entry.args | entry.model_dump(include={"lr", "weight_decay"}, exclude_none=True)
        for group in _split_groups(optimizers, chosen, key, "Take another optimiser."):
            for name in sorted(own.keys() - (group.keys() - {"params", "param_names"})):
                raise SettingError(
                    key, f"sets {name}, which the optimiser lacks. {choice_hint(name, list(group)[1:])}"
                )
            group |= {name: tuple(value) if isinstance(value, list) else value for name, value in own.items()}


def _scale_bias_lr(optimizers: Iterable[Optimizer], model: nn.Module, factor: float) -> None:
    biases = norm_biases(model)
    for group in _split_groups(optimizers, biases, f"{_KEY}.bias_lr_factor", "Take another, or set it to 1."):
        group["lr"] = group["lr"] * factor
        # A step's decay is the product of the two, and it must not grow with the rate.
        if group.get("weight_decay"):
            group["weight_decay"] = group["weight_decay"] / factor


def _split_groups(
    optimizers: Iterable[Optimizer], chosen: Set[Any], key: str, hint: str
) -> Iterator[dict[str, Any]]:
    """Move `chosen` to groups of their own, and yield those. The rest stay first, so their lr is logged."""
    for optimizer in optimizers:
        for group in list(optimizer.param_groups):
            moves = [parameter in chosen for parameter in group["params"]]
            if not any(moves):
                continue
            if group.get("lr") is None or isinstance(optimizer, torch.optim.LBFGS):
                problem = f"needs a rate for each group of parameters, which {type(optimizer).__name__} lacks"
                raise SettingError(key, f"{problem}. {hint}")
            if not all(moves):
                rest, group = group, dict(group)
                for name in {"params", "param_names"} & group.keys():
                    rest[name] = [one for one, moved in zip(group[name], moves, strict=True) if not moved]
                    group[name] = list(compress(group[name], moves))
                optimizer.param_groups.append(group)
            yield group


# Muon


class Muon(Optimizer):
    """Nesterov momentum whose update is orthogonalised, one row for each output channel.

    With `fixed_norm`, a weight is first rescaled so that its rows have length 1 on average. That suits
    layers followed by a normalisation, whose scale would otherwise grow and slow their learning.

    The method is Keller Jordan's: https://kellerjordan.github.io/posts/muon/
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        ns_steps: int = 5,
        fixed_norm: bool = False,
    ) -> None:
        if not isinstance(ns_steps, int) or ns_steps < 1:
            raise ValueError(f"ns_steps must be a whole number of 1 or more, not {ns_steps!r}")
        settings = {"momentum": momentum, "weight_decay": weight_decay, "ns_steps": ns_steps}
        super().__init__(params, {"lr": lr, "fixed_norm": fixed_norm, **settings})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        # As for torch's fused optimisers: 1 on the device, if this step is to change nothing.
        found_inf = getattr(self, "found_inf", None)
        skip = None if found_inf is None else found_inf.bool()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._update(weight, weight.grad, group, skip)
        return loss

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any], skip: Tensor | None) -> None:
        state = self.state[weight]
        if not state:
            state["velocity"] = torch.zeros_like(weight)
        velocity = state["velocity"].mul(group["momentum"]).add_(gradient)
        direction = whole(gradient.add(velocity, alpha=group["momentum"])).flatten(1)
        moved = weight
        if group["fixed_norm"]:
            moved = moved * (len(weight) ** 0.5 / whole(weight).norm().clamp_min(1e-12))
        if group["weight_decay"]:
            moved = moved * (1 - group["lr"] * group["weight_decay"])
        update = orthogonalize(direction, group["ns_steps"]).reshape(weight.shape)
        moved = moved.sub(sliced_like(update, weight), alpha=group["lr"])
        for old, new in (state["velocity"], velocity), (weight, moved):
            if skip is None:
                old.copy_(new)
            else:
                torch.where(skip, old, new, out=old)


def orthogonalize(matrix: Tensor, steps: int) -> Tensor:
    """Move every singular value towards 1 by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, steps).T
    native_bf16 = matrix.is_cuda and torch.cuda.get_device_capability(matrix.device)[0] >= 8
    result: Tensor = (matrix / (matrix.norm() + 1e-7)).to(torch.bfloat16 if native_bf16 else torch.float32)
    # Filters are wide, so their Gram matrix is much the smaller. bf16 is too coarse to work on that.
    at_once = 1 if native_bf16 or matrix.shape[1] < 2 * matrix.shape[0] else _MAX_STEPS_ON_GRAM
    with torch.autocast(matrix.device.type, enabled=False):
        for done in range(0, steps, at_once):
            result = _iterate(result, min(at_once, steps - done))
    return result.to(matrix.dtype)


def _iterate(matrix: Tensor, steps: int) -> Tensor:
    """Each step multiplies by a polynomial of the Gram matrix. The matrix meets only their product."""
    linear, cubic, quintic = _NEWTON_SCHULZ
    gram = matrix @ matrix.T
    latest = product = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
    if steps == 1:
        return torch.addmm(matrix, product, matrix, beta=linear)
    latest.diagonal().add_(linear)
    for _ in range(steps - 1):
        gram = latest @ gram @ latest
        latest = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        latest.diagonal().add_(linear)
        product = latest @ product
    return product @ matrix


def muon(
    model: nn.Module,
    parameters: list[Tensor],
    lr: float = 0.02,
    momentum: float = 0.95,
    weight_decay: float = 0.0,
    ns_steps: int = 5,
    fixed_norm: bool = False,
    other: str = "adamw",
    other_lr: float = 1e-3,
    other_momentum: float = 0.9,
    other_weight_decay: float = 0.0,
) -> dict[str, Optimizer]:
    """Muon for filters and hidden matrices; the `other` optimiser for the rest, which Muon does not suit."""
    if other not in (known := ["adamw", "sgd"]):
        raise SettingError(
            f"{_KEY}.args.other", f"can't be {format_value(other)}. {choice_hint(str(other), known)}"
        )
    kinds = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
    weights = [layer.weight for layer in model.modules() if isinstance(layer, kinds)]
    tables = [layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)]
    # The last layer is taken to be the output.
    hidden = set(weights) - set(weights[-1:]) - set(tables)
    optimizers: dict[str, Optimizer] = {}
    if filters := [parameter for parameter in parameters if parameter in hidden]:
        optimizers["muon"] = Muon(filters, lr, momentum, weight_decay, ns_steps, fixed_norm)
    if others := [parameter for parameter in parameters if parameter not in hidden]:
        shared: dict[str, Any] = {"lr": other_lr, "weight_decay": other_weight_decay}
        optimizers[other] = (
            torch.optim.AdamW(others, betas=(float(other_momentum), 0.999), **shared)
            if other == "adamw"
            else torch.optim.SGD(others, momentum=other_momentum, nesterov=other_momentum > 0, **shared)
        )
    return optimizers


# Fused kernels, which can skip a step without the host knowing


_FUSABLE = SGD, Adam, AdamW, Muon


def ready_to_fuse(optimizers: Iterable[Optimizer], device: torch.device) -> list[Tensor] | None:
    """Return all gradients if every optimiser can take this step with fused kernels, and otherwise None.

    It is asked in each step, since callbacks may change the optimisers.
    """
    if device.type not in ("cpu", "cuda"):
        return None
    gradients = []
    for optimizer in optimizers:
        # Neither a hook nor one of torch's schedulers, which wrap `step`, must ever see a bad step.
        if type(optimizer) not in _FUSABLE or has_step_hooks(optimizer) or "step" in vars(optimizer):
            return None
        for group in optimizer.param_groups:
            if _forbids_fusion(group):
                return None
            needs_momentum = type(optimizer) is SGD and group["momentum"]
            for weight in group["params"]:
                if (gradient := weight.grad) is None:
                    continue
                if not _is_plain(weight, device):
                    return None
                layout = weight.shape, weight.stride()
                if (gradient := _gradient_in_layout(weight, layout, gradient)) is None:
                    return None
                state = optimizer.state[weight] if needs_momentum else optimizer.state.get(weight)
                if state is not None and not _prepare_for_fusion(state, weight, layout, needs_momentum):
                    return None
                gradients.append(gradient)
    return gradients


def step_fused(optimizer: Optimizer, found_inf: Tensor) -> None:
    """Step after `ready_to_fuse`. Nothing changes if `found_inf` is 1, which only the device need know."""
    if type(optimizer) is SGD:
        _step_sgd(optimizer, found_inf)
        return
    # Marked only for the step, so that a checkpoint goes on wherever these kernels are missing.
    groups = [group for group in optimizer.param_groups if group.get("fused", True) is None]
    for group in groups:
        group["fused"] = True
    # The name under which torch's loss scaler tells them the same.
    vars(optimizer)["found_inf"] = found_inf
    try:
        optimizer.step()
    finally:
        del vars(optimizer)["found_inf"]
        for group in groups:
            group["fused"] = None


def _step_sgd(optimizer: SGD, found_inf: Tensor) -> None:
    """Call SGD's kernel directly. The Python in its `step` is a seventh of a tiny model's step."""
    state = optimizer.state
    # Quicker to enter than no_grad.
    with torch.set_grad_enabled(False):
        for group in optimizer.param_groups:
            if weights := [one for one in group["params"] if one.grad is not None]:
                fused_sgd(
                    weights,
                    [weight.grad for weight in weights],
                    [state[weight]["momentum_buffer"] for weight in weights] if group["momentum"] else [],
                    lr=group["lr"],
                    momentum=group["momentum"],
                    dampening=group["dampening"],
                    weight_decay=group["weight_decay"],
                    nesterov=group["nesterov"],
                    maximize=group["maximize"],
                    is_first_step=False,
                    found_inf=found_inf,
                )


def _forbids_fusion(group: dict[str, Any]) -> bool:
    """The user has chosen other kernels, or has dampening, under which the first momentum is not zero."""
    chosen = group.get("fused") is False or group.get("foreach") is not None or group.get("differentiable")
    # The kernels refuse a 1 for true, which the others take.
    flags = group.get("nesterov", False), group.get("amsgrad", False), group.get("maximize", False)
    return bool(chosen or group.get("dampening") or {*map(type, flags)} != {bool})


def _is_plain(weight: Tensor, device: torch.device) -> bool:
    """Whether the fused kernels take this weight."""
    if type(weight) is not nn.Parameter or weight.dtype is not torch.float32 or weight.device != device:
        return False
    return weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)


def _gradient_in_layout(weight: Tensor, layout: _Layout, gradient: Tensor) -> Tensor | None:
    """Fused kernels need a weight, its gradient and its state in one layout. Those for a CPU never check."""
    if not _has_layout(gradient, layout):
        if gradient.layout is not torch.strided or gradient.dtype is not weight.dtype:
            return None
        # As that of a 1 x 1 filter under channels-last: older CUDA kernels mind the strides of any axis.
        axes = zip(weight.shape, weight.stride(), gradient.stride(), strict=True)
        if gradient.shape != weight.shape or any(size > 1 and one != other for size, one, other in axes):
            return None
        weight.grad = gradient = gradient.as_strided(weight.shape, weight.stride())
    return gradient


def _prepare_for_fusion(state: dict[str, Any], weight: Tensor, layout: _Layout, needs_momentum: bool) -> bool:
    # Fused SGD would start from memory that is not cleared, and keep that if it leaves its step out.
    if needs_momentum and state.get("momentum_buffer") is None:
        state["momentum_buffer"] = torch.zeros_like(weight)
    for name, value in state.items():
        if not isinstance(value, Tensor):
            continue
        if name == "step":
            # Other kernels keep it on the CPU, and so does a checkpoint.
            if value.device != weight.device or value.dtype is not torch.float32:
                state[name] = value.to(weight)
        elif not _has_layout(value, layout):
            if value.shape != weight.shape:
                return False
            state[name] = torch.empty_like(weight).copy_(value.to_dense())
    return True


def _has_layout(tensor: Tensor, layout: _Layout) -> bool:
    is_plain = tensor.layout is torch.strided and tensor.dtype is torch.float32
    return is_plain and (tensor.shape, tensor.stride()) == layout


# Saving and loading


class OptimizerModes:
    """Calls `train()` and `eval()` on the optimisers that have them, such as the schedule-free ones."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._optimizers: list[Any] = [
            one for one in optimizers if all(callable(getattr(one, name, None)) for name in ("train", "eval"))
        ]
        self.changes_weights = bool(self._optimizers)
        # A copy, while in eval mode: switching back and forth rounds, which must not change the result.
        self.train_weights: dict[int, Tensor] | None = None

    def eval(self) -> None:
        if self._optimizers and self.train_weights is None:
            numbered = enumerate(parameters_of(self._optimizers))
            self.train_weights = {
                number: one.detach().clone() for number, one in numbered if one.requires_grad
            }
            for optimizer in self._optimizers:
                optimizer.eval()

    @torch.no_grad()
    def train(self, saved: Mapping[int, Tensor] | None = None) -> None:
        """`saved` is what `train_weights` held in a checkpoint."""
        for optimizer in self._optimizers:
            optimizer.train()
        weights, self.train_weights = (self.train_weights or {}) if saved is None else saved, None
        for number, parameter in enumerate(parameters_of(self._optimizers)):
            if number in weights:
                value = weights[number]
                parameter.copy_(value if saved is None else sliced_like(value, parameter))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.train_weights is None
        self.eval()
        try:
            yield
        finally:
            if was_training:
                self.train()


def initial_settings(optimizers: Mapping[str, Optimizer]) -> GroupSettings:
    """Each group's settings as it was built, before a schedule or callback changes them."""
    return {
        name: [
            {k: copy.deepcopy(v) for k, v in _without_code(group).items() if k != "params"}
            for group in one.param_groups
        ]
        for name, one in optimizers.items()
    }


def optimizers_state(
    optimizers: Mapping[str, Optimizer], model: nn.Module, given: GroupSettings
) -> dict[str, Any]:
    states = {name: optimizer.state_dict() for name, optimizer in optimizers.items()}
    for state in states.values():
        state["param_groups"] = [_without_code(group) for group in state["param_groups"]]
    return {
        "optimizers": states,
        "optimized": {
            name: {**_describe(one, model), "given": given[name]} for name, one in optimizers.items()
        },
    }


def _without_code(group: Mapping[str, Any]) -> dict[str, Any]:
    """A function among the settings can't be stored, and is there again when the optimiser is built."""
    return {name: value for name, value in group.items() if not callable(value)}


def _describe(optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    groups = [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]
    return {"kind": type(optimizer).__name__, "groups": groups}


def load_optimizers(
    optimizers: Mapping[str, Optimizer],
    model: nn.Module,
    saved: Mapping[str, Any],
    given: GroupSettings,
    lenient: bool,
) -> bool:
    """Load the optimisers' state from a checkpoint. Return False if `lenient` let one start afresh."""
    # State follows a weight whose type has changed, and otherwise keeps its own.
    stored, fit = saved["model"], True
    recast: set[Tensor] = {
        one
        for name, one in model.named_parameters()
        if getattr(stored.get(name), "dtype", one.dtype) != one.dtype
    }
    for name, optimizer in optimizers.items():
        layout = saved["optimized"].get(name)
        if layout and _match_groups(optimizer, model, layout):
            _load(optimizer, saved["optimizers"][name], recast)
            _apply_changed_settings(optimizer, layout["given"], given[name])
        elif lenient:
            fit = False
            log.warning("The optimiser %s is not the checkpoint's, so it starts with no state.", name)
        else:
            problem = f"The optimiser {name} differs from the checkpoint's in its kind or parameters"
            raise ResumeError(f"{problem}. Restore it, or pass --allow-changes to start it with no state.")
    return fit


def _match_groups(optimizer: Optimizer, model: nn.Module, layout: Mapping[str, Any]) -> bool:
    """Whether the optimiser has the checkpoint's parameters. It adds the groups that the run had added."""
    now, parameters = _describe(optimizer, model), dict(model.named_parameters())
    # Such as a callback adds when it unfreezes layers.
    added = layout["groups"][len(now["groups"]) :]
    # A task's parameters have no name here, and come last. New ones start with no state.
    groups = [
        names[: len(before)] if set(names[len(before) :]) == {None} else names
        for names, before in zip(now["groups"], layout["groups"] + now["groups"], strict=False)
    ]
    fits = (now["kind"], groups + added) == (layout["kind"], layout["groups"])
    if not (fits and all(name in parameters for group in added for name in group)):
        return False
    for group in added:
        optimizer.add_param_group({"params": [parameters[name] for name in group]})
    return True


def _load(optimizer: Optimizer, state: Mapping[str, Any], recast: set[Tensor]) -> None:
    parameters, groups = dict[Any, Tensor](), []
    unused = count(1 + max((n for group in state["param_groups"] for n in group["params"]), default=0))
    for built, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
        numbers = [*saved["params"], *islice(unused, len(built["params"]) - len(saved["params"]))]
        parameters |= zip(numbers, built["params"], strict=True)
        code = {name: value for name, value in built.items() if callable(value)}
        groups.append({**code, **saved, "params": numbers})
    own = {number: _local_copy(values, parameters.get(number)) for number, values in state["state"].items()}
    optimizer.load_state_dict({**state, "state": own, "param_groups": groups})
    for number, parameter in parameters.items():
        if number in own and parameter not in recast and parameter in optimizer.state:
            optimizer.state[parameter] = _as_saved(optimizer.state[parameter], own[number])


def _as_saved(loaded: Any, saved: Any) -> Any:
    """torch casts state to its parameter's type, integers too, and older releases garble text."""
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return {name: _as_saved(value, saved.get(name)) for name, value in loaded.items()}
    if isinstance(loaded, list | tuple) and isinstance(saved, list | tuple) and len(loaded) == len(saved):
        return type(loaded)(map(_as_saved, loaded, saved))
    return saved if isinstance(saved, str | bytes) else loaded


def _apply_changed_settings(
    optimizer: Optimizer, before: list[dict[str, Any]], now: list[dict[str, Any]]
) -> None:
    """A setting that the user has changed overrides the saved one; the rest stay as the run left them."""
    for group, old, new in zip(optimizer.param_groups, before, now, strict=False):
        for key in new.keys() & old.keys():
            if digest(as_plain(new[key], key)) != digest(old[key]):
                group[key] = copy.deepcopy(new[key])
                if key == "lr":
                    group.pop(PEAK_LR, None)
                elif key in _NEED_STATE and new[key] and not old[key] and optimizer.state:
                    log.warning("With %s turned on, the optimiser starts with no state.", key)
                    optimizer.state.clear()


def _local_copy(values: Any, parameter: Tensor | None) -> Any:
    """A copy, since torch keeps the tensors that it is given."""
    if not is_sharded(parameter):
        return copy.deepcopy(values)
    sliced = {name: sliced_like(value, parameter) for name, value in values.items()}
    return {name: value if is_sharded(value) else copy.deepcopy(value) for name, value in sliced.items()}
