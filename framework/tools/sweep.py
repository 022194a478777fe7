"""`crosstrain sweep`: trains the trials of a plan in child processes, and records their scores."""

import logging
import math
import os
import re
import subprocess
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch

from framework.config.load import callables_in, locate_setting_errors
from framework.config.schema import Config, RunConfig
from framework.data.fingerprint import data_fingerprint
from framework.engine.callbacks import Monitor
from framework.engine.devices import choose_device, choose_threads
from framework.engine.optim import build_optimizers
from framework.host.errors import InputError, Interrupted, ResumeError, SettingError, each_warning_once
from framework.host.files import local_path, try_lock, why_unwritable, write_failure
from framework.host.processes import (
    JOB,
    LEAVE,
    OUTCOME,
    POLL_INTERVAL,
    STOP,
    StopSignals,
    describe_exit,
    kill_with_children,
    new_mailbox,
    survive_dead_console,
)
from framework.host.resources import usable_cpus
from framework.host.system import tie_to_parent
from framework.loader.rng import derive_seed
from framework.models.build import resolve_model_name
from framework.report.run_files import LOCK, SWEEP_RECORD
from framework.runs.loaders import source_of
from framework.runs.provenance import environment_differences
from framework.runs.run_dir import RUNS, SECONDS_FOR_LOCK, new_dated_folder
from framework.tasks.base import build_task, members_of, metrics_of
from framework.tools.sweep_plan import Plan, Point, Range, Space, TrialResult
from framework.tools.sweep_record import LOG, NEW_FOLDER_HINT, Goal, Sweep, Trial
from framework.tools.sweep_results import finish, print_header, say, why_unscored

log = logging.getLogger("crosstrain")

# Not `-m`: the child must find this very copy of the package, and whatever else the sweep could import.
_CHILD_PROGRAM = (
    "import sys; box, parent, *sys.path = sys.argv[1:]; "
    "from framework.tools.sweep_plan import trial_main; trial_main(box, parent)"
)
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_EXIT_SECONDS = 30.0
# The exit status of a trial whose process died without posting a result.
_DIED = -1
# Such a trial resumes from its checkpoint, but one that runs out of memory would do so for ever.
_MAX_RESTARTS = 2


def run_sweep(plan: Plan, folder: str | None, parallel: int | None) -> None:
    """Run the plan, or resume it, in `folder`, with up to `parallel` trials at a time."""
    survive_dead_console()
    with StopSignals() as signals, each_warning_once(set()):
        runs = plan.total * (plan.folds or 1)
        slots = [_Slot(one) for one in slot_environments(plan.checked, parallel, runs)]
        with open_sweep(Sweep.of(plan, *find_goal(plan)), plan, folder) as sweep:
            print_header(sweep, plan, len(slots))
            for warning in plan.warnings(sweep.goal.metric):
                log.warning("%s", warning)
            _retry_failures(sweep, plan)
            signals.defer()
            _Scheduler(sweep, plan, slots, signals).run()
            if _is_complete(sweep, plan):
                finish(sweep, plan)
            else:
                say(f"Interrupted. To go on in {sweep.path}, run this again.")
    if signals.received:
        raise Interrupted(signals.received)


def _is_complete(sweep: Sweep, plan: Plan) -> bool:
    return len(sweep.trials) >= plan.total and not sweep.with_status("started")


def _retry_failures(sweep: Sweep, plan: Plan) -> None:
    """Queue the failed trials again, but only in a complete sweep, so that a resume does no extra work."""
    if not _is_complete(sweep, plan):
        return
    if failed := sweep.with_status("failed"):
        say(f"Trying the {len(failed)} failed trial(s) again.")
    else:
        say("It has already finished, so nothing is trained. For a new sweep, name a new folder with --dir.")
    for trial in failed:
        trial.status, trial.error, trial.exit_status = "started", None, None


# The sweep's folder


@contextmanager
def open_sweep(wanted: Sweep, plan: Plan, named: str | None) -> Iterator[Sweep]:
    """Lock the sweep's folder, and yield the sweep stored there, or else `wanted` as a new one."""
    path = local_path(named) if named else _matching_folder(wanted, plan) or _new_folder(plan)
    _require_writable(path)
    holds_others = any(not file.name.startswith(".") for file in path.iterdir())
    if not Sweep.read(path) and (holds_others or path.resolve() == RUNS.resolve()):
        raise InputError(f"argument --dir {path}: is for other things than a sweep. Name a new folder.")
    with try_lock(path / LOCK, SECONDS_FOR_LOCK) as is_ours:
        if not is_ours:
            raise ResumeError(f"{path}: another sweep is running there. Stop it, or {NEW_FOLDER_HINT}.")
        if (sweep := Sweep.read(path)) is None:
            sweep, wanted.path = wanted, path
            sweep.save()
        elif found := sweep.differences(wanted, plan):
            lines = [f"{path}: holds another sweep.", *(f"  {line}" for line in found)]
            raise ResumeError("\n".join([*lines, f"Undo that, or {NEW_FOLDER_HINT}."]))
        for line in environment_differences(sweep.environment, wanted.environment):
            log.warning("Since the sweep began: %s. Its finished trials keep their scores.", line)
        yield sweep


def _matching_folder(wanted: Sweep, plan: Plan) -> Path | None:
    """The newest folder in runs/ that holds this same sweep."""
    unfinished = None
    for file in sorted(RUNS.glob(f"*/{SWEEP_RECORD}"), key=lambda file: -file.stat().st_mtime):
        try:
            sweep = Sweep.read(file.parent)
        except ResumeError as error:
            log.warning("%s", error)
            continue
        if sweep and not (found := sweep.differences(wanted, plan)):
            return sweep.path
        if sweep and sweep.with_status("started"):
            unfinished = unfinished or f"{sweep.path} differs ({found[0]})"
    if unfinished:
        log.warning("Starting a new sweep: the unfinished %s.", unfinished)
    return None


def _new_folder(plan: Plan) -> Path:
    _require_writable(RUNS)
    source = re.sub(r"[^\w-]+", "_", plan.first.data.source.rpartition(":")[2])[:40]
    return new_dated_folder("sweep", source)


def _require_writable(folder: Path) -> None:
    if reason := why_unwritable(folder):
        raise InputError(f"{folder}: can't be written ({reason}). Let this user write there, or set --dir.")


# Checks before the first trial


def find_goal(plan: Plan) -> tuple[Goal, dict[str, Any]]:
    """Return the metric to optimise, and the data's fingerprint.

    Each source is opened once here, so that trials don't race to download it.
    """
    for config in plan.checked:
        with locate_setting_errors(config):
            # Names that the schema can't check. A trial would, but perhaps hours into the sweep.
            resolve_model_name(config.model)
            # A user's task may make its own optimisers.
            if ":" not in config.training.optimizer.name + config.task.name:
                build_optimizers(config.training.optimizer, torch.nn.Linear(1, 1), None)
    goal, data = _goal_of(plan.first)
    others = {(one.data.source, one.task.name): one for one in plan.checked}
    del others[plan.first.data.source, plan.first.task.name]
    for config in others.values():
        if (other_goal := _goal_of(config)[0]) != goal:
            problem = f"changes the goal from {goal} to {other_goal}, so trials would not compare"
            with locate_setting_errors(config):
                raise SettingError("task.name", f"{problem}. Set training.monitor and training.monitor_mode.")
    return goal, data


def _goal_of(config: Config) -> tuple[Goal, dict[str, Any]]:
    with locate_setting_errors(config):
        task = build_task(config.task, cpu := torch.device("cpu"))
        monitor = Monitor(config.training, task, metrics_of(task, cpu), has_val=True)
        if not monitor.name.startswith("val/"):
            problem = f"is {monitor.name}, but a sweep chooses on validation data only"
            raise SettingError("training.monitor", f"{problem}. Set it to val/loss, say.")
        monitor.check(detailed.metric_names if (detailed := members_of(task).detailed) else [monitor.name])
        source = source_of(config)
        if "val" not in source.splits:
            key = "data.source" if config.data.val_fraction is None else "data.val_fraction"
            problem = "gives no validation set to choose a trial on"
            raise SettingError(key, f"{problem}. Set data.val_fraction=0.1.")
    return Goal(monitor.name, "max" if monitor.sign() > 0 else "min"), data_fingerprint(source)


# The search


def propose(space: Space, sweep: Sweep) -> Point:
    """Ask Optuna for a point that no trial has had. The space must have one left."""
    # It is optional.
    import optuna

    def distribution(axis: list[str] | Range) -> Any:
        if isinstance(axis, list):
            return optuna.distributions.CategoricalDistribution(axis)
        if axis.kind == "int":
            return optuna.distributions.IntDistribution(int(axis.low), int(axis.high))
        return optuna.distributions.FloatDistribution(axis.low, axis.high, log=axis.kind == "log")

    def as_optuna_trial(trial: Trial) -> Any:
        params: dict[str, Any] = dict(trial.values)
        for key, axis in space.ranges.items():
            params[key] = int(params[key]) if axis.kind == "int" else float(params[key])
        outcome: dict[str, Any] = {"state": optuna.trial.TrialState.RUNNING}
        if trial.status != "started":
            # A trial with no score gets the worst value: Optuna would learn nothing from its own FAIL.
            outcome = {"value": math.inf if trial.score is None else sweep.goal.cost(trial.score)}
        return optuna.trial.create_trial(params=params, distributions=distributions, **outcome)

    def ask(study: Any) -> Point:
        values, ranges = study.ask(distributions).params, space.ranges
        return {key: ranges[key].text(values[key]) if key in ranges else values[key] for key in space.axes}

    distributions = {key: distribution(axis) for key, axis in space.axes.items()}
    seed = derive_seed(sweep.settings["seed"], "sweep", len(sweep.trials)) % 2**32
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        # constant_liar keeps it away from the points of the trials that are still running.
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, constant_liar=True))
        study.add_trials([as_optuna_trial(trial) for trial in sweep.trials])
        point = ask(study)
    # Training a point again would only repeat its score.
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    while any(trial.values == point for trial in sweep.trials):
        point = ask(study)
    return point


# Running the trials


def slot_environments(configs: Sequence[Config], parallel: int | None, trials: int) -> list[dict[str, str]]:
    """For each trial that can run at once, the environment variables that give it its GPUs and cores."""
    width, devices = max(map(_processes_of, configs)), set()
    for config in {(one.run.device, one.run.processes): one for one in configs}.values():
        with locate_setting_errors(config):
            devices.add(choose_device(config.run, _processes_of(config)))
    gpus = _visible_gpus() if "cuda" in devices else []
    groups = [",".join(gpus[start : start + width]) for start in range(0, len(gpus) - width + 1, width)]
    count = min(parallel or len(groups) or 1, trials)
    shared = {}
    if count > 1:
        threads = max(1, min(choose_threads(RunConfig()), usable_cpus() // (count * width)))
        # With LOCAL_WORLD_SIZE, a run takes only its share of the cores and memory for loader workers.
        shared = {"OMP_NUM_THREADS": str(threads), "LOCAL_WORLD_SIZE": str(count)}
    return [{**shared, **({_VISIBLE_GPUS: groups[n % len(groups)]} if groups else {})} for n in range(count)]


def _visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    names = os.environ[_VISIBLE_GPUS].split(",") if _VISIBLE_GPUS in os.environ else map(str, range(count))
    return [name.strip() for name in names][:count]


def _processes_of(config: Config) -> int:
    """In a sweep, `auto` is one process: each GPU gets a trial of its own."""
    return 1 if config.run.processes == "auto" else config.run.processes


class _Slot:
    """A child process that trains one trial at a time. It is reused where that is safe."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = ExitStack()
        self._jobs = 0
        self._is_reusable = False

    def start(self, config: Config, log: Path) -> None:
        # A user's modules and torch.compile leave state in the process.
        self._is_reusable = not (config.run.compile or config.callbacks or callables_in(config.model_dump()))
        if self._process is None or self._process.poll() is not None or not self._is_reusable:
            self.close()
            self._spawn(log)
        self._jobs += 1
        self._mailbox.post(f"{JOB}.{self._jobs}", (config, os.fspath(log)))

    def _spawn(self, log: Path) -> None:
        self._mailbox, self._jobs = self._cleanup.enter_context(new_mailbox()), 0
        arguments = [str(self._mailbox.path), str(os.getpid()), *sys.path]
        with log.open("ab") as file:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _CHILD_PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env={**os.environ, **self.environment, "PYTHONIOENCODING": "utf-8:backslashreplace"},
                # So that it gets no Ctrl+C from the terminal: the sweep passes that on, once.
                start_new_session=True,
            )
        tie_to_parent(self._process, with_descendants=True)

    def poll(self) -> TrialResult | None:
        """The trial's result, or None while it runs."""
        assert self._process
        code, name = self._process.poll(), f"{OUTCOME}.{self._jobs}"
        if self._mailbox.has(name):
            result: TrialResult = self._mailbox.read(name)
        elif code is not None:
            result = TrialResult(_DIED, f"Its process {describe_exit(code)}.")
        else:
            return None
        # A failure may leave CUDA unusable.
        if result.exit_status or not self._is_reusable:
            self.close()
        return result

    def stop(self) -> None:
        """Ask the trial to save a checkpoint and end."""
        self._mailbox.order(STOP)

    def close(self) -> None:
        """End an idle process, and give it time for its exit handlers, such as a callback's upload."""
        if self._process:
            self._mailbox.order(LEAVE)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
        self.kill()

    def kill(self) -> None:
        if self._process:
            kill_with_children(self._process)
            self._process.wait()
            self._process = None
        self._cleanup.close()


class _Job(NamedTuple):
    """One run. Without folds, a trial has only run 0."""

    trial: Trial
    fold: int


class _Scheduler:
    """Keeps every slot busy until the trials run out, or a signal arrives."""

    def __init__(self, sweep: Sweep, plan: Plan, slots: list[_Slot], signals: StopSignals) -> None:
        self._sweep, self._plan, self._slots, self._signals = sweep, plan, slots, signals
        self._busy: dict[_Slot, _Job] = {}
        self._deaths = Counter[tuple[int, int]]()

    def run(self) -> None:
        pending, is_stopping = self._pending_jobs(), False
        with ExitStack() as cleanup:
            for slot in self._slots:
                cleanup.callback(slot.kill)
            while True:
                for slot, job in list(self._busy.items()):
                    if result := slot.poll():
                        self._on_job_end(slot, job, result)
                for slot in self._slots:
                    while not (slot in self._busy or self._signals.received) and (one := next(pending, None)):
                        self._start(slot, one)
                    if slot not in self._busy:
                        slot.close()
                if not self._busy:
                    return
                if self._signals.received and not is_stopping:
                    is_stopping = True
                    for slot in self._busy:
                        slot.stop()
                    say("Saving the trials that are running. Ctrl+C ends them at once.")
                time.sleep(POLL_INTERVAL)

    def _pending_jobs(self) -> Iterator[_Job]:
        for trial in self._pending_trials():
            # Read again from the runs, so that one whose folder is gone is trained again.
            trial.folds = {}
            # Once a fold has no score, the trial can have none.
            yield from (_Job(trial, n) for n in range(self._sweep.folds or 1) if trial.status == "started")

    def _pending_trials(self) -> Iterator[Trial]:
        """Unfinished trials, then new ones. Lazy, so that a search can use the latest scores."""
        sweep, space = self._sweep, self._plan.space
        yield from sweep.with_status("started")
        grid = (point for point in space.grid() if all(point != trial.values for trial in sweep.trials))
        while len(sweep.trials) < self._plan.total:
            point = propose(space, sweep) if sweep.method == "search" else next(grid)
            sweep.trials.append(Trial(len(sweep.trials) + 1, point))
            yield sweep.trials[-1]

    def _start(self, slot: _Slot, job: _Job) -> None:
        self._sweep.save()
        folder = self._sweep.folders(job.trial)[job.fold]
        try:
            config, has_finished = self._plan.config(job.trial.values, job.fold), folder.is_finished
        # A search may combine values that are each valid, but not together.
        except InputError as error:
            self._record(job, TrialResult(2, str(error)))
            return
        # It ended before the sweep was killed.
        if has_finished:
            self._record(job, TrialResult(0))
            return
        config.run.dir, config.run.processes = folder.path.as_posix(), _processes_of(config)
        place = f" on GPU {slot.environment[_VISIBLE_GPUS]}" if _VISIBLE_GPUS in slot.environment else ""
        verb = "resumes" if folder.path.exists() else "starts"
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            slot.start(config, folder.path / LOG)
        except OSError as error:
            raise write_failure(folder.path / LOG, error) from None
        self._busy[slot] = job
        values = " ".join(map("=".join, job.trial.values.items()))
        say(f"{self._label(job)} {verb}{place}{values and ': '}{values}")

    def _on_job_end(self, slot: _Slot, job: _Job, result: TrialResult) -> None:
        del self._busy[slot]
        if result.exit_status != _DIED:
            self._record(job, result)
        elif not self._signals.received:
            self._deaths[job.trial.number, job.fold] += 1
            if self._deaths[job.trial.number, job.fold] > _MAX_RESTARTS:
                error = f"{result.error} That was start {_MAX_RESTARTS + 1} in a row."
                self._record(job, TrialResult(1, error))
            else:
                say(f"{self._label(job)} was cut short. {result.error}")
                self._start(slot, job)

    def _record(self, job: _Job, result: TrialResult) -> None:
        sweep, trial, metric = self._sweep, job.trial, self._sweep.goal.metric
        # The scores of the run's final weights, which `predict` and `export` use, and not its best ever.
        metrics = {} if result.exit_status else sweep.folders(trial)[job.fold].summary().get("metrics", {})
        if not result.exit_status and metric not in metrics:
            error = f"It gave no {metric}. Every trial needs a validation set, and that metric."
            result = TrialResult(2, error)
        score = metrics.get(metric)
        if score is None and trial.status == "started":
            trial.exit_status, trial.error = result
            trial.status = "failed" if result.exit_status else "diverged"
        elif score is not None and sweep.folds:
            trial.folds[str(job.fold)] = {name: metrics[name] for name in metrics if name.startswith("val/")}
            if len(trial.folds) == sweep.folds:
                trial.status, trial.exit_status, trial.score = "finished", 0, mean(trial.scores(metric))
        elif score is not None:
            trial.status, trial.exit_status, trial.score = "finished", 0, score
        sweep.save()
        status = "failed" if result.exit_status else "diverged" if score is None else "finished"
        outcome = why_unscored(result.error, metric) if score is None else f"{metric} {score:.5g}"
        say(f"{self._label(job)} {status}: {outcome}")

    def _label(self, job: _Job) -> str:
        label = f"Trial {job.trial.number}/{max(self._plan.total, len(self._sweep.trials))}"
        if not self._sweep.folds:
            return label
        return f"{label}, fold {job.fold}" if self._sweep.space else f"Fold {job.fold}"
