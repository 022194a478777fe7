"""The whole config, and its `training` and `run` sections.

The defaults are plain and suit any model; tuned recipes live in configs/.
"""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator

from framework.config.components import (
    BUILT_IN_CALLBACKS,
    Component,
    MlflowArgs,
    TorchName,
    built_in_or_callable,
)
from framework.config.data_schema import Data
from framework.config.model_schema import Model, Task
from framework.config.origins import Origins
from framework.config.section import Section, experiment, platform
from framework.config.values import (
    AutoCount,
    AutoFlag,
    AutoNatural,
    Count,
    Flag,
    Folder,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Seed,
    shown,
)
from framework.host.system import os_name

FORMAT = 1


class Callback(Component):
    built_in_args: ClassVar = {"mlflow": MlflowArgs}

    name: Annotated[str, built_in_or_callable(*BUILT_IN_CALLBACKS)] = experiment(
        ..., "mlflow, or a callable that returns the callback."
    )
    args: dict[str, Any] = experiment({}, "Keyword arguments for it.")
    changes_result: Flag = platform(True, "false for one that only reports: a resume may add or drop it.")


class Optimizer(Component):
    tied_to_name = ("args", "momentum")

    name: TorchName = experiment("sgd", "A class of torch.optim in any letter case, muon, or a callable.")
    lr: NonNegative | None = experiment(None, "The peak rate: by default 0.1 for sgd, else its own default.")
    momentum: Fraction | None = experiment(None, "By default, the optimiser's own.")
    weight_decay: NonNegative | None = experiment(None, "By default, the optimiser's own.")
    bias_lr_factor: Positive = experiment(1.0, "How much faster the biases of normalisation layers learn.")
    args: dict[str, Any] = experiment({}, "Its other keyword arguments, such as betas or nesterov.")

    @field_validator("args")
    @classmethod
    def _each_once(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        for name in "lr", "momentum", "weight_decay":
            if name in args and info.data.get(name) is not None:
                raise ValueError(f"has {name}, which is also set as training.optimizer.{name}. Keep one.")
        return args


class Schedule(Section):
    name: Literal["constant", "linear", "cosine", "one_cycle", "step"] = experiment(
        "constant", "How the rate changes after the warm-up."
    )
    warmup_steps: Natural | None = experiment(None, "Steps in which the rate rises to its peak.")
    warmup_epochs: NonNegative | None = experiment(None, "The same in epochs. one_cycle: 30% of the run.")
    final_factor: Fraction = experiment(0.0, "linear, cosine and one_cycle end at this share of the peak.")
    milestones: list[Positive] | None = experiment(
        None, "step: the epochs after which the rate drops; by default, at 50% and 75% of the run."
    )
    gamma: Positive = experiment(0.1, "step: the factor of each drop.")

    @field_validator("warmup_epochs")
    @classmethod
    def _one_warmup(cls, epochs: float | None, info: ValidationInfo) -> float | None:
        if epochs is not None and info.data.get("warmup_steps") is not None:
            raise ValueError("and warmup_steps are both set. Set one of them to null.")
        return epochs

    @field_validator("milestones")
    @classmethod
    def _only_for_step(cls, milestones: list[float] | None, info: ValidationInfo) -> list[float] | None:
        if milestones is not None and info.data.get("name", "step") != "step":
            raise ValueError("has no effect on this schedule. Set it to null, or set name: step.")
        return milestones


class Averaging(Section):
    name: Literal["ema", "uniform"] = experiment("ema", "A moving average, or the plain mean (SWA).")
    decay: Fraction = experiment(0.999, "ema: the share of the average that each step keeps.")
    start: Fraction = experiment(0.0, "The share of the run that passes before averaging begins.")


class EarlyStopping(Section):
    patience: Count = experiment(3, "Stop after this many epochs with no gain in training.monitor.")
    min_delta: NonNegative = experiment(0.0, "A gain must be larger than this to count.")
    restore_best: Flag = experiment(True, "Finish with the best epoch's weights, not the last one's.")


class OsSettings(Section):
    num_workers: AutoNatural = platform("auto", "Processes that load data, for each rank.")
    pin_memory: AutoFlag = platform("auto", "Page-locked batches, for quick copies; auto: on CUDA.")
    start_method: Literal["auto", "fork", "spawn", "forkserver"] = platform("auto", "How workers start.")
    prefetch_factor: Natural | None = platform(None, "Batches that each worker keeps ready; by default 2.")
    preload: Flag = platform(False, "Read a built-in source's files into memory once, before training.")
    on_device: AutoFlag = platform("auto", "Keep data in the GPU's memory and augment it there, if it fits.")
    data_root: Folder | None = platform(None, "Replaces data.root on this system.")


class WindowsSettings(OsSettings):
    start_method: Literal["auto", "spawn"] = platform("auto", "Windows can only spawn.")

    @field_validator("start_method", mode="before")
    @classmethod
    def _cannot_fork(cls, method: Any) -> Any:
        if method in ("fork", "forkserver"):
            raise ValueError(f"can't be {method}: Windows has no fork. Use spawn, or remove the line.")
        return method


class PlatformSettings(Section):
    linux: OsSettings = Field(default_factory=OsSettings)
    windows: WindowsSettings = Field(default_factory=WindowsSettings)
    macos: OsSettings = Field(default_factory=OsSettings)

    @property
    def here(self) -> OsSettings:
        settings: OsSettings = getattr(self, os_name())
        return settings


class Training(Section):
    max_steps: Count | None = experiment(None, "Stop after this many steps, if the epochs last that long.")
    epochs: Count | None = experiment(10, "Passes over the training set; null leaves the end to max_steps.")
    batch_size: Count = experiment(256, "Samples in a step, over all processes and accumulation steps.")
    accumulation_steps: Count = platform(1, "Take each process's share of a batch in this many pieces.")
    sync_batch_norm: AutoFlag = experiment(
        "auto", "BatchNorm takes its statistics over all processes; auto: true, or as a resumed run did."
    )
    loss_per_micro_batch: Flag = experiment(
        False, "Accept a loss that changes with the number of processes and accumulation steps."
    )
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = experiment(
        "auto", "auto takes bf16 where the hardware does it natively, fp16 on older GPUs, else fp32."
    )
    optimizer: Optimizer = Field(default_factory=Optimizer)
    schedule: Schedule = Field(default_factory=Schedule)
    clip_grad_norm: Positive | None = experiment(None, "Scale the gradient down to at most this norm.")
    averaging: Averaging | None = experiment(None, "Evaluate and keep an average of the weights.")
    monitor: str | None = experiment(None, "The metric that picks the best epoch; by default, the task's.")
    monitor_mode: Literal["auto", "min", "max"] = experiment("auto", "Whether lower or higher is better.")
    early_stopping: EarlyStopping | None = experiment(None, "Stop when the monitored metric stalls.")
    platform_settings: PlatformSettings = Field(default_factory=PlatformSettings)

    @field_validator("epochs")
    @classmethod
    def _must_end(cls, epochs: int | None, info: ValidationInfo) -> int | None:
        if epochs is None and info.data.get("max_steps", 1) is None:
            raise ValueError("is null, so the run would never end. Set it, or set training.max_steps.")
        return epochs

    @field_validator("monitor")
    @classmethod
    def _not_on_test(cls, name: str | None) -> str | None:
        if name is not None and not name.startswith(("val/", "train/")):
            reason = "the test set is scored only at the end" if name.startswith("test") else "name a split"
            raise ValueError(f"can't be {shown(name)}: {reason}. Write val/loss or val/accuracy, say.")
        return name


class Run(Section):
    dir: Folder | None = platform(None, "The run folder, which resumes its run; by default, new in runs/.")
    device: Literal["auto", "cuda", "mps", "cpu"] = platform("auto", "auto takes the first that works.")
    processes: AutoCount = platform("auto", "Ranks on this machine; auto: one for each GPU.")
    nodes: Count = platform(1, "Machines that train together; start the same command on each.")
    rendezvous: Annotated[str | None, Field(validate_default=True)] = platform(
        None, "Where those machines meet: HOST:PORT of one of them."
    )
    max_restarts: Natural = platform(0, "How often the job may go on from its checkpoint after a rank dies.")
    timeout_minutes: Positive = platform(30.0, "How long a rank waits for another, before it gives up.")
    strategy: Literal["ddp", "fsdp"] = platform("ddp", "Each rank holds the whole model, or a slice of it.")
    threads: AutoCount = platform("auto", "torch threads in each rank; auto: its share of the CPU quota.")
    deterministic: Flag = platform(False, "Use only kernels that repeat bit for bit; matters on CUDA.")
    compile: Flag = platform(False, "Run the model through torch.compile.")
    channels_last: AutoFlag = platform("auto", "The quicker layout of images; auto: built-in models on CUDA.")
    debug: Flag = platform(False, "Detect anomalies, check each batch, and print tensors in full.")
    find_unused_parameters: Flag = platform(False, "Let DDP train a model that skips parameters in a step.")
    log_every_steps: Count = platform(10, "Steps between lines of metrics.jsonl.")
    checkpoint_every_steps: Count | None = platform(None, "Save this often, as well as after each epoch.")
    checkpoint_every_minutes: Positive | None = platform(5.0, "Save when the latest checkpoint is this old.")
    keep_checkpoints: Count = platform(3, "How many of the latest checkpoints stay, beside the best.")
    max_skipped_steps: Natural = platform(10, "Steps with a loss that is not finite, before the run stops.")

    @field_validator("rendezvous", mode="before")
    @classmethod
    def _host_and_port(cls, place: Any, info: ValidationInfo) -> Any:
        cure = "Write HOST:PORT, with one machine's name or address and a free port: node1:29400, say."
        if place is None:
            if (nodes := info.data.get("nodes", 1)) > 1:
                raise ValueError(f"is not set, so the {nodes} machines of run.nodes can't meet. {cure}")
            return None
        match = re.fullmatch(r"(?:[\w-]{1,63}(?:\.[\w-]{1,63})*\.?|\[[\da-fA-F:.]+\]):(\d{1,5})", str(place))
        if not (match and 0 < int(match[1]) < 2**16):
            raise ValueError(f"can't be {shown(place)}. {cure}")
        return place

    @field_validator("timeout_minutes")
    @classmethod
    def _at_most_a_week(cls, minutes: float) -> float:
        # Sockets count their time-outs in 32 bits of milliseconds.
        if minutes > 10080:
            raise ValueError(f"is {minutes:g}, which is over a week. Write 10080 or less.")
        return minutes


class Config(Section):
    """A Crosstrain run."""

    format: Count = platform(FORMAT, "The version of this file's layout.")
    seed: Seed = experiment(0, "Decides the first weights, the validation split, order and augmentation.")
    data: Data = Field(default_factory=Data)
    model: Model = Field(default_factory=Model)
    task: Task = Field(default_factory=Task)
    callbacks: list[Callback] = experiment([], "Objects that receive the run's events.")
    training: Training = Field(default_factory=Training)
    run: Run = Field(default_factory=Run)

    _origins: Origins = PrivateAttr(default_factory=Origins)

    @field_validator("format")
    @classmethod
    def _known_format(cls, version: int) -> int:
        if version > FORMAT:
            raise ValueError(f"is {version}, but this Crosstrain reads up to {FORMAT}. Upgrade Crosstrain.")
        return version


def json_schema() -> dict[str, Any]:
    """The schema of a config file, for editors."""
    schema = Config.model_json_schema()
    extends = {"type": "string", "description": "Another config, whose settings this file starts from."}
    schema["properties"] = {"extends": extends, **schema["properties"]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
