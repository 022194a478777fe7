"""What a sweep prints, and what it leaves: best.yaml and report.html. No test score is read here."""

import logging
import textwrap
from pathlib import Path

from framework.config.changes import stored_form
from framework.config.scalars import to_yaml
from framework.host import successors
from framework.host.errors import InputError, RunError
from framework.report.console import as_argument
from framework.workflows.run_folder import CONFIG, error_line
from framework.workflows.sweep.plan import Plan
from framework.workflows.sweep.record import LOG, Sweep, Trial
from framework.workflows.trust import RunsCode

BEST, REPORT = "best.yaml", "report.html"
MOST_IN_REPORT = 20
MOST_IN_A_LINE = 240
log = logging.getLogger("crosstrain")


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
        settings = successors.read(sweep.folder(best).path / CONFIG)
    except FileNotFoundError:
        config = plan.config(best.values)
        config.run.dir = None
        settings = to_yaml(stored_form(config)).encode()
    heading = f"# Trial {best.number} of the sweep, which had {sweep.goal}: {best.score:.5g}\n"
    successors.store(sweep.path / BEST, heading.encode() + settings)
    RunsCode(sweep.path, sweep.path / BEST).remember()


def _write_report(sweep: Sweep, ranked: list[Trial]) -> bool:
    runs = [sweep.folder(trial).path for trial in ranked]
    try:
        from framework.workflows.report import write_report

        write_report(list(filter(Path.exists, runs))[:MOST_IN_REPORT], sweep.path / REPORT, hide_test=True)
    # The trials and the best config stand without it.
    except Exception as error:
        log.warning("%s was not written (%s). Run this again to try once more.", REPORT, error_line(error))
        return False
    return True
