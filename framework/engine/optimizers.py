"""From the `optimizer` section, or from the task, to the run's optimisers by name."""

from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.config import schema
from framework.config.references import call, resolve
from framework.config.values import choice_hint, shown
from framework.engine.muon import Muon
from framework.engine.task_weights import own_parameters
from framework.host.errors import InputError, SettingError

KEY = "training.optimizer"
SGD_RATE = 0.1


def build_optimizers(settings: schema.Optimizer, model: nn.Module, task: Any) -> dict[str, Optimizer]:
    optimizers = _built(settings, model, task)
    if (factor := settings.bias_lr_factor) != 1:
        _hasten_biases(optimizers.values(), model, factor)
    return optimizers


def _built(settings: schema.Optimizer, model: nn.Module, task: Any) -> dict[str, Optimizer]:
    if callable(getattr(task, "optimizers", None)):
        return _named("task.name", task.optimizers(model))
    parameters = list(dict.fromkeys([*_weights(model), *own_parameters(task).values()]))
    if not any(parameter.requires_grad for parameter in parameters):
        raise SettingError("model.name", "has no parameters to train. Leave some with requires_grad=True.")
    typed = settings.model_dump(include={"lr", "momentum", "weight_decay"}, exclude_none=True)
    # YAML has no tuples, and some optimisers insist on one for betas.
    args = typed | {name: tuple(v) if isinstance(v, list) else v for name, v in settings.args.items()}
    name = settings.name.lower()
    if ":" in name:
        return _named(f"{KEY}.name", call(KEY, resolve(f"{KEY}.name", settings.name), args, parameters))
    kinds = {kind.__name__.lower(): kind for kind in vars(torch.optim).values() if _is_optimizer(kind)}
    if name not in kinds and name != "muon":
        hint = choice_hint(name, sorted({*kinds, "muon"}))
        raise SettingError(f"{KEY}.name", f"can't be {settings.name}. {hint}")
    try:
        if name == "muon":
            return _named(KEY, call(KEY, muon, args, model, parameters))
        return {name: call(KEY, kinds[name], {"lr": SGD_RATE, **args} if name == "sgd" else args, parameters)}
    except InputError:
        raise
    except (ValueError, TypeError, RuntimeError, IndexError) as error:
        raise SettingError(KEY, f"does not fit {settings.name}: {error}. Change that argument.") from None


def slow_down(optimizers: Iterable[Optimizer], backbone: Set[Tensor], factor: float) -> None:
    cure = "Take another optimiser, or use model.freeze_backbone."
    for group in _own_groups(optimizers, backbone, "model.backbone_lr_factor", cure):
        group["lr"] = group["lr"] * factor


def norm_biases(model: nn.Module) -> set[Any]:
    # By name, as the LayerNorm2d of other libraries need have no parent in common with torch's.
    norms = (one for one in model.modules() if any("Norm" in kind.__name__ for kind in type(one).__mro__))
    return {one.bias for one in norms if isinstance(getattr(one, "bias", None), nn.Parameter)}


def _hasten_biases(optimizers: Iterable[Optimizer], model: nn.Module, factor: float) -> None:
    biases = norm_biases(model)
    for group in _own_groups(optimizers, biases, f"{KEY}.bias_lr_factor", "Take another, or set it to 1."):
        group["lr"] = group["lr"] * factor
        # A step's decay is the product of the two, and it must not grow with the rate.
        if group.get("weight_decay"):
            group["weight_decay"] = group["weight_decay"] / factor


def _own_groups(
    optimizers: Iterable[Optimizer], chosen: Set[Any], key: str, cure: str
) -> Iterator[dict[str, Any]]:
    """Moves `chosen` to groups of their own. The rest stay first, so theirs is the rate that is logged."""
    for optimizer in optimizers:
        for group in list(optimizer.param_groups):
            moves = [parameter in chosen for parameter in group["params"]]
            if not any(moves):
                continue
            if group.get("lr") is None or isinstance(optimizer, torch.optim.LBFGS):
                problem = f"needs a rate for each group of parameters, which {type(optimizer).__name__} lacks"
                raise SettingError(key, f"{problem}. {cure}")
            if not all(moves):
                rest, group = group, dict(group)
                for name in {"params", "param_names"} & group.keys():
                    rest[name] = [one for one, moved in zip(group[name], moves, strict=True) if not moved]
                    group[name] = list(compress(group[name], moves))
                optimizer.param_groups.append(group)
            yield group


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
        raise SettingError(f"{KEY}.args.other", f"can't be {shown(other)}. {choice_hint(str(other), known)}")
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


def _weights(model: nn.Module) -> list[nn.Parameter]:
    """Frozen ones too: they get no gradient and so no update, until a callback unfreezes them."""
    return [one for one in model.parameters() if one.is_floating_point() or one.is_complex()]


def _is_optimizer(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer


def _named(key: str, given: Any) -> dict[str, Optimizer]:
    listed = given if isinstance(given, list | tuple) else [given]
    named = dict(given) if isinstance(given, Mapping) else {str(n): one for n, one in enumerate(listed)}
    if not named or not all(isinstance(one, Optimizer) for one in named.values()):
        cure = "Return a torch.optim.Optimizer, or a dict or list of them."
        raise SettingError(key, f"gave a {type(given).__name__} in place of optimisers. {cure}")
    return named
