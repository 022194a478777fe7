"""A whole sweep: claim its folder, keep every slot busy, and record each trial before and after it runs."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack

from framework.host.console import survive_dead_console
from framework.host.errors import InputError, Interrupted
from framework.host.files import write_failure
from framework.host.processes import StopSignals
from framework.workflows.launch.mailbox import SECONDS_BETWEEN_LOOKS
from framework.workflows.sweep import results
from framework.workflows.sweep.child import Ending
from framework.workflows.sweep.goal import find_goal
from framework.workflows.sweep.plan import Plan
from framework.workflows.sweep.record import LOG, Sweep, Trial, claimed
from framework.workflows.sweep.results import say
from framework.workflows.sweep.slots import DIED, GPUS, Slot, environments, processes_of

# A trial that is killed goes on from its checkpoint, but one that runs out of memory would do so for ever.
MOST_RESTARTS = 2
log = logging.getLogger("crosstrain")


def run_sweep(plan: Plan, folder: str | None, parallel: int | None) -> None:
    survive_dead_console()
    with StopSignals() as signals:
        slots = [Slot(one) for one in environments(plan.checked, parallel, plan.total)]
        with claimed(Sweep.of(plan, *find_goal(plan)), plan, folder) as sweep:
            results.introduce(sweep, plan, len(slots))
            for caution in plan.cautions(sweep.goal.metric):
                log.warning("%s", caution)
            _retry_failures(sweep, plan)
            signals.defer()
            _Scheduler(sweep, plan, slots, signals).run()
            if _is_complete(sweep, plan):
                results.conclude(sweep, plan)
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
                time.sleep(SECONDS_BETWEEN_LOOKS)

    def _waiting(self) -> Iterator[Trial]:
        """Lazy: a search proposes from the scores that are in by then."""
        sweep, space = self._sweep, self._plan.space
        yield from sweep.having("started")
        grid = (point for point in space.grid() if all(point != trial.values for trial in sweep.trials))
        while len(sweep.trials) < self._plan.total:
            if sweep.method == "search":
                from framework.workflows.sweep.search import propose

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
            self._record(trial, Ending(2, str(error)))
            return
        # It ended just before the sweep was killed.
        if has_finished:
            self._record(trial, Ending(0))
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

    def _take(self, slot: Slot, trial: Trial, ending: Ending) -> None:
        del self._busy[slot]
        if ending.exit_status != DIED:
            self._record(trial, ending)
        elif not self._signals.received:
            self._deaths[trial.number] += 1
            if self._deaths[trial.number] > MOST_RESTARTS:
                self._record(trial, Ending(1, f"{ending.error} That was start {MOST_RESTARTS + 1} in a row."))
            else:
                say(f"{self._name(trial)} was cut short. {ending.error}")
                self._start(slot, trial)

    def _record(self, trial: Trial, ending: Ending) -> None:
        metric = self._sweep.goal.metric
        # Those of the weights that the run ends with, which `predict` and `export` take.
        metrics = {} if ending.exit_status else self._sweep.folder(trial).summary().get("metrics", {})
        if not ending.exit_status and metric not in metrics:
            ending = Ending(2, f"It gave no {metric}. Every trial needs a validation set, and that metric.")
        trial.exit_status, trial.error, trial.score = *ending, metrics.get(metric)
        trial.status = "failed" if ending.exit_status else "diverged" if trial.score is None else "finished"
        self._sweep.save()
        outcome = f"{metric} {trial.score:.5g}" if trial.status == "finished" else results.why(trial, metric)
        say(f"{self._name(trial)} {trial.status}: {outcome}")

    def _name(self, trial: Trial) -> str:
        return f"Trial {trial.number}/{max(self._plan.total, len(self._sweep.trials))}"
