"""`docker compose run --rm use-gpu`: tests each GPU, then sets TRAIN_ON=gpu in .env."""

import os
import warnings
from pathlib import Path

import torch

from framework.cli.common import report_errors
from framework.engine.devices import gpu_advice
from framework.host.container import set_variable
from framework.host.errors import RunError

_DOCTOR = "For more, run: docker compose run --rm train-gpu doctor"


def use_gpu() -> None:
    if problem := _why_unusable():
        raise RunError(f"{problem}\n.env was not changed.")
    changed = set_variable(Path(".env"), "TRAIN_ON", "gpu")
    done = "Set TRAIN_ON=gpu in .env" if changed else ".env already has TRAIN_ON=gpu"
    print(f"{done}, so `docker compose up train` trains on the GPU.")
    print("To go back, change that line to TRAIN_ON=cpu.")


def _why_unusable() -> str | None:
    """The cause and a hint, or None if every GPU that a run would use works."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        hint = f"GPUS is {chosen}: correct it in .env, or set it to all." if chosen else _DOCTOR
        return gpu_advice() or f"torch {torch.__version__} finds no GPU in the container. {hint}"
    failures = []
    for index in range(count):
        # Numbered as in the variable GPUS.
        card = f"GPU {chosen.split(',')[index].strip() if chosen else index}"
        try:
            card += f" ({torch.cuda.get_device_name(index)})"
            _run_kernels(torch.device("cuda", index))
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            cause = str(error).strip().partition("\n")[0]
            failures.append(f"{card} fails with torch {torch.__version__}: {cause}")
        else:
            print(f"{card} works with torch {torch.__version__}.", flush=True)
    if not failures:
        return None
    if len(failures) < count:
        hint = "A run takes every card. Name those that work in .env, such as GPUS=0,2, and run this again."
    else:
        hint = gpu_advice() or f"End any program that holds the card (`nvidia-smi` lists them). {_DOCTOR}"
    return "\n".join([*failures, hint])


def _run_kernels(device: torch.device) -> None:
    """Run a kernel each from torch, cuDNN and cuBLAS: any of the three may lack code for a GPU."""
    ones = torch.ones(1, 1, 8, 8, device=device)
    # A kernel's error may show only once its result is read.
    (torch.conv2d(ones, ones).sum() + ones[0, 0] @ ones[0, 0]).cpu()


if __name__ == "__main__":
    # These tell the user to run pip, which does not help inside an image.
    warnings.filterwarnings("ignore", "(?s)Found GPU|.* is not compatible with the current PyTorch")
    report_errors(use_gpu)()
