"""`crosstrain sweep`: runs the trials, and ranks them."""

import logging
import os
import subprocess
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from framework.config.edit import stored_form
from framework.config.load import callables_in, locate_setting_errors
from framework.config.schema import Config, RunConfig
from framework.config.yaml_io import to_yaml
from framework.data.source import data_fingerprint
from framework.engine.callbacks import Monitor
from framework.engine.devices import choose_device, choose_threads
from framework.engine.evaluator import metrics_of
from framework.engine.optim import build_optimizers
from framework.host.errors import InputError, Interrupted, RunError, SettingError
from framework.host.files import read_latest, write_failure, write_latest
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
from framework.report.console import as_argument
from framework.runs.build import source_of
from framework.runs.run_dir import CONFIG, error_line
from framework.runs.trust import RunsCode
from framework.tasks.base import build_task
from framework.tasks.builtin import BuiltInTask
from framework.tools.sweep_plan import LOG, Goal, Plan, Sweep, Trial, claimed
from framework.tools.sweep_trial import TrialResult

log = logging.getLogger("crosstrain")

# Not `-m`: the child must find this very copy of the package, and whatever else the sweep could import.
_PROGRAM = (
    "import sys; box, parent, *sys.path = sys.argv[1:]; "
    "from framework.tools.sweep_trial import trial_main; trial_main(box, parent)"
)
GPUS = "CUDA_VISIBLE_DEVICES"
DIED = -1
SECONDS_TO_LEAVE = 30.0

BEST, REPORT = "best.yaml", "report.html"
MOST_IN_REPORT = 20
MOST_IN_A_LINE = 240

# A trial that is killed goes on from its checkpoint, but one that runs out of memory would do so for ever.
MOST_RESTARTS = 2


def find_goal(plan: Plan) -> tuple[Goal, dict[str, Any]]:
    """And the fingerprint of the data. Each source is opened once, so trials don't race to download it."""
    for config in plan.checked:
        with locate_setting_errors(config):
            _check_torchs_names(config)
    goal, data = _goal_of(plan.first)
    others = {(one.data.source, one.task.name): one for one in plan.checked}
    del others[plan.first.data.source, plan.first.task.name]
    for config in others.values():
        if (theirs := _goal_of(config)[0]) != goal:
            problem = f"changes the goal from {goal} to {theirs}, so trials would not compare"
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
        monitor.check(task.gives if isinstance(task, BuiltInTask) else [monitor.name])
        source = source_of(config)
        if "val" not in source.splits:
            key = "data.source" if config.data.val_fraction is None else "data.val_fraction"
            raise SettingError(
                key, "gives no validation set to choose a trial on. Set data.val_fraction=0.1."
            )
    monitor.observe({monitor.name: 0.0}, 0)
    prefers_higher = monitor.observe({monitor.name: 1.0}, 0)
    return Goal(monitor.name, "max" if prefers_higher else "min"), data_fingerprint(source)


def _check_torchs_names(config: Config) -> None:
    """What the schema can't check. A run would find it too, but perhaps hours into the sweep."""
    model, optimizer = config.model, config.training.optimizer
    if not (model.name in model.built_in_args or ":" in model.name or model.name.startswith("timm/")):
        # On use: importing torchvision takes as long as importing torch.
        from framework.models.pretrained import known_name

        known_name(model)
    # A user's task may make its own optimisers.
    if ":" not in optimizer.name + config.task.name:
        build_optimizers(optimizer, torch.nn.Linear(1, 1), None)


def processes_of(config: Config) -> int:
    """Not one for each GPU: they have a trial each instead."""
    return 1 if config.run.processes == "auto" else config.run.processes


def environments(configs: Sequence[Config], parallel: int | None, trials: int) -> list[dict[str, str]]:
    """The variables that set each slot apart."""
    width, devices = max(map(processes_of, configs)), set()
    for config in {(one.run.device, one.run.processes): one for one in configs}.values():
        with locate_setting_errors(config):
            devices.add(choose_device(config.run, processes_of(config)))
    gpus = _visible_gpus() if "cuda" in devices else []
    groups = [",".join(gpus[start : start + width]) for start in range(0, len(gpus) - width + 1, width)]
    count = min(parallel or len(groups) or 1, trials)
    shared = {}
    if count > 1:
        threads = max(1, min(choose_threads(RunConfig()), usable_cpus() // (count * width)))
        # By the second, a run sizes its loader workers and their memory for that many neighbours.
        shared = {"OMP_NUM_THREADS": str(threads), "LOCAL_WORLD_SIZE": str(count)}
    return [{**shared, **({GPUS: groups[n % len(groups)]} if groups else {})} for n in range(count)]


def _visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    names = os.environ[GPUS].split(",") if GPUS in os.environ else map(str, range(count))
    return [name.strip() for name in names][:count]


class Slot:
    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self._process: subprocess.Popen[bytes] | None = None
        self._held = ExitStack()
        self._jobs = 0
        self._is_reusable = False

    def start(self, config: Config, log: Path) -> None:
        if self._process is None or self._process.poll() is not None or not _leaves_no_trace(config):
            self.leave()
            self._spawn(log)
        self._jobs, self._is_reusable = self._jobs + 1, _leaves_no_trace(config)
        self._mailbox.post(f"{JOB}.{self._jobs}", (config, os.fspath(log)))

    def _spawn(self, log: Path) -> None:
        self._mailbox, self._jobs = self._held.enter_context(new_mailbox()), 0
        with log.open("ab") as file:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, str(self._mailbox.path), str(os.getpid()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env={**os.environ, **self.environment, "PYTHONIOENCODING": "utf-8:backslashreplace"},
                # Out of the terminal's reach: the sweep passes a Ctrl+C on, once.
                start_new_session=True,
            )
        tie_to_parent(self._process, with_descendants=True)

    def ending(self) -> TrialResult | None:
        """None while the trial runs."""
        assert self._process
        code, name = self._process.poll(), f"{OUTCOME}.{self._jobs}"
        if self._mailbox.has(name):
            ending: TrialResult = self._mailbox.read(name)
        elif code is not None:
            ending = TrialResult(DIED, f"Its process {describe_exit(code)}.")
        else:
            return None
        # A failure may leave CUDA unusable.
        if ending.exit_status or not self._is_reusable:
            self.leave()
        return ending

    def stop(self) -> None:
        """Have the trial save and end."""
        if self._process:
            self._mailbox.order(STOP)

    def leave(self) -> None:
        """Let an idle process run what it does at exit, such as a callback's upload."""
        if self._process:
            self._mailbox.order(LEAVE)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(SECONDS_TO_LEAVE)
        self.kill()

    def kill(self) -> None:
        if self._process:
            kill_with_children(self._process)
            self._process.wait()
            self._process = None
        self._held.close()


def _leaves_no_trace(config: Config) -> bool:
    """Whether the next trial may have this one's process. A user's modules and the compiler keep state."""
    return not (config.run.compile or config.callbacks or callables_in(config.model_dump()))


def say(line: str) -> None:
    print(line, flush=True)


def introduce(sweep: Sweep, plan: Plan, slots: int) -> None:
    total, ended = max(plan.total, len(sweep.trials)), len(sweep.trials) - len(sweep.having("started"))
    whole = ", which is every point" if sweep.method == "search" and total == plan.space.size else ""
    say(f"Sweep   {sweep.path}")
    say(
        f"Trials  a {sweep.method} of {total}{whole}, {slots} at a time"
        + f"; {ended} have ended" * (ended > 0)
    )
    say(f"Goal    {sweep.goal}")
    say(f"Logs    {sweep.path / 'trials' / 'NUMBER' / LOG}")


def why(trial: Trial, metric: str) -> str:
    """One line on a trial that has no score: the start of its error, and the cure, which comes last."""
    lines = (trial.error or f"Its {metric} is not finite.").splitlines()
    lines = lines[:1] + lines[1:][-1:]
    return " ".join(textwrap.shorten(line, MOST_IN_A_LINE, placeholder=" ...") for line in lines)


def conclude(sweep: Sweep, plan: Plan) -> None:
    ranked = sweep.ranked()
    others = [trial for trial in sweep.trials if trial.status != "finished"]
    say("\n".join(["", *_table(sweep, ranked, others), ""]))
    retry = "Running this again tries the failed trials again."
    if not ranked:
        first = others[0]
        lines = [f"No trial gave a score. Trial {first.number}: {why(first, sweep.goal.metric)}"]
        lines += [f"See {file}" for file in [sweep.folder(first).path / LOG] if file.exists()]
        kind = InputError if all(trial.exit_status == 2 for trial in others) else RunError
        raise kind("\n".join(lines + [retry] * bool(sweep.having("failed"))))
    if sweep.having("failed"):
        say(retry)
    best = ranked[0]
    _write_best(sweep, plan, best)
    say(f"Best    trial {best.number}, with {sweep.goal.metric} {best.score:.5g}")
    say(f"Config  {sweep.path / BEST}")
    if _write_report(sweep, ranked):
        say(f"Report  {sweep.path / REPORT}")
    run, config = as_argument(sweep.folder(best).path), as_argument(sweep.path / BEST)
    say(f"Next: `crosstrain evaluate {run}`, or `crosstrain train {config}`.")


def _table(sweep: Sweep, ranked: list[Trial], others: list[Trial]) -> list[str]:
    outcomes = [(str(rank), trial, f"{trial.score:.5g}") for rank, trial in enumerate(ranked, 1)]
    outcomes += [("-", trial, trial.status) for trial in others]
    rows = [["rank", "trial", sweep.goal.metric, *sweep.space]]
    for rank, trial, outcome in outcomes:
        rows.append([rank, str(trial.number), outcome, *(trial.values[key] for key in sweep.space)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _write_best(sweep: Sweep, plan: Plan, best: Trial) -> None:
    try:
        # It has the threads and the precision that `auto` came to.
        settings = read_latest(sweep.folder(best).path / CONFIG)
    except FileNotFoundError:
        config = plan.config(best.values)
        config.run.dir = None
        settings = to_yaml(stored_form(config)).encode()
    heading = f"# Trial {best.number} of the sweep, which had {sweep.goal}: {best.score:.5g}\n"
    write_latest(sweep.path / BEST, heading.encode() + settings)
    RunsCode(sweep.path, sweep.path / BEST).remember()


def _write_report(sweep: Sweep, ranked: list[Trial]) -> bool:
    runs = [sweep.folder(trial).path for trial in ranked]
    try:
        from framework.report.html import write_report

        write_report(list(filter(Path.exists, runs))[:MOST_IN_REPORT], sweep.path / REPORT, hide_test=True)
    # The trials and the best config stand without it.
    except Exception as error:
        log.warning("%s was not written (%s). Run this again to try once more.", REPORT, error_line(error))
        return False
    return True


def run_sweep(plan: Plan, folder: str | None, parallel: int | None) -> None:
    survive_dead_console()
    with StopSignals() as signals:
        slots = [Slot(one) for one in environments(plan.checked, parallel, plan.total)]
        with claimed(Sweep.of(plan, *find_goal(plan)), plan, folder) as sweep:
            introduce(sweep, plan, len(slots))
            for caution in plan.cautions(sweep.goal.metric):
                log.warning("%s", caution)
            _retry_failures(sweep, plan)
            signals.defer()
            _Scheduler(sweep, plan, slots, signals).run()
            if _is_complete(sweep, plan):
                conclude(sweep, plan)
            else:
                say(f"Interrupted. To go on in {sweep.path}, run this again.")
    if signals.received:
        raise Interrupted(signals.received)


def _is_complete(sweep: Sweep, plan: Plan) -> bool:
    return len(sweep.trials) >= plan.total and not sweep.having("started")


def _retry_failures(sweep: Sweep, plan: Plan) -> None:
    """Only after the end, so that a kill and a resume do no more than an unbroken sweep would."""
    if not _is_complete(sweep, plan):
        return
    if failed := sweep.having("failed"):
        say(f"Trying the {len(failed)} failed trial(s) again.")
    else:
        say("It has already finished, so nothing is trained. For a new sweep, name a new folder with --dir.")
    for trial in failed:
        trial.status, trial.error, trial.exit_status = "started", None, None


class _Scheduler:
    def __init__(self, sweep: Sweep, plan: Plan, slots: list[Slot], signals: StopSignals) -> None:
        self._sweep, self._plan, self._slots, self._signals = sweep, plan, slots, signals
        self._busy: dict[Slot, Trial] = {}
        self._deaths = Counter[int]()

    def run(self) -> None:
        waiting, is_stopping = self._waiting(), False
        with ExitStack() as cleanup:
            for slot in self._slots:
                cleanup.callback(slot.kill)
            while True:
                for slot, trial in list(self._busy.items()):
                    if ending := slot.ending():
                        self._take(slot, trial, ending)
                for slot in self._slots:
                    while not (slot in self._busy or self._signals.received) and (one := next(waiting, None)):
                        self._start(slot, one)
                    if slot not in self._busy:
                        slot.leave()
                if not self._busy:
                    return
                if self._signals.received and not is_stopping:
                    is_stopping = True
                    for slot in self._busy:
                        slot.stop()
                    say("Saving the trials that are running. Ctrl+C ends them at once.")
                time.sleep(POLL_INTERVAL)

    def _waiting(self) -> Iterator[Trial]:
        """Lazy: a search proposes from the scores that are in by then."""
        sweep, space = self._sweep, self._plan.space
        yield from sweep.having("started")
        grid = (point for point in space.grid() if all(point != trial.values for trial in sweep.trials))
        while len(sweep.trials) < self._plan.total:
            if sweep.method == "search":
                from framework.tools.sweep_plan import propose

                point = propose(space, sweep)
            else:
                point = next(grid)
            sweep.trials.append(Trial(len(sweep.trials) + 1, point))
            yield sweep.trials[-1]

    def _start(self, slot: Slot, trial: Trial) -> None:
        self._sweep.save()
        folder = self._sweep.folder(trial)
        try:
            config, has_finished = self._plan.config(trial.values), folder.is_finished
        # A search may join values that are valid only apart.
        except InputError as error:
            self._record(trial, TrialResult(2, str(error)))
            return
        # It ended just before the sweep was killed.
        if has_finished:
            self._record(trial, TrialResult(0))
            return
        config.run.dir, config.run.processes = folder.path.as_posix(), processes_of(config)
        place = f" on GPU {slot.environment[GPUS]}" if GPUS in slot.environment else ""
        verb = "goes on" if folder.path.exists() else "starts"
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            slot.start(config, folder.path / LOG)
        except OSError as error:
            raise write_failure(folder.path / LOG, error) from None
        self._busy[slot] = trial
        say(f"{self._name(trial)} {verb}{place}: {' '.join(map('='.join, trial.values.items()))}")

    def _take(self, slot: Slot, trial: Trial, ending: TrialResult) -> None:
        del self._busy[slot]
        if ending.exit_status != DIED:
            self._record(trial, ending)
        elif not self._signals.received:
            self._deaths[trial.number] += 1
            if self._deaths[trial.number] > MOST_RESTARTS:
                self._record(
                    trial, TrialResult(1, f"{ending.error} That was start {MOST_RESTARTS + 1} in a row.")
                )
            else:
                say(f"{self._name(trial)} was cut short. {ending.error}")
                self._start(slot, trial)

    def _record(self, trial: Trial, ending: TrialResult) -> None:
        metric = self._sweep.goal.metric
        # Those of the weights that the run ends with, which `predict` and `export` take.
        metrics = {} if ending.exit_status else self._sweep.folder(trial).summary().get("metrics", {})
        if not ending.exit_status and metric not in metrics:
            ending = TrialResult(
                2, f"It gave no {metric}. Every trial needs a validation set, and that metric."
            )
        trial.exit_status, trial.error, trial.score = *ending, metrics.get(metric)
        trial.status = "failed" if ending.exit_status else "diverged" if trial.score is None else "finished"
        self._sweep.save()
        outcome = f"{metric} {trial.score:.5g}" if trial.status == "finished" else why(trial, metric)
        say(f"{self._name(trial)} {trial.status}: {outcome}")

    def _name(self, trial: Trial) -> str:
        return f"Trial {trial.number}/{max(self._plan.total, len(self._sweep.trials))}"
