"""Scores a trained run, as the end of its training did."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from framework.data.labelled import inputs_and_labels
from framework.data.shards import Part
from framework.data.sources import Source, size_of
from framework.engine.compiling import choose_layout
from framework.engine.evaluation import Evaluator
from framework.engine.feed import namer
from framework.engine.precision import Amp, Precision, choose_precision, is_native, tf32_flags
from framework.engine.ranks import Ranks
from framework.engine.state import load_task
from framework.engine.task_weights import load_task_weights
from framework.host.terminal import ProgressLine
from framework.loader.loader import PlatformAgnosticDataLoader
from framework.report.scores import printable
from framework.workflows.loaders import loader_arguments
from framework.workflows.own_split import tell_of_copies, without_copies
from framework.workflows.trained.request import Request
from framework.workflows.trained.run import ALL_CODE, TrainedRun, opened
from framework.workflows.trained.scored_data import ScoredData, scored_data
from framework.workflows.trained.weights import Weights, with_final_task

FORMAT = 1
MOST_TOLD = 10
log = logging.getLogger("crosstrain")


@dataclass(frozen=True)
class Scores:
    weights: Weights
    split: str
    is_the_runs_data: bool
    precision: str
    metrics: dict[str, float]
    # For each class; a user's task has none.
    details: dict[str, Any] | None
    skipped: list[str]
    # As in summary.json.
    copies: dict[str, Any] | None

    def as_record(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "checkpoint": self.weights.path.as_posix(),
            "step": self.weights.step,
            "split": self.split,
            "same_data": self.is_the_runs_data,
            "precision": self.precision,
            "metrics": self.metrics,
            "details": self.details,
            "skipped": self.skipped,
            "copies": self.copies,
        }


def evaluate(request: Request, split: str | None = None) -> Scores:
    with opened(request, ALL_CODE) as run:
        config, device = run.config, run.device
        data, precision = scored_data(run, split), _precision(run, device)
        model, task = run.model_and_task(precision, device)
        # Another layout would round otherwise than the run did.
        choose_layout(model, config, device)
        if _is_the_runs_task(run):
            saved = run.weights if run.names_weights else with_final_task(run.folder, run.weights)
            load_task(task, saved.task, device)
            load_task_weights(task, saved.task_weights)
        skips = config.data.on_error == "skip"
        evaluator = Evaluator(task, Amp(precision, device), Ranks(device), config.seed, None, skips)
        # Under any other name than train, a split is read whole and in order.
        name = "val" if data.split == "val" else "test"
        arguments = loader_arguments(config, Source({name: data.dataset}), name, device.type == "cuda")
        skipped: list[str] = []
        with (
            closing(PlatformAgnosticDataLoader(**arguments)) as loader,
            closing(ProgressLine(sys.stderr)) as line,
            tf32_flags(precision),
        ):
            parts = _watched(loader, data, skipped, line)
            metrics = evaluator.score(model, data.split, parts, names=namer(loader))
            skipped += evaluator.skipped
            copies = None
            if data.shared:
                tell_of_copies(data.split, *data.shared)
                copies = without_copies(
                    evaluator, model, config, device, data.split, data.dataset, data.shared.is_copy
                )
        details = evaluator.details.get(data.split)
        return Scores(run.weights, data.split, data.is_the_runs, precision, metrics, details, skipped, copies)


def _is_the_runs_task(run: TrainedRun) -> bool:
    names = (
        name.rpartition(":")[2] for name in (run.config.task.name, run.record["settings"]["task"]["name"])
    )
    return len(set(names)) == 1


def _precision(run: TrainedRun, device: torch.device) -> Precision:
    """The run's own, unless this machine would have to emulate it."""
    own = run.config.training.precision
    was_on = run.record["starts"][-1]["platform"]["device"]
    was_chosen_for_here = "training.precision" not in run.record["auto"] and was_on == device.type
    if own in ("auto", "fp32") or was_chosen_for_here or run.request.sets("training.precision"):
        return choose_precision(own, device)
    if is_native(own, device):
        return own
    log.warning(
        "The run was scored in %s, which is not native here. In fp32, figures may differ a little.", own
    )
    return "fp32"


def _watched(
    parts: Iterable[Part], data: ScoredData, skipped: list[str], line: ProgressLine
) -> Iterator[Part]:
    done, total = 0, size_of(data.dataset)
    for batch, share in parts:
        for name, fault in share.skipped:
            skipped.append(name)
            if len(skipped) <= MOST_TOLD:
                line.say(printable(f"Skipped {fault}"))
        if data.renumbered is not None:
            inputs, labels = inputs_and_labels(batch)
            batch = inputs, data.renumbered.to(labels.device)[labels.long()]
        yield Part(batch, share)
        done += share.samples
        if line.due:
            line.show("Scoring", done, total, f"{done:,} samples")
