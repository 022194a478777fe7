"""Mixed precision, TF32, channels-last and torch.compile."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor, nn

from framework.config.schema import Config
from framework.engine.devices import NO_CONTEXT, SIXTEEN_BITS, cpu_has_bf16, wrap_call
from framework.engine.distributed import Ranks
from framework.host.errors import SettingError
from framework.host.system import has_compiler

log = logging.getLogger("crosstrain")

Precision = Literal["fp32", "tf32", "bf16", "fp16"]
# What `auto` may take, fastest first.
_AUTOMATIC: tuple[Precision, ...] = "bf16", "fp16", "fp32"
# The TU116 and TU117 chips have compute capability 7.5 but no tensor cores. Only the name tells.
_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16\d0|MX ?[45]50|\bT(400|5[05]0|600|1[02]00|2000)\b|CMP 30HX")


class MixedPrecision:
    """Autocast, and under fp16 the loss scaler."""

    def __init__(self, precision: Precision, device: torch.device) -> None:
        self._dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
        self._device = device
        self.is_scaled = precision == "fp16"
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.is_scaled)

    def autocast(self, enabled: bool = True, cache: bool = True) -> AbstractContextManager[Any]:
        if self._dtype is None:
            return NO_CONTEXT
        return torch.autocast(self._device.type, self._dtype, enabled, cache_enabled=cache)

    def scale(self) -> Tensor:
        """The loss scale, on the device. `get_scale` would wait for it."""
        return self.scaler.scale(torch.ones((), device=self._device))


def choose_precision(setting: Precision | Literal["auto"], device: torch.device) -> Precision:
    if setting == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
        raise SettingError("training.precision", "is bf16, which this GPU can't do. Use fp16 or auto.")
    return next(one for one in _AUTOMATIC if is_native(one, device)) if setting == "auto" else setting


def common_precision(per_rank: Sequence[Precision]) -> Precision:
    """Under `auto`, ranks on different hardware take the precision that the oldest can do."""
    return next((one for one in reversed(_AUTOMATIC) if one in per_rank), per_rank[0])


def is_native(precision: Precision, device: torch.device) -> bool:
    """Whether the device has hardware for it."""
    if precision == "fp32":
        return True
    if device.type != "cuda":
        return (precision, device.type) == ("bf16", "cpu") and cpu_has_bf16()
    # Tensor cores came with compute capability 7, and bf16 and TF32 with 8.
    major = torch.cuda.get_device_capability(device)[0]
    if (precision, major) == ("fp16", 7):
        return not _WITHOUT_TENSOR_CORES.search(torch.cuda.get_device_name(device))
    return major >= 8


def precision_notice(precision: Precision, device: torch.device) -> str | None:
    """A warning for a precision that the user chose and the device has no hardware for."""
    if is_native(precision, device):
        return None
    if precision == "tf32":
        return "This device has no TF32, so it computes in fp32."
    if device.type != "cuda":
        return None
    hint = f"training.precision=auto takes {choose_precision('auto', device)} here."
    if precision == "bf16":
        return f"This card emulates bf16, slowly. {hint}"
    return f"This card has no tensor cores, so fp16 gains little and may give NaN. {hint}"


def cast_weights(model: nn.Module, precision: Precision) -> bool:
    """Convert to float32 any 16-bit tensors that can't run in `precision`. Return whether there were any."""
    has_no_autocast = precision in ("fp32", "tf32")

    def must_convert(tensor: Tensor) -> bool:
        # Autocast takes frozen weights of any type. The loss scaler takes only float32 gradients.
        is_fit = not tensor.requires_grad or (precision, tensor.dtype) == ("bf16", torch.bfloat16)
        return tensor.dtype in SIXTEEN_BITS and (has_no_autocast or not is_fit)

    converted = {
        layer: list(filter(must_convert, (*layer.parameters(recurse=False), *layer.buffers(recurse=False))))
        for layer in model.modules()
    }
    for layer, tensors in converted.items():
        for tensor in tensors:
            tensor.data = tensor.data.float()
        if tensors and has_no_autocast and not isinstance(layer, torch.jit.ScriptModule):
            layer.register_forward_pre_hook(_in_float32)
    return any(converted.values())


def _in_float32(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """For a model that casts its inputs to the type which its weights had."""
    return tuple(
        one.float() if isinstance(one, Tensor) and one.dtype in SIXTEEN_BITS else one for one in inputs
    )


def was_left_in_16_bits(weights: Mapping[str, Any], precision: str) -> bool:
    """Whether a stored run trained 16-bit weights under a `precision` for which new runs convert them."""
    has_16_bits = any(getattr(one, "dtype", None) in SIXTEEN_BITS for one in weights.values())
    return precision == "fp32" and has_16_bits


@contextmanager
def tf32_flags(precision: Precision) -> Iterator[None]:
    """Allow TF32 under tf32, and forbid it under fp32, where torch would use it for convolutions.

    Enter it after the user's code is imported, which may set these flags too.
    """
    with ExitStack() as undo:
        if precision in ("fp32", "tf32"):
            _set_tf32(precision == "tf32", undo)
        yield


def _set_tf32(allowed: bool, undo: ExitStack) -> None:
    """torch 2.9 added `fp32_precision`, and raises if an older flag is read while the two differ.

    Its compiler still reads the older ones, so both are set. The caller may have set either.
    """
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    on_gpu: list[Any] = [matmul, getattr(cudnn, "conv", None), getattr(cudnn, "rnn", None)]
    on_cpu: Any = getattr(torch.backends.mkldnn, "matmul", None)
    for one in *on_gpu, on_cpu:
        if hasattr(one, "fp32_precision"):
            undo.callback(setattr, one, "fp32_precision", one.fp32_precision)
    of_matmul, of_cudnn = "highest", True
    with suppress(RuntimeError):
        of_matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        of_cudnn = cudnn.allow_tf32
    undo.callback(torch.set_float32_matmul_precision, of_matmul)
    undo.callback(setattr, cudnn, "allow_tf32", of_cudnn)
    # Also for the CPU, where "medium" means bf16.
    torch.set_float32_matmul_precision("highest")
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    for one in on_gpu:
        if hasattr(one, "fp32_precision"):
            one.fp32_precision = "tf32" if allowed else "ieee"


def optimize_model(model: nn.Module, config: Config, ranks: Ranks) -> None:
    """Apply channels-last and torch.compile. In place, so that the weights keep their names."""
    choose_layout(model, config, ranks.device)
    if config.run.compile:
        on_cuda, training = ranks.device.type == "cuda", config.training
        fixed_shapes = not (config.data.is_callable or config.data.collate or config.data.device_transform)
        # A CUDA graph writes its results to the same memory each time. So a step must call the model once,
        # and keep no gradient, as it would of a weight that a user's optimiser leaves out.
        is_ours = not config.task.is_callable and not training.optimizer.is_callable
        fits_graphs = is_ours and training.accumulation_steps == 1 and ranks.size == 1
        _compile(model, ranks.device, fixed_shapes, graphs=on_cuda and fixed_shapes and fits_graphs)


def choose_layout(model: nn.Module, config: Config, device: torch.device) -> None:
    """Give the model its images in channels-last, if `run.channels_last` says so."""
    # A user's code may call `view` on activations, which this layout refuses.
    is_safe = not config.task.is_callable and not config.model.is_callable and config.model.name != "mlp"
    setting = config.run.channels_last
    if (is_safe and _gains_from_channels_last(model, device)) if setting == "auto" else setting:
        model.register_forward_pre_hook(_with_channels_last)


def _gains_from_channels_last(model: nn.Module, device: torch.device) -> bool:
    if device.type != "cpu":
        return device.type == "cuda"
    # Only where it has been measured: torchvision's models, with oneDNN's kernels for x86.
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and type(model).__module__.startswith("torchvision.")


def _with_channels_last(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Convolutions hand the layout on. The weights keep theirs, for optimisers, callbacks and files."""
    layout = torch.channels_last
    return tuple(
        one.contiguous(memory_format=layout) if isinstance(one, Tensor) and one.ndim == 4 else one
        for one in inputs
    )


def _compile(model: nn.Module, device: torch.device, fixed_shapes: bool, graphs: bool) -> None:
    """Compile the model, or warn and leave it as it is where that can't work."""
    if obstacle := _why_not_on_gpu(device) if device.type == "cuda" else _why_not_on_cpu():
        log.warning("run.compile is ignored: %s", obstacle)
        return

    wrap_call(model, partial(_compiled_for_training, model, fixed_shapes, graphs))


def _compiled_for_training(
    model: nn.Module, fixed_shapes: bool, graphs: bool, forward: Callable[..., Any]
) -> Callable[..., Any]:
    # Compiled code would otherwise draw other dropout masks.
    options: dict[str, Any] = {"fallback_random": True, "triton.cudagraphs": graphs}
    # Code for dynamic shapes would take over at an epoch's short batch, so a resume would round differently.
    compiled = torch.compile(forward, options=options, dynamic=False if fixed_shapes else None)

    def call(*inputs: Any, **named: Any) -> Any:
        # Scoring would compile again for each size of batch, which takes longer than it saves.
        if not (model.training or torch.is_grad_enabled()):
            return forward(*inputs, **named)
        if graphs:
            torch.compiler.cudagraph_mark_step_begin()
        return compiled(*inputs, **named)

    return call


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
        first_line = str(cause).strip().partition("\n")[0][:300].rstrip(".")
        needs = "Triton needs a C compiler (gcc or clang), Python's headers, and a card that it supports"
        return f"a trial of torch.compile failed on this GPU ({type(cause).__name__}: {first_line}). {needs}."
    return None


def _double(tensor: Tensor) -> Tensor:
    return tensor * 2
