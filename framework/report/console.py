"""What a person sees: a header, a progress bar or plain lines, each epoch's scores, and the result."""

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from framework.engine.devices import why_no_gpu
from framework.engine.events import Event, Run
from framework.engine.precision import precision_notice
from framework.host.command_line import quoted
from framework.host.system import in_container
from framework.host.terminal import ProgressLine, clock
from framework.models.backbone import head_of
from framework.report.html.files import REPORT, is_someone_elses
from framework.report.scores import SCORES, Details, lines_of, printable
from framework.report.verdict import MOST_WAITING, judges_speed

MOST_METRICS_SHOWN = 8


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
        target = f"; the target is {printable(', '.join(data['target']))[:200]}" if "target" in data else ""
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
            details.append(f"{clock(each * max(0, total - event.step))} left")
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
            count, first = _counted(skipped["count"], "unreadable sample"), printable(skipped["names"][0])
            say(f"Skipped {count}, such as {first}. `crosstrain check --data` lists them.")
        if summary["status"] == "finished":
            self._say_details()
        if scores := {name: value for name, value in event.metrics.items() if name.startswith("test/")}:
            say(f"Test    {_listed(scores)}  on {scores['test/count']:,} {self._unit}")
        for split, copies in summary.get("copies", {}).items():
            without = _listed(copies["metrics"]) or "no sample is left"
            say(f"        Without the copies in {split} ({copies['count']:,}): {without}")
        when = f"after {_counted(event.step, 'step')} in {clock(summary['seconds'])}"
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
            say(f"Advice  {printable(sentences)}")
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
            for line in lines_of(self._details[split]):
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
    return quoted(text)


def _epoch(event: Event) -> str:
    training = event.run.config.training
    ends_by_steps = training.max_steps is not None and training.max_steps == event.run.total_steps
    return f"epoch {event.epoch}" if ends_by_steps else f"epoch {event.epoch}/{training.epochs}"


def _listed(metrics: Mapping[str, float]) -> str:
    shown = [f"{name} {value:.4f}" for name, value in metrics.items() if not name.endswith("/count")]
    return "  ".join(shown[:MOST_METRICS_SHOWN])


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}{'es' if noun.endswith('s') else 's'}"
