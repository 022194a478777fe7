"""Chooses the device and threads, sets torch up, explains GPU errors, and wraps torch's private names."""

import copy
import ctypes
import dataclasses
import functools
import gc
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from importlib import metadata
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch._tensor_str import printoptions
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from framework.config.load import callables_in
from framework.config.schema import Config, ModelConfig, RunConfig
from framework.host.errors import RunError, SettingError, is_users_file, keep_replay_hint, replay_hint
from framework.host.gpu import (
    Card,
    NoGpu,
    TorchBuild,
    diagnose_no_gpu,
    find_driver,
    gpu_install_advice,
    lacks_kernels,
)
from framework.host.openmp import sharing_busy_cores
from framework.host.resources import cpus_per_rank
from framework.loader.rng import seeded

log = logging.getLogger("crosstrain")

NO_CONTEXT = nullcontext()
SIXTEEN_BITS = torch.bfloat16, torch.float16

_MAX_FRAMES_SHOWN = 4
# What to do when the GPU runs out of memory. For a training step, see `out_of_memory_hint`.
BEFORE_TRAINING = (
    "The GPU ran out of memory before the first step, so a smaller batch won't help. Use a smaller model, "
    "several GPUs with run.strategy=fsdp, or run.device=cpu. `nvidia-smi` lists what else holds the card."
)
_IN_OPTIMIZER = (
    "The GPU ran out of memory in the optimiser, so a smaller batch won't help. Use a smaller model, an "
    "optimiser with less state such as sgd, or several GPUs with run.strategy=fsdp."
)
IN_INFERENCE = (
    "The GPU ran out of memory. Add training.batch_size=8, or run.device=cpu. "
    "`nvidia-smi` lists what else holds the card."
)
# Only torch's own allocator raises OutOfMemoryError. CUDA and its libraries allocate too.
_OUT_OF_MEMORY = re.compile(r"CUDA error: out of memory|(CUBLAS|CUDNN)_STATUS_\w*ALLOC\w*_FAILED")
_NOT_DETERMINISTIC = re.compile(r"(.+?) does not have a deterministic implementation")
_HALF_TYPE = re.compile(r"\b(BFloat16|Half)\b|\btorch\.b?float16\b")
# Not "device-side assert": older builds end every CUDA error with advice on "device-side assertions".
_ASSERT = "device-side assert triggered"
_HINTS = {
    _ASSERT: (
        "A kernel on the GPU met a value that it can't take, most often a label or an index that is out of "
        "range. The GPU reports that late: run with run.device=cpu to see the line and the value."
    ),
    "to be on the same device|should be the same.*cuda|cuda.*should be the same|but found at least two dev"
    "|Expected a '(cuda|cpu)' device type for generator|indices should be either on cpu": (
        "One tensor is on the GPU and another is not. Make new tensors with device=inputs.device, and keep "
        "those of a module with register_buffer, so that they move with it."
    ),
    "can't convert cuda.* to numpy": "The tensor is on the GPU. Call .cpu() on it before numpy gets it.",
    r"(should|must) be a .*CPU .*tensor|only implemented on CPU|expected TensorOptions.*device=cpu": (
        "That call takes only a tensor on the CPU, and the batch is on the GPU. Call .cpu() on it there."
    ),
    r"_cuda\w*\" not implemented for '(?!Half|BFloat16)|with arguments from the '\w*CUDA' backend": (
        "torch has no GPU kernel for this operator and type. Convert the tensor with .float(), move it with "
        ".cpu(), or set run.device=cpu."
    ),
}


def choose_device(run: RunConfig, processes: int = 1) -> str:
    """The kind of device for this many ranks on this machine."""
    # MPS has no collectives.
    usable = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available() and processes == 1}
    kind = (
        next((name for name, works in usable.items() if works), "cpu") if run.device == "auto" else run.device
    )
    if not usable.get(kind, True):
        problem = f"is {kind}, which torch {torch.__version__} can't use here"
        problem += f" with {processes} process(es). Set it to auto or cpu."
        raise SettingError("run.device", f"{problem}\n{why_no_gpu()}" if kind == "cuda" else problem)
    if kind == "cuda" and processes > (gpus := torch.cuda.device_count()):
        hint = "Lower it (under torchrun, --nproc-per-node), or set run.device to cpu."
        raise SettingError("run.processes", f"is {processes}, but there are only {gpus} GPU(s). {hint}")
    if (run.device, kind) == ("auto", "cpu") and _is_first_on_machine() and (why := why_no_gpu()).has_card:
        _warn_once(str(why))
    return kind


def select_device(
    run: RunConfig, local_rank: int = 0, local_ranks: int = 1, is_alone: bool = True
) -> torch.device:
    """Choose this process's device. A GPU must run a test kernel: CUDA starts even on one torch can't use."""
    kind = choose_device(run, local_ranks)
    if kind != "cuda":
        return torch.device(kind)
    device = torch.device(kind, local_rank)
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        first_line = str(error).strip().partition("\n")[0]
        if "no kernel image" not in first_line:
            hint = "End any program that fills or holds it (`nvidia-smi` lists them), or set run.device=cpu."
            raise RunError(f"GPU {local_rank} can't be used ({first_line}). {hint}") from None
        card = Card(torch.cuda.get_device_capability(device), torch.cuda.get_device_name(device))
        why = " ".join(lacks_kernels(find_driver(), _torch_build(), card))
        # The other ranks may have taken their cards.
        if run.device != "auto" or not is_alone:
            hint = "Or leave that card out of CUDA_VISIBLE_DEVICES, or set run.device=cpu."
            raise SettingError("run.device", f"is {run.device}, but {why}\n{hint}") from None
        _warn_once(why)
        return torch.device("cpu")
    return device


def why_no_gpu() -> NoGpu:
    """For a torch that finds no CUDA device: the cause, as `doctor` gives it."""
    # A ROCm build was chosen for another maker's card.
    if torch.version.hip:
        return NoGpu("This ROCm build of torch finds no GPU.", "`rocminfo` lists the cards.", False)
    return diagnose_no_gpu(_torch_build())


def gpu_advice() -> str | None:
    """If there is an NVIDIA card that this torch can't use: why, and how to fix it."""
    driver = find_driver()
    # A ROCm build was chosen for another maker's card.
    if driver is None or torch.version.hip:
        return None
    return gpu_install_advice(driver, _torch_build(), started=torch.cuda.is_available())


def _torch_build() -> TorchBuild:
    vision = next((found.version for found in metadata.distributions(name="torchvision")), None)
    return TorchBuild(str(torch.__version__), vision, torch.version.cuda, torch.cuda.get_arch_list())


def _is_first_on_machine() -> bool:
    """Whether this process gives the machine's warnings: our launcher, or torchrun's first local rank."""
    our_rank = os.environ.get("TORCHELASTIC_RUN_ID", "").startswith("crosstrain")
    return not our_rank and os.environ.get("LOCAL_RANK", "0") == "0"


@functools.cache
def _warn_once(line: str) -> None:
    log.warning("%s", line)


def choose_processes(run: RunConfig) -> int:
    if run.processes == "auto":
        return torch.cuda.device_count() if choose_device(run) == "cuda" else 1
    choose_device(run, run.processes)
    return run.processes


def choose_threads(run: RunConfig) -> int:
    if run.threads != "auto":
        return run.threads
    limit = os.environ.get("OMP_NUM_THREADS", "")
    # torchrun sets it to 1 where the user has not set it. Our own launcher does not.
    under_torchrun = not os.environ.get("TORCHELASTIC_RUN_ID", "crosstrain").startswith("crosstrain")
    users_own = limit.isdecimal() and not (limit == "1" and under_torchrun)
    return max(1, min(int(limit), cpus_per_rank())) if users_own else cpus_per_rank()


@contextmanager
def torch_settings(threads: int, deterministic: bool, fixed_shapes: bool) -> Iterator[None]:
    """Set torch's process-wide flags, and restore them afterwards for the program that called us."""
    before = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    benchmark = torch.backends.cudnn.benchmark
    torch.set_num_threads(threads)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    # cuDNN times its kernels for each new shape, and may pick differently in each run.
    torch.backends.cudnn.benchmark = (fixed_shapes or benchmark) and not deterministic
    try:
        with sharing_busy_cores(threads, torch._C.__file__, torch.cuda.is_initialized):
            yield
    finally:
        torch.set_num_threads(before[0])
        torch.backends.cudnn.benchmark = benchmark
        if deterministic:
            torch.use_deterministic_algorithms(before[1])


@contextmanager
def seeded_on(device: torch.device, bits: int) -> Iterator[None]:
    """Seed the global generators inside the block, the GPU's too, and restore them afterwards."""
    gpus = [device] if device.type == "cuda" else []
    with seeded(bits), torch.random.fork_rng(gpus, enabled=bool(gpus)):
        if gpus:
            torch.cuda.manual_seed(bits)
        yield


def move_to_device(value: Any, device: torch.device) -> Any:
    """Move a batch of any structure to `device`."""
    # A copy towards the CPU must have ended before it is read.
    if isinstance(value, torch.Tensor):
        if value.device == device:
            return value
        # MPS has no float64, which is what collation makes of Python's floats.
        if device.type == "mps" and value.dtype == torch.float64:
            value = value.float()
        return value.to(device, non_blocking=device.type == "cuda")
    # PackedSequence, tokeniser output and graph batches know best how to move.
    if callable(getattr(value, "to", None)):
        return value.to(device)
    if isinstance(value, dict):
        moved = copy.copy(value)
        moved.update({name: move_to_device(item, device) for name, item in value.items()})
        return moved
    if isinstance(value, list | tuple):
        items = [move_to_device(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(
            value, **{name: move_to_device(getattr(value, name), device) for name in names}
        )
    return value


@contextmanager
def explain_gpu_errors(config: Config, out_of_memory: str) -> Iterator[None]:
    """Add a hint to common CUDA errors. `out_of_memory` is the hint for that one, in this block."""
    try:
        yield
    except RunError:
        raise
    except (RuntimeError, TypeError) as error:
        cause = _pending_assert(error) or error
        if _ASSERT in str(cause):
            # From now on torch aborts if it frees pinned memory. The traceback holds this run's for good,
            # and what earlier runs have left is never collected.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(error))
            gc.freeze()
        if explained := _explained(cause, config, out_of_memory):
            raise keep_replay_hint(explained, error).with_traceback(error.__traceback__) from error
        raise


def _pending_assert(error: Exception) -> RuntimeError | None:
    """An assert is reported late, and a library may fail of it first, even as if out of memory."""
    if re.search("(CUBLAS|CUDNN)_STATUS_", str(error)) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as pending:
            return pending if _ASSERT in str(pending) else None
    return None


def out_of_memory_hint(
    config: Config, processes: int, can_accumulate: bool, has_batch_norm: bool = False
) -> str:
    """What to do when a step runs out of memory."""
    training = config.training
    per_rank = -(-training.batch_size // processes)
    at_once = -(-per_rank // training.accumulation_steps)
    if not can_accumulate:
        hint = "A task with its own step can't accumulate: use more GPUs, or lower training.batch_size."
    elif at_once == 1:
        hint = "Use a smaller model or inputs, bf16, or several GPUs with run.strategy=fsdp."
    else:
        pieces = -(-per_rank // -(-at_once // 2))
        hint = f"Set training.accumulation_steps={pieces} to halve that. The batches stay the same."
        hint += " BatchNorm then sees fewer samples, so a resume needs --allow-changes." * has_batch_norm
    return f"The GPU ran out of memory with {at_once:,} sample(s) at a time. {hint}"


def is_gpu_error(error: BaseException) -> bool:
    """Whether the error comes from the GPU, and not from the shape of the inputs."""
    return _is_out_of_memory(error) or any(re.search(pattern, str(error)) for pattern in _HINTS)


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def _explained(error: Exception, config: Config, out_of_memory: str) -> Exception | None:
    text, precision = str(error).strip(), config.training.precision
    first_line, place = text.partition("\n")[0].partition(" Of the allocated")[0], _users_lines(error)
    if _is_out_of_memory(error):
        in_update = any("optim" in Path(one.filename).parts[-2:] for one in _frames(error))
        return RunError(f"{first_line}\n{_IN_OPTIMIZER if in_update else out_of_memory}")
    if config.run.deterministic and (found := _NOT_DETERMINISTIC.match(text)):
        problem = f"is true, but torch has no deterministic kernel for {found[1]}."
        return SettingError("run.deterministic", f"{problem} Set it to false, or use another layer.{place}")
    if "unsafe to autocast" in text:
        problem = f"is {precision} here, in which a GPU refuses nn.BCELoss and F.binary_cross_entropy."
        hint = "Drop the sigmoid and use nn.BCEWithLogitsLoss, or set training.precision=fp32."
        return SettingError("training.precision", f"{problem} {hint}{place}")
    for pattern, hint in _HINTS.items():
        if re.search(pattern, text):
            # After an assert, the line is only where the host next waited.
            return RunError(f"{first_line}{place * (pattern != _ASSERT)}\n{hint}")
    if precision in ("bf16", "fp16") and _HALF_TYPE.search(text):
        hint = "Call .float() on the tensor there, or set training.precision=fp32."
        return RunError(f"{first_line}{place}\nThe run is in {precision}, which that code can't take. {hint}")
    if precision in ("fp32", "tf32") and _HALF_TYPE.search(text):
        hint = "Leave out the conversion to 16 bits, or set training.precision=bf16."
        return RunError(
            f"{first_line}{place}\nThe run is in {precision}, and so are the model's weights. {hint}"
        )
    return None


def _frames(error: BaseException) -> traceback.StackSummary:
    return traceback.extract_tb(error.__traceback__)


def _users_lines(error: BaseException) -> str:
    """The innermost lines of the user's own code, as a traceback shows them, and notes such as the sample."""
    frames = [one for one in _frames(error) if is_users_file(one.filename)]
    lines = [text.rstrip() for text in traceback.format_list(frames[-_MAX_FRAMES_SHOWN:])]
    notes = [note for note in getattr(error, "__notes__", []) if note != replay_hint(error)]
    return "".join(f"\n{line}" for line in lines + notes)


def may_need_compiler(config: Config) -> bool:
    """Whether torch._dynamo may be needed: by the user's code, or by torchvision or timm, which import it."""
    data = config.data
    is_ours = config.model.name in ModelConfig.built_in_args and data.source in data.built_in_args
    others_code = callables_in(config.model_dump()) or data.augment.transforms
    return bool(config.run.compile or others_code or not is_ours)


# torch's private names. The engine uses them only here, and at the end of distributed.py for those that
# concern ranks. tests/test_engine/test_private_names.py tests each.

check_non_finite_and_unscale = torch._amp_foreach_non_finite_check_and_unscale_
foreach_copy = torch._foreach_copy_
foreach_mul = torch._foreach_mul_
fused_sgd = torch._fused_sgd_
print_options = printoptions
# The attribute of a state_dict that holds its layers' versions.
STATE_DICT_METADATA = "_metadata"


def sparse_values(tensor: Tensor) -> Tensor:
    """Unlike `values()`, it takes a tensor that is not coalesced."""
    return tensor._values()


def tensor_version(tensor: Tensor) -> int:
    """A counter of the changes that were made in place."""
    return tensor._version


def parameters_dict(layer: nn.Module) -> dict[str, nn.Parameter | None]:
    return layer._parameters


def buffers_dict(layer: nn.Module) -> dict[str, Tensor | None]:
    """The layer's own dict. Unlike `named_buffers()`, it can be written to, and has those that are None."""
    return layer._buffers


def buffer_of(layer: nn.Module, name: str) -> Tensor | None:
    # TorchScript's stand-in for this dict has no get().
    return layer._buffers[name] if name in layer._buffers else None  # noqa: SIM401


def non_persistent_buffers(layer: nn.Module) -> Collection[str]:
    return getattr(layer, "_non_persistent_buffers_set", ())


def has_step_hooks(optimizer: Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def cpu_has_bf16() -> bool:
    # Not oneDNN's own test, which counts emulation on any AVX-512 CPU: that is slower than fp32.
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)())


def wrap_call(model: nn.Module, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Make `model(...)` run `wrap(its plain call)`, as `model.compile()` does with `torch.compile`."""

    # A function of ours, as the compiler of torch 2.6 skips a bare nn.Sequential.
    def forward(*inputs: Any, **named: Any) -> Any:
        return model._call_impl(*inputs, **named)

    model._compiled_call_impl = wrap(forward)


@contextmanager
def restoring_flags(model: nn.Module) -> Iterator[None]:
    """Undo what the block does to `requires_grad` and `training`, and `wrap_call`."""
    trains = {parameter: parameter.requires_grad for parameter in model.parameters()}
    modes, call = {layer: layer.training for layer in model.modules()}, model._compiled_call_impl
    try:
        yield
    finally:
        for parameter, flag in trains.items():
            parameter.requires_grad = flag
        for layer, mode in modes.items():
            layer.training = mode
        vars(model)["_compiled_call_impl"] = call


def unwrap_optimizers() -> None:
    """Stop torch's optimisers from importing its compiler, which is slow. Only our command line does this.

    They import it only to tell it which methods to skip. If a later torch wraps them in another way, they
    stay as they are, and the run is only slower to start. The change lasts as long as the process.
    """
    if "torch._dynamo" in sys.modules:
        return
    for name, method in list(vars(Optimizer).items()):
        if _is_wrapped_by(method, "_disable_dynamo"):
            setattr(Optimizer, name, method.__wrapped__)
    for kind in SGD, Adam, AdamW:
        step: Any = vars(kind).get("step")
        if _is_wrapped_by(step, "_use_grad_for_differentiable"):
            kind.step = _in_its_grad_mode(step.__wrapped__)  # type: ignore[method-assign]


def _is_wrapped_by(method: Any, decorator: str) -> bool:
    is_wrapper = isinstance(method, FunctionType) and hasattr(method, "__wrapped__")
    return is_wrapper and method.__code__.co_qualname.startswith(f"{decorator}.")


def _in_its_grad_mode(step: Callable[..., Any]) -> Any:
    """What torch's wrapper of `step` does, apart from calling the compiler."""

    @functools.wraps(step)
    def wrapped(optimizer: Optimizer, *args: Any, **named: Any) -> Any:
        with torch.set_grad_enabled(optimizer.defaults["differentiable"]):
            return step(optimizer, *args, **named)

    return wrapped
