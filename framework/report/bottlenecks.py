"""Diagnoses a run as it ends: what slowed it down or went wrong, and which setting to change."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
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
from framework.host.resources import cpus_per_rank, format_bytes, knows_queueing, local_ranks, slow_mount
from framework.host.system import debugger_attached, os_name

# Training waits for data too much above this share of its time.
MAX_WAIT_SHARE = 0.3
# Less waiting than this is not worth fixing, or may be noise from the OS scheduler.
_MIN_LOST_SECONDS, _MIN_STEP_WAIT_SECONDS = 0.6, 0.002
# Per step, for a wait that loading does not explain: on a machine with idle cores, and on a busy one.
_MIN_UNEXPLAINED_SECONDS, _MIN_UNEXPLAINED_SECONDS_IF_BUSY = 0.005, 0.05
# Above this share of CPU use, the cores count as full.
_BUSY_CPU_SHARE = 0.85
# Where the OS does not report the wait for a core, it is taken to be up to this many times the CPU time.
_MAX_QUEUE_FACTOR = 8
# Contention: other programs use this share of the cores, and training loses this share of its time to them.
_MIN_OTHERS_SHARE, _MIN_CONTENDED_SHARE = 0.25, 0.2
_MIN_GPU_USE, _MIN_GPU_READINGS = 0.7, 6
# How often the cost must jump from one batch to the next for batches to count as uneven.
_MIN_JUMPS = 5

# A run has diverged if an epoch's loss is this many times the first step's. A task with its own step gets
# more room, as each side of a GAN drives the other's loss up.
_DIVERGENCE_FACTOR, _DIVERGENCE_FACTOR_WITH_OWN_STEP = 3, 100
# The first loss counts as at least this, since a fine-tuned model's may start near 0.
_MIN_FIRST_LOSS = 0.5

_TUNE_COMMAND = "`crosstrain profile --tune`"
# By where memory grows: its name, and the likely cause.
_LEAKS = {
    "main": ("The training process's memory", "what the dataset, model, task or a callback keeps each step"),
    "workers": ("The loader workers' memory", "what the dataset or its transforms keep of each sample"),
    "gpu": ("GPU memory", "tensors that the model, task or a callback keeps each step, such as the loss"),
}

# Advice for the user, by the finding's name.
_Findings = dict[str, str]


def find_bottlenecks(
    readings: Sequence[Timings], run: Run, progress: Progress, dataset: Any
) -> dict[str, Any]:
    """Return the measurements and the advice for summary.json. `dataset` is the training set.

    `readings` has each rank's timings, the main rank's first. After a failure it has only those.
    """
    measured = _Measurements(readings)
    findings = _not_finite(run, progress) | _diverged(run, progress) | _skipped(run, progress)
    if measured.main.steps and judges_speed(run):
        findings |= _SpeedAdvisor(measured, run, dataset).findings()
    findings |= _leaks(readings)
    return {
        "data_wait_share": _rounded(measured.wait_share),
        "advice": list(findings.values()),
        "measured": {"findings": list(findings), **measured.figures()},
    }


def judges_speed(run: Run) -> bool:
    """False under debugging, which is slow by design, and where a breakpoint looks like a slow disk."""
    return not (run.config.run.debug or debugger_attached())


class _Measurements:
    """The timings of all ranks, combined."""

    def __init__(self, readings: Sequence[Timings]) -> None:
        self.readings, self.main = readings, readings[0]
        # The rank that waited longest for data. The others wait for it.
        self.slowest = max(readings, key=lambda one: one.waited)
        seconds, loads = self.main.seconds, self.slowest.loads
        self.waited = seconds["data_wait"]
        self.training = self.waited + seconds["compute"] + seconds["other"]
        self.wait_share = self.waited / self.training if self.main.steps else None
        # Seconds that loading spent waiting for a core, and for a disk or network.
        self.queued, self.blocked = loads.queued, loads.blocked
        if not knows_queueing() and self.slowest.usage.machine_share > _BUSY_CPU_SHARE:
            self.queued = min(self.blocked, _MAX_QUEUE_FACTOR * loads.cpu)
            self.blocked -= self.queued
        self.cpu_share = _combine_known(fmean, (one.usage.cpu_share for one in readings))
        self.gpu_use = _combine_known(fmean, (one.usage.gpu_use for one in readings))

    def figures(self) -> dict[str, Any]:
        main, usages, loads = self.main, [one.usage for one in self.readings], self.slowest.loads
        blocked = self.blocked / loads.seconds if loads.seconds else 0.0
        figures = {
            "steps": main.steps,
            "samples_per_second": main.samples / self.training if main.steps else None,
            "seconds": main.seconds,
            "step_seconds": main.step_seconds,
            "cpu_share": self.cpu_share,
            "disk_wait_share": self.wait_share and self.wait_share * blocked,
            "memory_bytes": _combine_known(sum, (one.memory for one in usages)),
            "shared_memory_bytes": _combine_known(sum, (one.shared_memory for one in usages)),
            "gpu_use": self.gpu_use,
            "gpu_memory_bytes": _combine_known(max, (one.gpu_memory for one in usages)),
        }
        return {name: _rounded(value) for name, value in figures.items()}


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(one) for name, one in value.items()}
    return round(value, 6) if isinstance(value, float) else value


def _combine_known(combine: Callable[[list[Any]], Any], values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return combine(known) if known else None


def _not_finite(run: Run, progress: Progress) -> _Findings:
    if progress.culprits:
        return {"not_finite": f"{describe_bad_samples(progress.culprits, run)} {FIX_DATA_HINT}"}
    if steps := progress.skipped_steps:
        problem = f"The loss or its gradient was NaN or Inf in {steps:,} step{'s' * (steps > 1)}"
        return {"not_finite": f"{problem}, and no single sample was found to cause it. {NOT_FINITE_HINT}"}
    return {}


def _diverged(run: Run, progress: Progress) -> _Findings:
    first, highest = progress.first_loss, progress.highest_loss
    last = progress.metrics.get("train/loss", math.nan)
    factor = _DIVERGENCE_FACTOR_WITH_OWN_STEP if hasattr(run.task, "step") else _DIVERGENCE_FACTOR
    # Back at the first loss is no recovery: a model whose units have all died scores like an untrained one.
    if first is not None and highest > factor * max(abs(first), _MIN_FIRST_LOSS) and last > first / 2:
        problem = f"The run diverged: train/loss went from {first:.4g} in the first step to {highest:.4g}"
        ending = f", and ended at {last:.4g}" if last < highest else ""
        hint = "Lower the learning rate, warm it up, or set training.clip_grad_norm."
        return {"diverged": f"{problem}{ending}. {hint}"}
    return {}


def _skipped(run: Run, progress: Progress) -> _Findings:
    if not (count := len(progress.skipped_samples)):
        return {}
    total = sum(filter(None, run.summary["data"]["sizes"].values()))
    problem = f"{count:,} of {total:,} samples were skipped, and are in neither the training nor the scores"
    return {"skipped_samples": f"{problem}. `crosstrain check --data` lists those that can't be read."}


def _leaks(readings: Sequence[Timings]) -> _Findings:
    leaks = [leak for one in readings for leak in one.usage.leaks]
    if not leaks:
        return {}
    place, rate = max(leaks, key=lambda leak: leak[1])
    what, suspect = _LEAKS[place]
    steps = readings[0].steps
    growth = f"{what} kept growing, by about {format_bytes(rate * steps)} in {steps:,} steps"
    return {"memory_growth": f"{growth}. Look for {suspect}."}


class _SpeedAdvisor:
    """Finds why training waited for data or for a core, or left the GPU idle."""

    def __init__(self, measured: _Measurements, run: Run, dataset: Any) -> None:
        self._measured, self._config, self._dataset = measured, run.config, dataset
        self._rank, self._loads = measured.slowest, measured.slowest.loads
        self._share = measured.wait_share or 0.0
        self._is_blocked = measured.blocked > self._loads.cpu
        self._settings = f"training.platform_settings.{os_name()}"

    def findings(self) -> _Findings:
        found = self._slow_data()
        uneven = [one.step_costs for one in self._measured.readings if _is_uneven(one.step_costs)]
        if uneven and "uneven_batches" not in found:
            problem = f"Batches are uneven: the model's step {_describe_jumps(uneven[0])}."
            hint = "Crop or split the longest samples in data.source, so that batches are alike in size."
            found["uneven_batches"] = f"{problem} {hint}"
        # Any of those already explains an idle GPU.
        return (found | self._contention()) or self._idle_gpu()

    def _contention(self) -> _Findings:
        readings, ranks, threads = self._measured.readings, local_ranks(), self._config.run.threads
        assert threads != "auto"
        # Each rank takes its neighbours to use as much CPU time as it does, so only their mean is right.
        machines = (readings[first : first + ranks] for first in range(0, len(readings), ranks))
        shares = ((fmean(one.usage.others_share for one in each), each[0]) for each in machines)
        others, rank = max(shares, key=lambda pair: pair[0])
        cores_left = (1 - others) * (os.cpu_count() or 1) / ranks
        lost = min(1.0, rank.usage.queued_share) if knows_queueing() else 1 - cores_left / threads
        is_crowded = rank.usage.machine_share > _BUSY_CPU_SHARE and others > _MIN_OTHERS_SHARE
        if not is_crowded or lost < max(_MIN_CONTENDED_SHARE, _MIN_LOST_SECONDS / self._measured.training):
            return {}
        where = f" on rank {rank.rank}'s machine" if rank.rank else ""
        problem = f"Other programs{where} used {others:.0%} of the CPU time"
        hint = "Stop them, or train when they have ended."
        if threads > 1 and not knows_queueing():
            hint += " Beside them, fewer run.threads may be faster, which changes the rounding."
        return {"cpu_contention": f"{problem}, so training had to wait for the cores. {hint}"}

    def _slow_data(self) -> _Findings:
        measured, loads, steps = self._measured, self._loads, self._measured.main.steps
        if measured.waited < max(_MIN_LOST_SECONDS, _MIN_STEP_WAIT_SECONDS * steps):
            return {}
        waited = f"Training waited for data {self._share:.0%} of the time"
        if self._rank.rank and measured.waited > 2 * measured.main.waited:
            waited += f", on rank {self._rank.rank}"
        if _is_uneven(loads) and self._share > MAX_WAIT_SHARE / 3:
            return self._uneven_loading(waited)
        if self._share <= MAX_WAIT_SHARE:
            return {}
        if loads.seconds * loads.scale * len(measured.readings) < measured.waited / 2:
            return self._unexplained_wait(waited)
        loading_seconds = (loads.cpu + measured.blocked) * loads.scale
        if loading_seconds <= max(_MIN_LOST_SECONDS / 2, _MIN_STEP_WAIT_SECONDS * steps):
            return {}
        return self._slow_disk(waited) if self._is_blocked else self._heavy_preprocessing(waited)

    def _uneven_loading(self, waited: str) -> _Findings:
        cause = "wait for the disk" if self._is_blocked else "take more preprocessing"
        problem = f"Batches are uneven: loading one {_describe_jumps(self._loads)}, as some {cause}."
        hints = [self._mount_hint(), "Shrink or split the largest samples.", self._workers_hint()]
        if self._rank.workers:
            hints.append(f"Raise {self._settings}.prefetch_factor to smooth that out.")
        return {"uneven_batches": _joined(problem, f"{waited}.", *hints)}

    def _unexplained_wait(self, waited: str) -> _Findings:
        is_busy = self._rank.usage.machine_share > _BUSY_CPU_SHARE
        threshold = _MIN_UNEXPLAINED_SECONDS_IF_BUSY if is_busy else _MIN_UNEXPLAINED_SECONDS
        if self._measured.waited / self._measured.main.steps <= threshold:
            return {}
        hint = f"Look for a slow data.sampler, and run {_TUNE_COMMAND}."
        return {"data_wait": f"{waited}, which making the batches here does not explain. {hint}"}

    def _slow_disk(self, waited: str) -> _Findings:
        blocked = _duration(self._measured.blocked / self._loads.timed)
        cpu = _duration(self._loads.cpu / self._loads.timed)
        proof = f"a batch is blocked for {blocked}, and takes {cpu} of CPU time"
        problem = f"{waited}, because of a slow disk or network: {proof}."
        mount = self._mount_hint()
        hint = "" if mount else "A faster disk helps too."
        if has_files(self._dataset) and not self._config.training.platform_settings.here.preload:
            hint = f"If the data fits in memory, set {self._settings}.preload=true."
        elif self._config.data.is_callable and not isinstance(self._dataset, IterableDataset):
            hint = "If the data fits in memory, wrap what reads it in a PreloadedDataset."
        return {"slow_disk": _joined(problem, mount, self._workers_hint(), hint)}

    def _heavy_preprocessing(self, waited: str) -> _Findings:
        cpu = _duration(self._loads.cpu / self._loads.timed)
        problem = f"{waited}, because of heavy preprocessing: a batch takes {cpu} of CPU time."
        hint = "`crosstrain profile` shows what each transform costs."
        if has_files(self._dataset) and isinstance(self._dataset.inputs, ImageFiles):
            hint += " data.cache=decoded decodes each image only once, which changes training crops a little."
        return {"heavy_preprocessing": _joined(problem, self._mount_hint(), self._workers_hint(), hint)}

    def _workers_hint(self) -> str:
        measured, loads, workers = self._measured, self._loads, self._rank.workers
        setting, cores = f"{self._settings}.num_workers", cpus_per_rank()
        if self._rank.lacks_workers:
            return f"The loader could not use all of {setting}: fix what its warning names."
        is_stream = isinstance(self._dataset, IterableDataset)
        if is_stream and workers >= (self._config.data.stream_shards or 1):
            hint = "Give the dataset indices, or read it in more parts with data.stream_shards."
            return f"A stream has one reader for each part, so raising {setting} won't help. {hint}"
        has_no_free_core = workers >= cores or cores == 1 or getattr(self._dataset, "uses_all_cpus", False)
        # Workers that wait for the disk need no core.
        if not self._is_blocked and (has_no_free_core or (measured.cpu_share or 0) > _BUSY_CPU_SHARE):
            return f"The cores are full, so raising {setting} won't help. Do less to each sample."
        limit = max(8, 2 * workers) if self._is_blocked else cores
        needed = math.ceil(loads.work * loads.scale / max(1e-6, measured.training - measured.waited))
        count = 1 if is_stream else min(limit, max(needed, workers + 1, 2))
        if not self._is_blocked and measured.queued > loads.cpu / 2:
            return f"Other programs held the cores. With those stopped, set {setting}={count}."
        return f"Set {setting}={count}" + ("." if is_stream else f", or let {_TUNE_COMMAND} find the best.")

    def _mount_hint(self) -> str:
        if self._measured.blocked < self._loads.cpu / 4:
            return ""
        data, here = self._config.data, self._config.training.platform_settings.here
        own_root = getattr(unwrap_subset(self._dataset), "root", None)
        # A user's source may get its folder in any of these ways.
        for place in own_root, *data.args.values(), here.data_root or data.root:
            with suppress(OSError, ValueError):
                is_path = place and isinstance(place, str | os.PathLike)
                if is_path and (path := local_path(str(place))).exists() and (found := slow_mount(path)):
                    return found
        return ""

    def _idle_gpu(self) -> _Findings:
        use, readings = self._measured.gpu_use, self._measured.main.usage.gpu_readings
        if use is None or use >= _MIN_GPU_USE or readings < _MIN_GPU_READINGS:
            return {}
        hints = ["lower training.accumulation_steps"] if self._config.training.accumulation_steps > 1 else []
        if not self._config.run.compile:
            hints.append("set run.compile=true")
        hints.append("raise training.batch_size, which changes the result")
        problem = f"The GPU was busy {use:.0%} of the time, and waiting for data took {self._share:.0%}"
        return {"gpu_idle": f"{problem}. To give it more work at a time, {', or '.join(hints)}."}


def _is_uneven(costs: Costs) -> bool:
    """Whether the cost jumps from batch to batch often enough, and far enough, to matter."""
    swing = costs.high - costs.low
    is_regular = costs.jumps >= max(_MIN_JUMPS, 0.08 * costs.pairs)
    return is_regular and swing > 0.3 * costs.work and swing * costs.scale > _MIN_LOST_SECONDS


def _describe_jumps(costs: Costs) -> str:
    return f"jumps between {_duration(costs.low / costs.jumps)} and {_duration(costs.high / costs.jumps)}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.{int(seconds < 0.01)}f} ms"


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
