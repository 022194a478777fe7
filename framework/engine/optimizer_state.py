"""The optimisers' part of a checkpoint. It names their parameters, which torch's own state only numbers."""

import copy
import logging
from collections.abc import Mapping
from itertools import count, islice
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from framework.engine.plain import as_plain, digest
from framework.engine.schedules import PEAK_RATE
from framework.engine.sharding import is_sharded, sliced_like
from framework.host.errors import ResumeError

log = logging.getLogger("crosstrain")
# Options whose state torch makes only in a parameter's first step.
_NEED_STATE = "amsgrad", "centered", "momentum", "fused", "capturable"
Given = Mapping[str, list[dict[str, Any]]]


def given_settings(optimizers: Mapping[str, Optimizer]) -> Given:
    """Each group's settings as it was built, before a schedule or callback changes them."""
    return {
        name: [
            {k: copy.deepcopy(v) for k, v in _without_code(group).items() if k != "params"}
            for group in one.param_groups
        ]
        for name, one in optimizers.items()
    }


def optimizers_state(optimizers: Mapping[str, Optimizer], model: nn.Module, given: Given) -> dict[str, Any]:
    states = {name: optimizer.state_dict() for name, optimizer in optimizers.items()}
    for state in states.values():
        state["param_groups"] = [_without_code(group) for group in state["param_groups"]]
    return {
        "optimizers": states,
        "optimized": {
            name: {**_layout(one, model), "given": given[name]} for name, one in optimizers.items()
        },
    }


def _without_code(group: Mapping[str, Any]) -> dict[str, Any]:
    """A function among the settings can't be stored, and is there again when the optimiser is built."""
    return {name: value for name, value in group.items() if not callable(value)}


def _layout(optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    groups = [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]
    return {"kind": type(optimizer).__name__, "groups": groups}


def load_optimizers(
    optimizers: Mapping[str, Optimizer],
    model: nn.Module,
    saved: Mapping[str, Any],
    given: Given,
    lenient: bool,
) -> bool:
    """Returns whether each has its state back."""
    # State follows a weight whose type has changed, and otherwise keeps its own.
    stored, fit = saved["model"], True
    recast: set[Tensor] = {
        one
        for name, one in model.named_parameters()
        if getattr(stored.get(name), "dtype", one.dtype) != one.dtype
    }
    for name, optimizer in optimizers.items():
        layout = saved["optimized"].get(name)
        if layout and _made_to_fit(optimizer, model, layout):
            _load(optimizer, saved["optimizers"][name], recast)
            _retune(optimizer, layout["given"], given[name])
        elif lenient:
            fit = False
            log.warning("The optimiser %s is not the checkpoint's, so it starts with no state.", name)
        else:
            problem = f"The optimiser {name} differs from the checkpoint's in its kind or parameters"
            raise ResumeError(f"{problem}. Restore it, or pass --allow-changes to start it with no state.")
    return fit


def _made_to_fit(optimizer: Optimizer, model: nn.Module, layout: Mapping[str, Any]) -> bool:
    now, parameters = _layout(optimizer, model), dict(model.named_parameters())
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
    own = {number: _own(values, parameters.get(number)) for number, values in state["state"].items()}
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


def _retune(optimizer: Optimizer, before: list[dict[str, Any]], now: list[dict[str, Any]]) -> None:
    """A setting that the user has changed overrides the saved one; the rest stay as the run left them."""
    for group, old, new in zip(optimizer.param_groups, before, now, strict=False):
        for key in new.keys() & old.keys():
            if digest(as_plain(new[key], key)) != digest(old[key]):
                group[key] = copy.deepcopy(new[key])
                if key == "lr":
                    group.pop(PEAK_RATE, None)
                elif key in _NEED_STATE and new[key] and not old[key] and optimizer.state:
                    log.warning("With %s turned on, the optimiser starts with no state.", key)
                    optimizer.state.clear()


def _own(values: Any, parameter: Tensor | None) -> Any:
    """A copy, since torch keeps the tensors that it is given."""
    if not is_sharded(parameter):
        return copy.deepcopy(values)
    sliced = {name: sliced_like(value, parameter) for name, value in values.items()}
    return {name: value if is_sharded(value) else copy.deepcopy(value) for name, value in sliced.items()}
