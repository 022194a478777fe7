"""What a run prints (its header, progress and scores), and scores.json, which holds the scores in full."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.cells import cell_len
from torch import Tensor

from framework.engine.callbacks import Event, Run
from framework.engine.devices import why_no_gpu
from framework.engine.precision import precision_notice
from framework.host.files import remove_all_versions
from framework.host.system import in_container
from framework.host.terminal import ProgressLine, format_duration, shell_quote
from framework.models.weights import head_of
from framework.report.bottlenecks import MAX_WAIT_SHARE, judges_speed
from framework.report.run_files import (
    CLASS_NOUNS,
    REPORT,
    SCORES,
    confused_pairs,
    discard_report,
    is_users_report,
    weakest_classes,
    write_json,
)
from framework.report.wording import best_place, scope_of_metrics

_SCORES_FORMAT = 1

# How much is shown.
_MAX_METRICS = 8
_MAX_TABLE_ROWS, _WEAKEST_SHOWN = 12, 5
_MAX_NAME_LENGTH = 32
_MAX_CAPTION_LABELS = 4
_FURTHER_METRICS = ("auc", "average_precision", "f1", "balanced_accuracy")

# Each split's scores by class.
Details = dict[str, dict[str, Any]]


class ConsoleReport:
    """Callback that prints the run. `unit` is images or samples; `checkpoint` is what it resumes from."""

    def __init__(self, unit: str, details: Details, checkpoint: str | None) -> None:
        self._details = details
        self._checkpoint = checkpoint
        self._line = ProgressLine(sys.stdout)
        self._unit = unit
        self._loss: float | None = None
        self._started = self._epoch_started = self._last_step_at = time.perf_counter()
        self._epoch_start_samples = self._first_step = 0

    def on_start(self, event: Event) -> None:
        for line in _header(event.run):
            self._line.say(line)
        if self._checkpoint:
            place = f"step {event.step:,}, in epoch {event.epoch}"
            self._line.say(f"Resuming after {place}, from {self._checkpoint}.")
        self._started = self._epoch_started = time.perf_counter()
        self._first_step, self._epoch_start_samples = event.step, event.samples

    def on_step(self, event: Event) -> None:
        self._last_step_at = time.perf_counter()
        if not self._line.due:
            return
        total = event.run.total_steps
        details = [f"step {event.step}/{total}" if total else f"step {event.step}"]
        if self._loss is not None:
            details.append(f"loss {self._loss:.4f}")
        details.append(self._speed(event))
        if total:
            seconds_per_step = (self._last_step_at - self._started) / (event.step - self._first_step)
            details.append(f"{format_duration(seconds_per_step * max(0, total - event.step))} left")
        self._line.show(_epoch_label(event), event.step, total, "  ".join(details))

    def on_log(self, event: Event) -> None:
        self._loss = event.metrics.get("train/loss", self._loss)

    def on_validation(self, event: Event) -> None:
        metrics = self._headline(event.run, event.metrics)
        by_steps = event.run.config.training.validate_every_steps
        step = f", step {event.step:,}" if by_steps else ""
        self._line.say(f"{_epoch_label(event)}{step}  {metrics}  {self._speed(event)}".rstrip())
        self._epoch_started, self._epoch_start_samples = time.perf_counter(), event.samples

    def on_end(self, event: Event) -> None:
        self._line.close()
        summary, say = event.run.summary, self._line.say
        if summary["status"] == "failed" or (not event.step and summary["status"] == "interrupted"):
            return
        if summary["stopped_early"]:
            say(f"Stopped early: {summary['stopped_early']}.")
        if summary["skipped_steps"]:
            say(f"Skipped {_counted(summary['skipped_steps'], 'step')} with NaN or Inf.")
        if (skipped := summary.get("skipped_samples")) and skipped["count"]:
            count = _counted(skipped["count"], "unreadable sample")
            first = escape_control(skipped["names"][0])
            say(f"Skipped {count}, such as {first}. `crosstrain check --data` lists them.")
        split = "test" if "test" in self._details else "val"
        if summary["status"] == "finished" and split in self._details:
            say(f"On the {split} set ({SCORES} has it all):")
            for line in score_table(self._details[split]):
                say(f"  {line}".rstrip())
        if scores := {name: value for name, value in event.metrics.items() if name.startswith("test/")}:
            say(f"Test    {self._headline(event.run, scores)}  on {scores['test/count']:,} {self._unit}")
        for split, copies in summary.get("copies", {}).items():
            without = self._headline(event.run, copies["metrics"]) or "no sample is left"
            say(f"        Without the copies in {split} ({copies['count']:,}): {without}")
        if summary["status"] == "finished":
            for line in _weights_lines(summary):
                say(line)
        when = f"after {_counted(event.step, 'step')} in {format_duration(summary['seconds'])}"
        say(f"{summary['status'].capitalize()} {when}. Results are in {event.run.dir}")
        self._print_verdict(event.run)
        if summary["status"] == "interrupted":
            resumes_by_itself = event.run.config.run.dir or event.run.config.run.nodes > 1 or in_container()
            say(f"To go on, run this again{'' if resumes_by_itself else ' with --resume'}.")
        elif not event.run.config.task.is_callable:
            folder = as_argument(event.run.dir)
            say(f"Next: `crosstrain predict {folder} FILES`, or `crosstrain export {folder}`.")

    def _headline(self, run: Run, metrics: Mapping[str, float]) -> str:
        """Of classification's further metrics, show the monitored one, and with two classes the AUC."""
        hidden = set(_FURTHER_METRICS) if run.config.task.name == "classification" else set()
        hidden.discard((run.config.training.monitor or "").partition("/")[2])
        if any(len(one["classes"]) == 2 for one in self._details.values()):
            hidden.discard("auc")
        shown = {name: one for name, one in metrics.items() if name.partition("/")[2] not in hidden}
        return _format_metrics(shown)

    def _print_verdict(self, run: Run) -> None:
        say = self._line.say
        advice, waited = run.summary.get("advice", []), run.summary.get("data_wait_share")
        for sentences in advice:
            say(f"Advice  {escape_control(sentences)}")
        if not advice and waited is not None and judges_speed(run):
            measured = run.summary["measured"]
            speed = f"{measured['samples_per_second']:,.0f} {self._unit}/s"
            gpu = "" if measured["gpu_use"] is None else f", GPU {measured['gpu_use']:.0%} busy"
            # In a short run, a large share may be too little time to count as a finding.
            remark = " (too brief to act on)" if waited > MAX_WAIT_SHARE else ""
            say(f"Verdict healthy: {speed}, {waited:.0%} waiting for data{remark}{gpu}.")
        if (run.dir / REPORT).is_file() and not is_users_report(run.dir / REPORT):
            say(f"Report  {run.dir / REPORT}")

    def _speed(self, event: Event) -> str:
        if event.samples == self._epoch_start_samples:
            return ""
        seconds = max(self._last_step_at - self._epoch_started, 1e-6)
        return f"{(event.samples - self._epoch_start_samples) / seconds:,.0f} {self._unit}/s"


def _weights_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    monitor, went_back = summary["monitor"], summary["final_checkpoint"] == "best"
    if monitor["step"] is not None:
        yield f"Best    {best_place(summary)}: {monitor['name']} {monitor['best']:.4f}"
    weights = "averaged weights" if summary["averaged"] else "weights"
    if went_back:
        yield f"Scored  the best {weights}"
    elif monitor["step"] == summary["steps"]:
        yield f"Scored  the best {weights}, which are also the last"
    else:
        hint = " For the best, use `crosstrain evaluate --checkpoint best`." * (monitor["step"] is not None)
        yield f"Scored  the last {weights}, of epoch {summary['epochs']}.{hint}"


def print_already_finished(summary: Mapping[str, Any]) -> None:
    """Tell the user that the run had already finished, and how to train it further."""
    say = ProgressLine(sys.stdout).say
    say(f"{summary['run_dir']} has already finished, after {_counted(summary['steps'], 'step')}.")
    say(_format_metrics({name: value for name, value in summary["metrics"].items() if value is not None}))
    hint = "raise training.epochs, and training.max_steps if that ended it"
    if summary["stopped_early"]:
        say(f"It stopped early: {summary['stopped_early']}.")
        hint = "change the setting that stopped it, and pass --allow-changes"
    say(f"Nothing was changed. To train it further, {hint}.")


def _header(run: Run) -> Iterator[str]:
    data, platform = run.summary["data"], run.summary["platform"]
    yield f"Run     {run.dir}"

    sizes = ", ".join(f"{'?' if n is None else f'{n:,}'} {split}" for split, n in data["sizes"].items())
    target = f"; the target is {escape_control(', '.join(data['target']))[:200]}" if "target" in data else ""
    yield f"Data    {data['source']}: {sizes}{target}"

    size = f"{run.summary['parameters']:,} parameters{_unusual_dtypes(run)}"
    yield f"Model   {run.config.model.name}: {size}{_fine_tuning(run)}"

    ranks = f"{_counted(platform['processes'], 'process')} of {_counted(platform['threads'], 'thread')}"
    workers = _counted(platform["workers"], "loader worker")
    if platform["workers"] and run.config.training.platform_settings.here.num_workers == "auto":
        workers = f"up to {workers}"
    yield f"Device  {platform['device']} in {platform['precision']}: {ranks}, {workers}"

    for reason, count in run.summary["micro_batches"].items():
        effect = "so the processes and accumulation steps are part of the experiment"
        yield f"Split   {count} micro-batches for {reason}, {effect}"
    if notice := precision_notice(platform["precision"], run.device):
        yield notice
    if run.config.run.device == "auto" and run.device.type == "cpu":
        # A GPU that is there but unusable has already had its own warning.
        why = None if torch.cuda.is_available() else why_no_gpu()
        yield f"Training on the CPU. {why}" if why and not why.has_card else "Training on the CPU."


def _unusual_dtypes(run: Run) -> str:
    floats = (one for one in run.model.parameters() if one.is_floating_point())
    dtypes = {str(one.dtype).removeprefix("torch.") for one in floats}
    return f" in {' and '.join(sorted(dtypes))}" if dtypes - {"float32"} else ""


def _fine_tuning(run: Run) -> str:
    model = run.config.model
    words = ", pretrained" if model.is_pretrained else ""
    if model.freeze_backbone or model.backbone_lr_factor != 1:
        pace = "is frozen" if model.freeze_backbone else f"learns at {model.backbone_lr_factor:g} of the rate"
        words += f"; all but {', '.join(head_of(run.model, model))} {pace}"
    return words


def _epoch_label(event: Event) -> str:
    training = event.run.config.training
    ends_by_steps = training.max_steps is not None and training.max_steps == event.run.total_steps
    return f"epoch {event.epoch}" if ends_by_steps else f"epoch {event.epoch}/{training.epochs}"


def _format_metrics(metrics: Mapping[str, float]) -> str:
    shown = [f"{name} {value:.4f}" for name, value in metrics.items() if not name.endswith("/count")]
    return "  ".join(shown[:_MAX_METRICS])


# Scores by class


class ScoresFile:
    """Callback that deletes the old scores and report as a run starts: its weights are about to change."""

    def on_start(self, event: Event) -> None:
        discard_report(event.run.dir)
        if not event.run.config.task.is_callable:
            remove_all_versions(event.run.dir / SCORES)


def write_scores(folder: Path, details: Details) -> None:
    if details:
        write_json(folder / SCORES, {"format": _SCORES_FORMAT, **dict(sorted(details.items()))})


def score_table(details: Mapping[str, Any]) -> list[str]:
    """One split's scores as lines: those of the classes, then those of the whole split."""
    intervals = details.get("intervals")
    by_groups = f", by {details['groups']:,} groups" if details.get("groups") else ""
    rows = [["metric", "value", f"95% interval{by_groups}" if intervals else ""]]
    for name, value in details["overall"].items():
        ends = (intervals[name] or [None]) if intervals else []
        rows.append([name, _format_score(value), " to ".join(map(_format_score, ends))])
    scope = [escape_control(text)] if (text := scope_of_metrics(details)) else []
    return [*_class_table(details), "", *align_columns(rows), *scope]


def _class_table(details: Mapping[str, Any]) -> list[str]:
    """Every class beside the confusion matrix, or of many only the weakest."""
    classes, heading = details["classes"], CLASS_NOUNS[details["task"]]
    names, shows_all = list(classes), len(classes) <= _MAX_TABLE_ROWS
    if not shows_all:
        names, heading = weakest_classes(details, _WEAKEST_SHOWN), f"weakest of {len(classes):,}"
    columns = [*details["mean"], "count"]
    rows = [[heading, *columns]]
    rows += [[_short_name(name), *(_format_score(classes[name][one]) for one in columns)] for name in names]
    if len(classes) > 1:
        rows.append(["mean", *map(_format_score, details["mean"].values()), ""])
    if "confusion" not in details:
        return align_columns(rows)
    if not shows_all:
        return align_columns(rows) + _commonest_mistakes(details["confusion"])
    matrix = [[str(details["confusion"].get(true, {}).get(name, ".")) for name in names] for true in names]
    # The columns are in the order of the rows, so their shortened names need not be unique.
    headings = [escape_control(name)[:3] for name in names]
    beside = [["  taken for:", *headings], *(["", *row] for row in matrix), []]
    return align_columns([left + right for left, right in zip(rows, beside, strict=True)])


def _commonest_mistakes(confusion: Mapping[str, Mapping[str, int]]) -> list[str]:
    mistakes = [
        f"{_short_name(true)} taken for {_short_name(predicted)} ({confusion[true][predicted]:,})"
        for true, predicted in confused_pairs(confusion)[:3]
    ]
    return [f"Commonest mistakes: {'; '.join(mistakes)}."] if mistakes else []


def _format_score(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.3f}" if abs(value) >= 0.001 or not value else f"{value:.1e}"


def _short_name(name: str) -> str:
    return escape_control(name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 3]}...")


# Text


@dataclass(frozen=True)
class Captions:
    """Turns label tensors into text, to go below pictures of samples."""

    # The task's name. Unless that is a built-in task, labels are shown as numbers.
    kind: str
    classes: Sequence[str]

    def label(self, label: Tensor) -> str:
        if label.ndim == 0 and not label.is_floating_point() and self.kind != "regression":
            return self._name(int(label))
        values = label.flatten().tolist()
        if self.kind == "classification":
            # A soft label, from MixUp or CutMix.
            mixed = sorted(((share, n) for n, share in enumerate(values) if share >= 0.005), reverse=True)
            shares = [f"{share:.0%} {self._name(n)}" for share, n in mixed]
            return self._name(mixed[0][1]) if len(mixed) == 1 else _join_labels(shares, " + ")
        if self.kind == "multilabel":
            return _join_labels([self._name(n) for n, share in enumerate(values) if share >= 0.5]) or "none"
        return _join_labels([f"{one:.0f}" if 1000 <= abs(one) < 1e12 else f"{one:.4g}" for one in values])

    def _name(self, number: int) -> str:
        return self.classes[number] if 0 <= number < len(self.classes) else str(number)


def _join_labels(labels: list[str], separator: str = ", ") -> str:
    if len(labels) > _MAX_CAPTION_LABELS:
        labels = [*labels[:_MAX_CAPTION_LABELS], "..."]
    return separator.join(labels)


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Align the first column left and the others right, by terminal cells: a Chinese character takes two."""
    widths = [max(cell_len(row[n]) for row in rows if n < len(row)) for n in range(len(rows[0]))]
    lines = []
    for name, *cells in rows:
        padded = (" " * (width - cell_len(one)) + one for one, width in zip(cells, widths[1:], strict=False))
        lines.append("  ".join([name + " " * (widths[0] - cell_len(name)), *padded]).rstrip())
    return lines


def escape_control(text: str) -> str:
    """Keep a name from the data on one line. Unlike `sanitize`, this escapes line breaks and tabs too."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def as_argument(path: Path) -> str:
    """Write a path so that it can be pasted into a command, and is not taken for an option."""
    return shell_quote(f"./{path.as_posix()}" if str(path).startswith("-") else path.as_posix())


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}{'es' if noun.endswith('s') else 's'}"
