"""Changes how a model is computed, and not what: the layout of its images in memory, and torch.compile."""

import logging
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from framework.config.schema import Config
from framework.engine.ranks import Ranks
from framework.host.system import has_compiler

log = logging.getLogger("crosstrain")


def speed_up(model: nn.Module, config: Config, ranks: Ranks) -> None:
    """In place, so that the weights keep their names."""
    choose_layout(model, config, ranks.device)
    if config.run.compile:
        on_cuda, training = ranks.device.type == "cuda", config.training
        fixed_shapes = ":" not in config.data.source and config.data.collate is None
        # A graph writes its results to the same memory each time. So a step must call the model once, and
        # keep no gradient, as it would of a weight that a user's optimiser leaves out.
        is_ours = ":" not in config.task.name and ":" not in training.optimizer.name
        fits_graphs = is_ours and training.accumulation_steps == 1 and ranks.size == 1
        _compile(model, ranks.device, fixed_shapes, graphs=on_cuda and fixed_shapes and fits_graphs)


def choose_layout(model: nn.Module, config: Config, device: torch.device) -> None:
    # A user's code may call `view` on activations, which this layout refuses.
    is_safe = ":" not in config.task.name and ":" not in config.model.name and config.model.name != "mlp"
    wish = config.run.channels_last
    if (device.type == "cuda" and is_safe) if wish == "auto" else wish:
        model.register_forward_pre_hook(_with_channels_last)


def _with_channels_last(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Convolutions hand the layout on. The weights keep theirs, for optimisers, callbacks and files."""
    layout = torch.channels_last
    return tuple(
        one.contiguous(memory_format=layout) if isinstance(one, Tensor) and one.ndim == 4 else one
        for one in inputs
    )


def _compile(model: nn.Module, device: torch.device, fixed_shapes: bool, graphs: bool) -> None:
    """Where it can't work, the run is only slower."""
    if obstacle := _why_not_on_gpu(device) if device.type == "cuda" else _why_not_on_cpu():
        log.warning("run.compile is ignored: %s", obstacle)
        return

    # What model.compile() does, but through a function of ours: torch 2.6 skips a bare nn.Sequential.
    def forward(*inputs: Any, **named: Any) -> Any:
        return model._call_impl(*inputs, **named)

    # Compiled code would otherwise draw other dropout masks.
    options: dict[str, Any] = {"fallback_random": True, "triton.cudagraphs": graphs}
    # Code for any size would take over at an epoch's short batch, and a resumed run would round otherwise.
    compiled = torch.compile(forward, options=options, dynamic=False if fixed_shapes else None)

    def call(*inputs: Any, **named: Any) -> Any:
        # Scoring would compile again for each size of batch, which takes longer than it saves.
        if not (model.training or torch.is_grad_enabled()):
            return forward(*inputs, **named)
        if graphs:
            torch.compiler.cudagraph_mark_step_begin()
        return compiled(*inputs, **named)

    model._compiled_call_impl = call


def _why_not_on_cpu() -> str | None:
    return None if has_compiler() else "torch.compile needs a C++ compiler. Install g++, clang or MSVC."


def _why_not_on_gpu(device: torch.device) -> str | None:
    """Triton needs a recent card, a C compiler and Python's headers. Only a trial shows all of that."""
    if find_spec("triton") is None:
        return "on CUDA, torch.compile needs the triton package."
    try:
        torch.compile(_double, fullgraph=True)(torch.ones(4, device=device)).sum().item()
    except Exception as error:
        cause: BaseException = getattr(error, "inner_exception", error)
        gist = str(cause).strip().partition("\n")[0][:300].rstrip(".")
        needs = "Triton needs a C compiler (gcc or clang), Python's headers, and a card that it supports"
        return f"a trial of torch.compile failed on this GPU ({type(cause).__name__}: {gist}). {needs}."
    return None


def _double(tensor: Tensor) -> Tensor:
    return tensor * 2
