"""Explains the errors that code which runs on a CPU in fp32 meets on a GPU, or in mixed precision."""

import ctypes
import gc
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from framework.config.schema import Config
from framework.host.errors import RunError, SettingError, is_users_file, passing_on_offer, replay_offer

MOST_FRAMES_SHOWN = 4
BEFORE_TRAINING = (
    "The GPU ran out of memory before the first step, so a smaller batch won't help. Use a smaller model, "
    "several GPUs with run.strategy=fsdp, or run.device=cpu. `nvidia-smi` lists what else holds the card."
)
IN_UPDATE = (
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


@contextmanager
def explaining_gpu_errors(config: Config, out_of_memory: str) -> Iterator[None]:
    """`out_of_memory` says what to do about that, which depends on what the block does."""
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
            raise passing_on_offer(explained, error).with_traceback(error.__traceback__) from error
        raise


def _pending_assert(error: Exception) -> RuntimeError | None:
    """An assert is reported late, and a library may fail of it first, even as if out of memory."""
    if re.search("(CUBLAS|CUDNN)_STATUS_", str(error)) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as pending:
            return pending if _ASSERT in str(pending) else None
    return None


def in_training(config: Config, processes: int, can_accumulate: bool, has_batch_norm: bool = False) -> str:
    """What to do when a step runs out of memory."""
    training = config.training
    share = -(-training.batch_size // processes)
    at_once = -(-share // training.accumulation_steps)
    if not can_accumulate:
        hint = "A task with its own step can't accumulate: use more GPUs, or lower training.batch_size."
    elif at_once == 1:
        hint = "Use a smaller model or inputs, bf16, or several GPUs with run.strategy=fsdp."
    else:
        pieces = -(-share // -(-at_once // 2))
        hint = f"Set training.accumulation_steps={pieces} to halve that. The batches stay the same."
        hint += " BatchNorm then sees fewer samples, so a resume needs --allow-changes." * has_batch_norm
    return f"The GPU ran out of memory with {at_once:,} sample(s) at a time. {hint}"


def is_gpu_error(error: BaseException) -> bool:
    """Whether the cause is the GPU, and not the shape of the inputs."""
    return _is_out_of_memory(error) or any(re.search(pattern, str(error)) for pattern in _HINTS)


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def _explained(error: Exception, config: Config, out_of_memory: str) -> Exception | None:
    text, precision = str(error).strip(), config.training.precision
    gist, place = text.partition("\n")[0].partition(" Of the allocated")[0], _place(error)
    if _is_out_of_memory(error):
        in_update = any("optim" in Path(one.filename).parts[-2:] for one in _frames(error))
        return RunError(f"{gist}\n{IN_UPDATE if in_update else out_of_memory}")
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
            return RunError(f"{gist}{place * (pattern != _ASSERT)}\n{hint}")
    if precision in ("bf16", "fp16") and _HALF_TYPE.search(text):
        hint = "Call .float() on the tensor there, or set training.precision=fp32."
        return RunError(f"{gist}{place}\nThe run is in {precision}, which that code can't take. {hint}")
    if precision in ("fp32", "tf32") and _HALF_TYPE.search(text):
        hint = "Leave out the conversion to 16 bits, or set training.precision=bf16."
        return RunError(f"{gist}{place}\nThe run is in {precision}, and so are the model's weights. {hint}")
    return None


def _frames(error: BaseException) -> traceback.StackSummary:
    return traceback.extract_tb(error.__traceback__)


def _place(error: BaseException) -> str:
    """The innermost lines of the user's own code, as a traceback shows them, and notes such as the sample."""
    frames = [one for one in _frames(error) if is_users_file(one.filename)]
    lines = [text.rstrip() for text in traceback.format_list(frames[-MOST_FRAMES_SHOWN:])]
    notes = [note for note in getattr(error, "__notes__", []) if note != replay_offer(error)]
    return "".join(f"\n{line}" for line in lines + notes)
