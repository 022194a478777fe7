"""Everything that a run needs to go on as if it had never stopped: taking it, and putting it back."""

import copy
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from framework.config.changes import LENGTH, settings_of
from framework.engine.optimizer_state import load_optimizers, optimizers_state
from framework.engine.plain import as_plain, digest
from framework.engine.precision import SIXTEEN_BITS
from framework.engine.random_state import random_state, set_random_state
from framework.engine.sharding import is_sharded, sliced_like
from framework.engine.task_weights import load_task_weights
from framework.engine.tasks import move_task
from framework.host.errors import InputError, ResumeError
from framework.loader.keys import key, seed_globals
from framework.models.weights import without_wrappers

if TYPE_CHECKING:
    from framework.engine.loop import Loop


def components_of(loop: "Loop") -> dict[str, Any]:
    named = {f"Callback {number}": callback for number, callback in enumerate(loop.callbacks)}
    return {"The task": loop.run.task, **named}


def state_of(component: Any, name: str) -> Any:
    return (
        as_plain(component.state_dict(), f"{name}'s state_dict()")
        if hasattr(component, "state_dict")
        else None
    )


def check_components(loop: "Loop") -> None:
    """At the start, so that a state that can't be saved does not cost an epoch."""
    as_plain(
        optimizers_state(loop.run.optimizers, loop.run.model, loop.stepper.given)["optimized"], "optimizer"
    )
    for name, component in components_of(loop).items():
        if state_of(component, name) is not None and not hasattr(component, "load_state_dict"):
            problem = f"{name} has a state_dict() but no load_state_dict(), so a resume would start it afresh"
            raise InputError(f"{problem}. Add that method, or rename the other.")


def load_component(component: Any, state: Any) -> None:
    if state is not None and hasattr(component, "load_state_dict"):
        component.load_state_dict(copy.deepcopy(state))


def load_task(task: Any, state: Any, device: torch.device) -> None:
    """The state is on the CPU, and the task may keep its tensors as they come."""
    if state is not None:
        load_component(task, state)
        move_task(task, device)


def capture(loop: "Loop") -> dict[str, Any]:
    """A copy, which later steps don't change. All ranks call this together; the main one's is whole."""
    with loop.stepper.modes.evaluating():
        return _capture(loop)


def _capture(loop: "Loop") -> dict[str, Any]:
    progress, model, ranks = loop.progress, loop.run.model, loop.ranks
    if loop.average:
        loop.average.follow_settings()
    components = [state_of(component, name) for name, component in components_of(loop).items()]
    # A task may hold a whole teacher, so a rank sends only what differs from the main one's.
    digests = ranks.gather([digest(state) for state in components] if ranks.size > 1 else [])
    own = {n: components[n] for n, mains in enumerate(digests[0]) if mains != digests[ranks.rank][n]}
    tallies = {"recent": loop.recent.state_dict(), "whole": loop.whole.state_dict()}
    buffers = {"buffers": as_plain(loop.non_persistent.changed(), "buffers")}
    each_rank = ranks.gather({"random": random_state(ranks.device), "components": own, **tallies, **buffers})
    if not (ranks.is_main or loop.stepper.sharding):
        return {}
    tensors = {
        "model": loop.final_model.state_dict(),
        **optimizers_state(loop.run.optimizers, model, loop.stepper.given),
        "task_weights": loop.stepper.task_weights.trained,
        "train_mode_weights": loop.stepper.modes.train_weights,
    }
    if loop.average:
        tensors["averaging"] = {"live_model": model.state_dict(), "updates": loop.average.updates}
        tensors["averaging"]["exact"] = loop.average.exact
    copies: dict[Any, Any] = {}
    counters = asdict(progress)
    return {
        **{name: counters.pop(name) for name in ("step", "epoch", "samples")},
        **{name: as_plain(value, name, copies) for name, value in tensors.items()},
        "progress": counters,
        "settings": settings_of(loop.run.config),
        "micro_batches": loop.run.summary.get("micro_batches", {}),
        "scaler": loop.amp.scaler.state_dict(),
        "schedule": {"factor": loop.stepper.rates.factor, "rate": loop.stepper.rates.latest},
        "monitor": loop.monitor.state_dict(),
        "stop_reason": loop.run.stop_reason,
        # The best epoch's own checkpoint need not hold its weights twice.
        "best": loop.best and {**loop.best, **({"model": None} if loop.is_at_best else {})},
        "switches": loop.switches.note_flips(),
        "constant_buffers": loop.stepper.guard.buffers.constants,
        "task": components[0],
        "callbacks": components[1:],
        "ranks": each_rank,
    }


def restore(loop: "Loop", saved: dict[str, Any], changed: list[str], lenient: bool) -> None:
    """`changed` lists the experiment settings that differ from the checkpoint's."""
    model, ranks = loop.run.model, loop.ranks
    own = saved["ranks"][ranks.rank] if ranks.rank < len(saved["ranks"]) else None
    # First, so that a callback can rebuild what it had added to the model.
    _restore_components(loop, saved, own["components"] if own else {})
    load_task_weights(loop.run.task, saved.get("task_weights", {}))
    averaging = saved.get("averaging")
    loop.stepper.modes.eval()
    loop.non_persistent.restore((own or saved["ranks"][0]).get("buffers", {}), ranks.device)
    load_model(model, averaging["live_model"] if averaging else saved["model"])
    loop.stepper.guard.buffers.pass_over(saved["constant_buffers"])
    loop.switches.restore(saved["switches"])
    if loop.average and averaging and averaging["updates"]:
        load_model(loop.average.begin(averaging["updates"]), saved["model"])
        loop.average.load_exact(averaging.get("exact", {}))
    is_whole = load_optimizers(loop.run.optimizers, model, saved, loop.stepper.given, lenient)
    loop.stepper.modes.train((is_whole and saved.get("train_mode_weights")) or {})
    loop.stepper.rates.factor = saved["schedule"]["factor"]
    loop.stepper.rates.latest = saved["schedule"]["rate"]
    if saved["scaler"]:
        loop.amp.scaler.load_state_dict(saved["scaler"])
    if saved["monitor"]["name"] == loop.monitor.name and "training.monitor_mode" not in changed:
        loop.monitor.load_state_dict(saved["monitor"])
        if best := saved["best"]:
            loop.best = as_plain({**best, "model": best["model"] or saved["model"]}, "best")
    if set(changed) <= set(LENGTH):
        loop.run.stop_reason = saved["stop_reason"]
    # With fewer ranks, those that remain take over the others' sums.
    for theirs in saved["ranks"][ranks.rank :: ranks.size]:
        loop.recent.add_state(theirs["recent"])
        loop.whole.add_state(theirs["whole"])
    # For a rank or a device that the checkpoint does not know.
    bits = key(loop.run.config.seed, "resumed", ranks.rank, saved["step"])
    torch.manual_seed(bits)
    seed_globals(bits)
    if own and "seed" not in changed:
        set_random_state(own["random"], ranks.device)


def _restore_components(loop: "Loop", saved: dict[str, Any], own: dict[int, Any]) -> None:
    """Each state goes to the task or callback of its name, wherever that now stands in the list."""
    names = [
        [one["name"].rpartition(":")[2] for one in (settings["task"], *settings["callbacks"])]
        for settings in (saved["settings"], settings_of(loop.run.config))
    ]
    states = [own.get(number, state) for number, state in enumerate([saved["task"], *saved["callbacks"]])]
    left = list(zip(names[0], states, strict=True))
    for name, component in zip(names[1], components_of(loop).values(), strict=True):
        if (place := next((n for n, one in enumerate(left) if one[0] == name), None)) is not None:
            load_component(component, left.pop(place)[1])
    move_task(loop.run.task, loop.ranks.device)


def load_model(model: nn.Module, weights: dict[str, Any]) -> None:
    given = copy.copy(without_wrappers(weights, model))
    _make_room(model, given)
    targets = model.state_dict(keep_vars=True)
    given.update({name: sliced_like(value, targets.get(name)) for name, value in given.items()})
    try:
        model.load_state_dict(given)
    except RuntimeError as error:
        found = "\n".join(f"  {line.strip()[:200]}" for line in str(error).splitlines()[1:4])
        cure = "Restore the model that it was trained with, or start a new run."
        raise ResumeError(f"The checkpoint's weights don't fit the model:\n{found}\n{cure}") from None


def _make_room(model: nn.Module, weights: dict[str, Any]) -> None:
    """A buffer may have grown, or been made, since the model was built; and 16-bit weights been converted."""
    device = next(model.parameters(), torch.empty(0)).device
    for path, layer in model.named_modules():
        for name, own in (*layer._parameters.items(), *layer._buffers.items()):
            saved = weights.get(f"{path}.{name}".lstrip("."))
            if not isinstance(saved, Tensor) or is_lazy(own) or is_sharded(own):
                continue
            if name in layer._buffers and (own is None or own.shape != saved.shape):
                layer._buffers[name] = saved.to(device if own is None else own.device, copy=True)
            elif own is not None and own.dtype in SIXTEEN_BITS and saved.dtype is torch.float32:
                own.data = own.data.float()
