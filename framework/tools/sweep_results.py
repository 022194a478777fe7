"""What a sweep prints, and the files that it ends with."""

import logging
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, stdev

from framework.config.edit import stored_form
from framework.config.yaml_io import to_yaml
from framework.host.errors import InputError, RunError
from framework.host.files import read_latest, remove_all_versions, write_latest
from framework.inference.load import FOLDS, OUT_OF_FOLD
from framework.inference.out_of_fold import write_out_of_fold
from framework.report.console import as_argument
from framework.report.html import write_report
from framework.report.run_files import REPORT, write_json
from framework.runs.run_dir import CONFIG, error_line
from framework.runs.trust import RunCode
from framework.tools.sweep_plan import Plan
from framework.tools.sweep_record import LOG, NEW_FOLDER_HINT, Sweep, Trial

log = logging.getLogger("crosstrain")

_BEST_CONFIG = "best.yaml"
_MAX_TRIALS_IN_REPORT = 20
_MAX_ERROR_LENGTH = 240


def say(line: str) -> None:
    print(line, flush=True)


def print_header(sweep: Sweep, plan: Plan, slots: int) -> None:
    total, ended = max(plan.total, len(sweep.trials)), len(sweep.trials) - len(sweep.with_status("started"))
    whole = ", which is every point" if sweep.method == "search" and total == plan.space.size else ""
    say(f"Sweep   {sweep.path}")
    progress = f"; {ended} have ended" if ended else ""
    if sweep.space:
        say(f"Trials  a {sweep.method} of {total}{whole}, {slots} at a time{progress}")
    if sweep.folds:
        say(f"Folds   {sweep.folds}" + (" for each trial" if sweep.space else f", {slots} at a time"))
    if sweep.space:
        say(f"Goal    {sweep.goal}{', as the mean over the folds' if sweep.folds else ''}")
    say(f"Logs    {sweep.path / 'trials' / ('NUMBER-foldN' if sweep.folds else 'NUMBER') / LOG}")


def why_unscored(error: str | None, metric: str) -> str:
    """Why a trial has no score: the first line of its error, and the last, which has the hint."""
    lines = (error or f"Its {metric} is NaN or Inf.").splitlines()
    lines = lines[:1] + lines[1:][-1:]
    return " ".join(textwrap.shorten(line, _MAX_ERROR_LENGTH, placeholder=" ...") for line in lines)


def finish(sweep: Sweep, plan: Plan) -> None:
    """Print the ranking, and write the best config and the report. Raise if no trial has a score."""
    ranked = sweep.ranked()
    others = [trial for trial in sweep.trials if trial.status != "finished"]
    if sweep.space:
        say("\n".join(["", *_ranking_table(sweep, ranked, others), ""]))
    retry = "Running this again tries the failed trials again."
    if not ranked:
        first = others[0]
        reason = why_unscored(first.error, sweep.goal.metric)
        lines = [f"No trial gave a score. Trial {first.number}: {reason}"]
        unscored = (run for fold, run in enumerate(sweep.folders(first)) if str(fold) not in first.folds)
        if (log_file := next(unscored).path / LOG).exists():
            lines.append(f"See {log_file}")
        if sweep.with_status("failed"):
            lines.append(retry)
        error_type = InputError if all(trial.exit_status == 2 for trial in others) else RunError
        raise error_type("\n".join(lines))
    if sweep.with_status("failed"):
        say(retry)
    best = ranked[0]
    _write_best(sweep, plan, best)
    if sweep.space:
        say(f"Best    trial {best.number}, with {sweep.goal.metric} {best.score:.5g}")
        say(f"Config  {sweep.path / _BEST_CONFIG}")
    if sweep.folds:
        _finish_folds(sweep, plan, ranked)
        return
    _write_report(sweep, [sweep.folders(trial)[0].path for trial in ranked])
    run, config = as_argument(sweep.folders(best)[0].path), as_argument(sweep.path / _BEST_CONFIG)
    say(f"Next: `crosstrain evaluate {run}`, or `crosstrain train {config}`.")


def _finish_folds(sweep: Sweep, plan: Plan, ranked: list[Trial]) -> None:
    best, runs = ranked[0], [folder.path for folder in sweep.folders(ranked[0])]
    # They may be another trial's, from before a search went on.
    for name in OUT_OF_FOLD, FOLDS:
        remove_all_versions(sweep.path / name)
    found = [record["data"] for folder in sweep.folders(best) if (record := folder.record())]
    if len({(data.get("built_in"), data.get("groups")) for data in found}) > 1:
        problem = "the data changed between the folds, so one may have trained on another's test samples"
        raise RunError(f"{sweep.path}: {problem}. Leave the data as it is, and {NEW_FOLDER_HINT}.")
    say("\n".join(["", *_folds_table(best), "", "std is the sample standard deviation over the folds."]))
    if plan.config(best.values).training.early_stopping:
        say("Each fold also chose when its run stopped, so these scores are a little optimistic.")
    if len(ranked) > 1:
        say("The folds also chose this trial, so its scores are a little optimistic.")
    if gone := [run for run in runs if not run.exists()]:
        log.warning("%s is gone, so there is no %s, and no models to average.", gone[0], OUT_OF_FOLD)
        return
    names = [run.relative_to(sweep.path).as_posix() for run in runs]
    write_json(sweep.path / FOLDS, {"format": 1, "runs": names})
    with _optional_file("OOF", sweep.path / OUT_OF_FOLD) as path:
        write_out_of_fold(runs, path)
    _write_report(sweep, runs)
    folder, has_test = as_argument(sweep.path), "test" in sweep.data["splits"]
    test = f", and `crosstrain evaluate {folder}` scores that on the test set" if has_test else ""
    say(f"Next: `crosstrain predict {folder} INPUT` averages the {len(runs)} models{test}.")


def _folds_table(trial: Trial) -> list[str]:
    """A dash is a score that is undefined. val/count shows how unequal the groups have made the folds."""
    rows = [["metric", "mean", "std", *(f"fold {fold}" for fold in range(len(trial.folds)))]]
    for name in trial.folds["0"]:
        scores = trial.scores(name)
        cells = ["-" if score is None else f"{score:.5g}" for score in scores]
        spread = ["-", "-"] if None in scores else [f"{mean(scores):.5g}", f"{stdev(scores):.2g}"]
        rows.append([name, *spread, *cells])
    return _aligned(rows)


def _ranking_table(sweep: Sweep, ranked: list[Trial], others: list[Trial]) -> list[str]:
    def score(trial: Trial) -> str:
        spread = f" (std {stdev(trial.scores(sweep.goal.metric)):.2g})" if sweep.folds else ""
        return f"{trial.score:.5g}{spread}"

    outcomes = [(str(rank), trial, score(trial)) for rank, trial in enumerate(ranked, 1)]
    outcomes += [("-", trial, trial.status) for trial in others]
    rows = [["rank", "trial", sweep.goal.metric, *sweep.space]]
    for rank, trial, outcome in outcomes:
        rows.append([rank, str(trial.number), outcome, *(trial.values[key] for key in sweep.space)])
    return _aligned(rows)


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _write_best(sweep: Sweep, plan: Plan, best: Trial) -> None:
    try:
        # The trial's own file has the threads and the precision that `auto` resolved to.
        settings = read_latest(sweep.folders(best)[0].path / CONFIG)
    except FileNotFoundError:
        config = plan.config(best.values)
        config.run.dir = None
        settings = to_yaml(stored_form(config)).encode()
    heading = f"# Trial {best.number} of the sweep, which had {sweep.goal}: {best.score:.5g}\n"
    write_latest(sweep.path / _BEST_CONFIG, heading.encode() + settings)
    RunCode(sweep.path, sweep.path / _BEST_CONFIG).remember()


def _write_report(sweep: Sweep, runs: list[Path]) -> None:
    with _optional_file("Report", sweep.path / REPORT) as path:
        write_report(list(filter(Path.exists, runs))[:_MAX_TRIALS_IN_REPORT], path, hide_test=True)


@contextmanager
def _optional_file(label: str, path: Path) -> Iterator[Path]:
    """Only warn if the block fails to write the file: the trials and their scores are of use without it."""
    try:
        yield path
    except Exception as error:
        log.warning("%s was not written (%s). Run this again to try once more.", path.name, error_line(error))
    else:
        if path.exists():
            say(f"{label:<8}{path}")
