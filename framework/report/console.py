"""Terminal output during a run: the header, progress and scores."""

import sys
import time
from collections.abc import Mapping, Sequence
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
from framework.report.bottlenecks import MOST_WAITING, judges_speed
from framework.report.json_logs import write_json
from framework.report.run_files import REPORT, discard_report, is_someone_elses

MOST_NAMED = 4

FORMAT = 1
SCORES = "scores.json"
MOST_ROWS, WEAKEST_SHOWN, LONGEST_NAME = 12, 5, 32
_NOUNS = {"classification": "class", "multilabel": "label", "regression": "target"}
# By split.
Details = dict[str, dict[str, Any]]

MOST_METRICS_SHOWN = 8


@dataclass(frozen=True)
class Captions:
    # A built-in task's name. Of any other, labels are shown as numbers.
    kind: str
    classes: Sequence[str]

    def label(self, label: Tensor) -> str:
        if label.ndim == 0 and not label.is_floating_point() and self.kind != "regression":
            return self._name(int(label))
        values = label.flatten().tolist()
        if self.kind == "classification":
            # MixUp or CutMix.
            mixed = sorted(((share, n) for n, share in enumerate(values) if share >= 0.005), reverse=True)
            shares = [f"{share:.0%} {self._name(n)}" for share, n in mixed]
            return self._name(mixed[0][1]) if len(mixed) == 1 else _join_labels(shares, " + ")
        if self.kind == "multilabel":
            return _join_labels([self._name(n) for n, share in enumerate(values) if share >= 0.5]) or "none"
        return _join_labels([f"{one:.0f}" if 1000 <= abs(one) < 1e12 else f"{one:.4g}" for one in values])

    def _name(self, number: int) -> str:
        return self.classes[number] if 0 <= number < len(self.classes) else str(number)


def _join_labels(words: list[str], between: str = ", ") -> str:
    return between.join([*words[:MOST_NAMED], *["..."] * (len(words) > MOST_NAMED)])


class ScoresFile:
    def on_start(self, event: Event) -> None:
        """A run that is trained further is about to have other weights."""
        discard_report(event.run.dir)
        if ":" not in event.run.config.task.name:
            remove_all_versions(event.run.dir / SCORES)


def write_scores(folder: Path, details: Details) -> None:
    if details:
        write_json(folder / SCORES, {"format": FORMAT, **dict(sorted(details.items()))})


def score_table(details: Mapping[str, Any]) -> list[str]:
    """Of a few classes, all, with the confusion matrix beside them; of many, the weakest."""
    classes, noun = details["classes"], _NOUNS[details["task"]]
    names, is_short = list(classes), len(classes) <= MOST_ROWS
    if not is_short:
        key = "r2" if noun == "target" else "f1"
        scored = [name for name in names if classes[name][key] is not None]
        names = sorted(scored, key=lambda name: classes[name][key])[:WEAKEST_SHOWN]
        noun = f"weakest of {len(classes):,}"
    columns = [*details["mean"], "count"]
    rows = [[noun, *columns]]
    rows += [[_short(name), *(_figure(classes[name][column]) for column in columns)] for name in names]
    if len(classes) > 1:
        rows.append(["mean", *map(_figure, details["mean"].values()), ""])
    if "confusion" not in details:
        return _aligned(rows)
    if not is_short:
        return _aligned(rows) + _commonest_mistakes(details["confusion"])
    matrix = [[str(details["confusion"].get(true, {}).get(name, ".")) for name in names] for true in names]
    heads = [name[:3] for name in map(escape_control, names)]
    # Columns stand in the order of the rows, so a cut name need not be unique.
    beside = [["  taken for:", *heads], *(["", *row] for row in matrix), []]
    return _aligned([left + right for left, right in zip(rows, beside, strict=True)])


def _commonest_mistakes(confusion: Mapping[str, Mapping[str, int]]) -> list[str]:
    pairs = [(true, name, n) for true, row in confusion.items() for name, n in row.items() if name != true]
    worst = sorted(pairs, key=lambda pair: -pair[2])[:3]
    listed = "; ".join(f"{_short(true)} taken for {_short(name)} ({n:,})" for true, name, n in worst)
    return [f"Commonest mistakes: {listed}."] if worst else []


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column to the left, and the others to the right. A Chinese character takes two cells."""
    widths = [max(cell_len(row[n]) for row in rows if n < len(row)) for n in range(len(rows[0]))]
    lines = []
    for name, *cells in rows:
        padded = (" " * (width - cell_len(one)) + one for one, width in zip(cells, widths[1:], strict=False))
        lines.append("  ".join([name + " " * (widths[0] - cell_len(name)), *padded]).rstrip())
    return lines


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.3f}" if abs(value) >= 0.001 or not value else f"{value:.1e}"


def _short(name: str) -> str:
    return escape_control(name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 3]}...")


def escape_control(text: str) -> str:
    """A name from the data may hold a line break, or a terminal's escape code."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


class ConsoleReport:
    def __init__(self, unit: str, details: Details, checkpoint: str | None) -> None:
        self._details = details
        self._checkpoint = checkpoint
        self._line = ProgressLine(sys.stdout)
        self._unit = unit
        self._loss: float | None = None
        self._started = self._epoch_started = self._last_step_at = time.perf_counter()
        self._epoch_start_samples = self._first_step = 0

    def on_start(self, event: Event) -> None:
        run, say = event.run, self._line.say
        data, platform = run.summary["data"], run.summary["platform"]
        sizes = ", ".join(f"{'?' if n is None else f'{n:,}'} {split}" for split, n in data["sizes"].items())
        ranks = f"{_counted(platform['processes'], 'process')} of {_counted(platform['threads'], 'thread')}"
        target = (
            f"; the target is {escape_control(', '.join(data['target']))[:200]}" if "target" in data else ""
        )
        say(f"Run     {run.dir}")
        say(f"Data    {data['source']}: {sizes}{target}")
        size = f"{run.summary['parameters']:,} parameters{_types(run)}"
        say(f"Model   {run.config.model.name}: {size}{_fine_tuning(run)}")
        workers = _counted(platform["workers"], "loader worker")
        if platform["workers"] and run.config.training.platform_settings.here.num_workers == "auto":
            workers = f"up to {workers}"
        say(f"Device  {platform['device']} in {platform['precision']}: {ranks}, {workers}")
        for what, count in run.summary["micro_batches"].items():
            effect = "so the processes and accumulation steps are part of the experiment"
            say(f"Split   {count} micro-batches for {what}, {effect}")
        if notice := precision_notice(platform["precision"], run.device):
            say(notice)
        if (run.config.run.device, run.device.type) == ("auto", "cpu"):
            # A card that can't be used has had a warning of its own.
            why = None if torch.cuda.is_available() else why_no_gpu()
            say(f"Training on the CPU. {why}" if why and not why.has_card else "Training on the CPU.")
        if self._checkpoint:
            say(f"Resuming after step {event.step:,}, in epoch {event.epoch}, from {self._checkpoint}.")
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
            each = (self._last_step_at - self._started) / (event.step - self._first_step)
            details.append(f"{format_duration(each * max(0, total - event.step))} left")
        self._line.show(_epoch(event), event.step, total, "  ".join(details))

    def on_log(self, event: Event) -> None:
        self._loss = event.metrics.get("train/loss", self._loss)

    def on_epoch_end(self, event: Event) -> None:
        self._line.say(f"{_epoch(event)}  {_listed(event.metrics)}  {self._speed(event)}".rstrip())
        self._epoch_started, self._epoch_start_samples = time.perf_counter(), event.samples

    def on_end(self, event: Event) -> None:
        self._line.close()
        summary, say = event.run.summary, self._line.say
        if summary["status"] == "failed" or (not event.step and summary["status"] == "interrupted"):
            return
        if summary["stopped_early"]:
            say(f"Stopped early: {summary['stopped_early']}.")
        if summary["final_checkpoint"] == "best":
            say(f"Using the best weights, from step {summary['monitor']['step']}.")
        if summary["skipped_steps"]:
            say(f"Skipped {_counted(summary['skipped_steps'], 'step')}, whose numbers were not finite.")
        if (skipped := summary.get("skipped_samples")) and skipped["count"]:
            count, first = (
                _counted(skipped["count"], "unreadable sample"),
                escape_control(skipped["names"][0]),
            )
            say(f"Skipped {count}, such as {first}. `crosstrain check --data` lists them.")
        if summary["status"] == "finished":
            self._say_details()
        if scores := {name: value for name, value in event.metrics.items() if name.startswith("test/")}:
            say(f"Test    {_listed(scores)}  on {scores['test/count']:,} {self._unit}")
        for split, copies in summary.get("copies", {}).items():
            without = _listed(copies["metrics"]) or "no sample is left"
            say(f"        Without the copies in {split} ({copies['count']:,}): {without}")
        when = f"after {_counted(event.step, 'step')} in {format_duration(summary['seconds'])}"
        say(f"{summary['status'].capitalize()} {when}. Results are in {event.run.dir}")
        self._say_verdict(event.run)
        if summary["status"] == "interrupted":
            by_itself = event.run.config.run.dir or event.run.config.run.nodes > 1 or in_container()
            say(f"To go on, run this again{'' if by_itself else ' with --resume'}.")
        elif ":" not in event.run.config.task.name:
            folder = as_argument(event.run.dir)
            say(f"Next: `crosstrain predict {folder} FILES`, or `crosstrain export {folder}`.")

    def _say_verdict(self, run: Run) -> None:
        say, advice, waited = (
            self._line.say,
            run.summary.get("advice", []),
            run.summary.get("data_wait_share"),
        )
        for sentences in advice:
            say(f"Advice  {escape_control(sentences)}")
        if not advice and waited is not None and judges_speed(run):
            measured = run.summary["measured"]
            speed = f"{measured['samples_per_second']:,.0f} {self._unit}/s"
            gpu = "" if measured["gpu_use"] is None else f", GPU {measured['gpu_use']:.0%} busy"
            # Below the floors of a finding, a large share would seem to belie the verdict.
            slight = " (too brief to act on)" * (waited > MOST_WAITING)
            say(f"Verdict healthy: {speed}, {waited:.0%} waiting for data{slight}{gpu}.")
        if (run.dir / REPORT).is_file() and not is_someone_elses(run.dir / REPORT):
            say(f"Report  {run.dir / REPORT}")

    def _say_details(self) -> None:
        split = "test" if "test" in self._details else "val"
        if split in self._details:
            self._line.say(f"On the {split} set ({SCORES} has it all):")
            for line in score_table(self._details[split]):
                self._line.say(f"  {line}")

    def _speed(self, event: Event) -> str:
        if event.samples == self._epoch_start_samples:
            return ""
        seconds = max(self._last_step_at - self._epoch_started, 1e-6)
        return f"{(event.samples - self._epoch_start_samples) / seconds:,.0f} {self._unit}/s"


def say_finished(summary: Mapping[str, Any]) -> None:
    say = ProgressLine(sys.stdout).say
    say(f"{summary['run_dir']} has already finished, after {_counted(summary['steps'], 'step')}.")
    say(_listed({name: value for name, value in summary["metrics"].items() if value is not None}))
    cure = "raise training.epochs, and training.max_steps if that ended it"
    if summary["stopped_early"]:
        say(f"It stopped early: {summary['stopped_early']}.")
        cure = "change the setting that stopped it, and pass --allow-changes"
    say(f"Nothing was changed. To train it further, {cure}.")


def _types(run: Run) -> str:
    kinds = {
        str(one.dtype).removeprefix("torch.") for one in run.model.parameters() if one.is_floating_point()
    }
    return f" in {' and '.join(sorted(kinds))}" if kinds - {"float32"} else ""


def _fine_tuning(run: Run) -> str:
    model = run.config.model
    words = ", pretrained" if model.is_pretrained else ""
    if model.freeze_backbone or model.backbone_lr_factor != 1:
        pace = "is frozen" if model.freeze_backbone else f"learns at {model.backbone_lr_factor:g} of the rate"
        words += f"; all but {', '.join(head_of(run.model, model))} {pace}"
    return words


def as_argument(path: Path) -> str:
    text = "./" * str(path).startswith("-") + path.as_posix()
    return shell_quote(text)


def _epoch(event: Event) -> str:
    training = event.run.config.training
    ends_by_steps = training.max_steps is not None and training.max_steps == event.run.total_steps
    return f"epoch {event.epoch}" if ends_by_steps else f"epoch {event.epoch}/{training.epochs}"


def _listed(metrics: Mapping[str, float]) -> str:
    shown = [f"{name} {value:.4f}" for name, value in metrics.items() if not name.endswith("/count")]
    return "  ".join(shown[:MOST_METRICS_SHOWN])


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}{'es' if noun.endswith('s') else 's'}"
