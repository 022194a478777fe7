"""Says what held a run back, and which setting to change."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

from torch.utils.data import IterableDataset

from framework.data.dataset import has_files, unwrap_subset
from framework.data.image_files import ImageFiles
from framework.engine.callbacks import Progress, Run
from framework.engine.debug import describe_bad_samples
from framework.engine.prefetch import Costs
from framework.engine.timing import Timings
from framework.engine.update import FIX_DATA_HINT, NOT_FINITE_HINT
from framework.host.files import local_path
from framework.host.resources import cpus_per_rank, format_bytes, knows_queueing, slow_mount
from framework.host.system import debugger_attached, os_name

FULL = 0.85
# On a full machine that does not tell, a load may have queued for this many times its CPU time.
MOST_QUEUED = 8

MOST_WAITING, LEAST_GPU_USE = 0.3, 0.7
# The floors, in seconds. Below them there is nothing to gain, or the scheduler's noise could be the cause.
LEAST_LOST, LEAST_WAIT_A_STEP = 0.6, 0.002
# In a step, for a wait that loading does not explain.
LEAST_UNEXPLAINED, LEAST_UNEXPLAINED_ON_FULL_CORES = 0.005, 0.05
LEAST_GPU_READINGS, LEAST_JUMPS = 6, 5
# How many times its first step's loss an epoch's must be. That of a fine-tuned model may start near 0.
DIVERGED, DIVERGED_WITH_OWN_STEP, LEAST_LOSS = 3, 100, 0.5
TUNE = "`crosstrain profile --tune`"
LEAKS = {
    "main": ("The training process's memory", "what the dataset, model, task or a callback keeps each step"),
    "workers": ("The loader workers' memory", "what the dataset or its transforms keep of each sample"),
    "gpu": ("GPU memory", "tensors that the model, task or a callback keeps each step, such as the loss"),
}


class Measured:
    """The main rank's reading comes first. After a failure, it is the only one."""

    def __init__(self, readings: Sequence[Timings]) -> None:
        self.readings, self.main = readings, readings[0]
        # Every rank waits for this one.
        self.hungriest = max(readings, key=lambda one: one.waited)
        seconds, loads = self.main.seconds, self.hungriest.loads
        self.waited = seconds["data_wait"]
        self.training = self.waited + seconds["compute"] + seconds["other"]
        self.wait_share = self.waited / self.training if self.main.steps else None
        self.queued, self.blocked = loads.queued, loads.blocked
        if not knows_queueing() and self.hungriest.usage.machine_share > FULL:
            self.queued = min(self.blocked, MOST_QUEUED * loads.cpu)
            self.blocked -= self.queued
        self.cpu_share = _of_known(fmean, (one.usage.cpu_share for one in readings))
        self.gpu_use = _of_known(fmean, (one.usage.gpu_use for one in readings))

    def figures(self) -> dict[str, Any]:
        main, usages, loads = self.main, [one.usage for one in self.readings], self.hungriest.loads
        blocked = self.blocked / loads.seconds if loads.seconds else 0.0
        figures = {
            "steps": main.steps,
            "samples_per_second": main.samples / self.training if main.steps else None,
            "seconds": main.seconds,
            "step_seconds": main.step_seconds,
            "cpu_share": self.cpu_share,
            "disk_wait_share": self.wait_share and self.wait_share * blocked,
            "memory_bytes": _of_known(sum, (one.memory for one in usages)),
            "shared_memory_bytes": _of_known(sum, (one.shared_memory for one in usages)),
            "gpu_use": self.gpu_use,
            "gpu_memory_bytes": _of_known(max, (one.gpu_memory for one in usages)),
        }
        return {name: rounded(value) for name, value in figures.items()}


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: rounded(one) for name, one in value.items()}
    return round(value, 6) if isinstance(value, float) else value


def _of_known(combine: Callable[[list[Any]], Any], values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return combine(known) if known else None


def find_bottlenecks(
    readings: Sequence[Timings], run: Run, progress: Progress, dataset: Any
) -> dict[str, Any]:
    """The entries for summary.json. `dataset` is the training set."""
    measured = Measured(readings)
    findings = (
        dict(_not_finite(run, progress)) | dict(_diverged(run, progress)) | dict(_skipped(run, progress))
    )
    if measured.main.steps and judges_speed(run):
        findings |= _Speed(measured, run, dataset).findings()
    findings |= _leaks(readings)
    return {
        "data_wait_share": rounded(measured.wait_share),
        "advice": list(findings.values()),
        "measured": {"findings": list(findings), **measured.figures()},
    }


def judges_speed(run: Run) -> bool:
    """Debugging is slow by design, and a breakpoint looks like a slow disk."""
    return not (run.config.run.debug or debugger_attached())


def _not_finite(run: Run, progress: Progress) -> Iterator[tuple[str, str]]:
    if progress.culprits:
        yield "not_finite", f"{describe_bad_samples(progress.culprits, run)} {FIX_DATA_HINT}"
    elif steps := progress.skipped_steps:
        problem = f"The loss or its gradient was not finite in {steps:,} step{'s' * (steps > 1)}"
        yield "not_finite", f"{problem}, and no single sample was found at fault. {NOT_FINITE_HINT}"


def _diverged(run: Run, progress: Progress) -> Iterator[tuple[str, str]]:
    first, highest = progress.first_loss, progress.highest_loss
    last = progress.metrics.get("train/loss", math.nan)
    # Each side of a GAN drives the other's loss up.
    factor = DIVERGED_WITH_OWN_STEP if hasattr(run.task, "step") else DIVERGED
    # After a blow-up, a model whose units have all died has the loss of a fresh one.
    if first is not None and highest > factor * max(abs(first), LEAST_LOSS) and last > first / 2:
        course = f"went from {first:.4g} in the first step to {highest:.4g}"
        problem = f"The run diverged: train/loss {course}" + f", and ended at {last:.4g}" * (last < highest)
        yield "diverged", f"{problem}. Lower the learning rate, warm it up, or set training.clip_grad_norm."


def _skipped(run: Run, progress: Progress) -> Iterator[tuple[str, str]]:
    if count := len(progress.skipped_samples):
        total = sum(filter(None, run.summary["data"]["sizes"].values()))
        problem = (
            f"{count:,} of {total:,} samples were skipped, and are in neither the training nor the scores"
        )
        yield "skipped_samples", f"{problem}. `crosstrain check --data` lists those that can't be read."


def _leaks(readings: Sequence[Timings]) -> dict[str, str]:
    leaks = [leak for one in readings for leak in one.usage.leaks]
    if not leaks:
        return {}
    place, rate = max(leaks, key=lambda leak: leak[1])
    what, suspect = LEAKS[place]
    steps = readings[0].steps
    growth = f"{what} kept growing, by about {format_bytes(rate * steps)} in {steps:,} steps"
    return {"memory_growth": f"{growth}. Look for {suspect}."}


class _Speed:
    def __init__(self, measured: Measured, run: Run, dataset: Any) -> None:
        self._measured, self._config, self._dataset = measured, run.config, dataset
        self._rank, self._loads = measured.hungriest, measured.hungriest.loads
        self._share = measured.wait_share or 0.0
        self._is_blocked = measured.blocked > self._loads.cpu
        self._settings = f"training.platform_settings.{os_name()}"
        self._is_own = ":" in run.config.data.source

    def findings(self) -> dict[str, str]:
        # Each of these explains an idle GPU.
        found = dict(self._of_data())
        uneven = [one.step_costs for one in self._measured.readings if _is_uneven(one.step_costs)]
        if uneven and "uneven_batches" not in found:
            cure = "Crop or split the longest samples in data.source, so that batches are alike in size."
            found["uneven_batches"] = f"Batches are uneven: the model's step {_swing(uneven[0])}. {cure}"
        return found or dict(self._of_gpu())

    def _of_data(self) -> Iterator[tuple[str, str]]:
        measured, loads, steps = self._measured, self._loads, self._measured.main.steps
        if measured.waited < max(LEAST_LOST, LEAST_WAIT_A_STEP * steps):
            return
        others = measured.waited > 2 * measured.main.waited and self._rank.rank
        waited = f"Training waited for data {self._share:.0%} of the time" + f", on rank {others}" * bool(
            others
        )
        if _is_uneven(loads) and self._share > MOST_WAITING / 3:
            cause = "wait for the disk" if self._is_blocked else "take more preprocessing"
            problem = f"Batches are uneven: loading one {_swing(loads)}, as some {cause}. {waited}"
            ahead = f"Raise {self._settings}.prefetch_factor to smooth that out." * bool(self._rank.workers)
            cure = "Shrink or split the largest samples."
            yield "uneven_batches", _joined(f"{problem}.", self._mount(), cure, self._workers(), ahead)
        elif self._share <= MOST_WAITING:
            return
        elif loads.seconds * loads.scale * len(measured.readings) < measured.waited / 2:
            is_full = self._rank.usage.machine_share > FULL
            if measured.waited / steps > (LEAST_UNEXPLAINED_ON_FULL_CORES if is_full else LEAST_UNEXPLAINED):
                cure = f"Look for a slow data.sampler, and run {TUNE}."
                yield "data_wait", f"{waited}, which making the batches here does not explain. {cure}"
        elif (loads.cpu + measured.blocked) * loads.scale > max(LEAST_LOST / 2, LEAST_WAIT_A_STEP * steps):
            yield self._slow_disk(waited) if self._is_blocked else self._heavy_preprocessing(waited)

    def _slow_disk(self, waited: str) -> tuple[str, str]:
        blocked, cpu = (
            _duration(one / self._loads.timed) for one in (self._measured.blocked, self._loads.cpu)
        )
        proof = f"a batch is blocked for {blocked}, and takes {cpu} of CPU time"
        problem = f"{waited}, because of a slow disk or network: {proof}."
        cure = "A faster disk helps too." if not (mount := self._mount()) else ""
        if has_files(self._dataset) and not self._config.training.platform_settings.here.preload:
            cure = f"If the data fits in memory, set {self._settings}.preload=true."
        elif self._is_own and not isinstance(self._dataset, IterableDataset):
            cure = "If the data fits in memory, wrap what reads it in a PreloadedDataset."
        return "slow_disk", _joined(problem, mount, self._workers(), cure)

    def _heavy_preprocessing(self, waited: str) -> tuple[str, str]:
        cpu = _duration(self._loads.cpu / self._loads.timed)
        problem = f"{waited}, because of heavy preprocessing: a batch takes {cpu} of CPU time."
        cure = "`crosstrain profile` shows what each transform costs."
        if has_files(self._dataset) and isinstance(self._dataset.inputs, ImageFiles):
            cure += " data.cache=decoded decodes each image only once, which changes training crops a little."
        return "heavy_preprocessing", _joined(problem, self._mount(), self._workers(), cure)

    def _workers(self) -> str:
        measured, loads, have = self._measured, self._loads, self._rank.workers
        setting, cores = f"{self._settings}.num_workers", cpus_per_rank()
        if self._rank.lacks_workers:
            return f"The loader could not use all of {setting}: mend what its notice names."
        is_stream = isinstance(self._dataset, IterableDataset)
        if is_stream and have:
            return f"A stream has one reader, so raising {setting} won't help. Give the dataset indices."
        are_taken = have >= cores or cores == 1 or getattr(self._dataset, "fills_the_cpus", False)
        # Workers that are blocked need no core.
        if not self._is_blocked and (are_taken or (measured.cpu_share or 0) > FULL):
            return f"The cores are full, so raising {setting} won't help. Do less to each sample."
        most = 1 if is_stream else max(8, 2 * have) if self._is_blocked else cores
        needed = math.ceil(loads.work * loads.scale / max(1e-6, measured.training - measured.waited))
        count = min(most, max(needed, have + 1, 2))
        if not self._is_blocked and measured.queued > loads.cpu / 2:
            return f"Other programs held the cores. With those stopped, set {setting}={count}."
        return f"Set {setting}={count}" + ("." if is_stream else f", or let {TUNE} find the best.")

    def _mount(self) -> str:
        if self._measured.blocked < self._loads.cpu / 4:
            return ""
        data, here = self._config.data, self._config.training.platform_settings.here
        # A user's source may be told its folder in any of these ways.
        places = [
            getattr(unwrap_subset(self._dataset), "root", None),
            *data.args.values(),
            here.data_root or data.root,
        ]
        for place in places:
            with suppress(OSError, ValueError):
                is_path = place and isinstance(place, str | os.PathLike)
                if is_path and (path := local_path(str(place))).exists() and (found := slow_mount(path)):
                    return found
        return ""

    def _of_gpu(self) -> Iterator[tuple[str, str]]:
        use, config = self._measured.gpu_use, self._config
        if use is None or use >= LEAST_GPU_USE or self._measured.main.usage.gpu_readings < LEAST_GPU_READINGS:
            return
        cures = ["lower training.accumulation_steps"] * (config.training.accumulation_steps > 1)
        cures += ["set run.compile=true"] * (not config.run.compile)
        cures += ["raise training.batch_size, which changes the result"]
        problem = f"The GPU was busy {use:.0%} of the time, and waiting for data took {self._share:.0%}"
        yield "gpu_idle", f"{problem}. To give it more work at a time, {', or '.join(cures)}."


def _is_uneven(costs: Costs) -> bool:
    swing = costs.high - costs.low
    is_regular = costs.jumps >= max(LEAST_JUMPS, 0.08 * costs.pairs)
    return is_regular and swing > 0.3 * costs.work and swing * costs.scale > LEAST_LOST


def _swing(costs: Costs) -> str:
    return f"jumps between {_duration(costs.low / costs.jumps)} and {_duration(costs.high / costs.jumps)}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.{int(seconds < 0.01)}f} ms"


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
