"""Fine-tunes DistilBERT under Crosstrain and under Hugging Face's Trainer, and compares the two.

Both get the same first weights, batches, optimiser and schedule, in fp32 on the CPU, with no dropout and no
workers. Each logs every step, validates once and writes one checkpoint. Each turn is a fresh process.
The status is 1 if a side could not finish; a missed target is only reported.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks import machine
from benchmarks.harness import INSTALL, OURS, RaceError, is_installed, python, rotations, say
from benchmarks.results import Row, table

PEER = "Trainer"
BATCH_SIZE, LR, WEIGHT_DECAY, MAX_NORM = 16, 5e-5, 0.01, 1.0
# These allocate the optimiser's state, so they are not timed.
FIRST_STEPS = 2
# Of a loss near 0.7, in fp32. Adam lets rounding errors grow from step to step.
ROUNDING = 1e-4


class Job(NamedTuple):
    model: Any
    data: dict[str, list[Any]]
    collate: Callable[..., Any]
    folder: Path
    # Called after each step.
    tick: Callable[[], None]


def ours(job: Job) -> list[float]:
    from framework import train
    from framework.host.system import os_name

    class Clock:
        def on_step(self, event: Any) -> None:
            job.tick()

    def loss(model: Any, batch: Any) -> Any:
        return model(**batch).loss

    training = {
        "epochs": 1,
        "batch_size": BATCH_SIZE,
        "precision": "fp32",
        "optimizer": {"name": "adamw", "lr": LR, "weight_decay": WEIGHT_DECAY, "no_decay": True},
        "schedule": {"name": "linear"},
        "clip_grad_norm": MAX_NORM,
        "platform_settings": {os_name(): {"num_workers": 0}},
    }
    data = {"collate": job.collate, "sampler": lambda dataset: range(len(dataset))}
    run = {"dir": job.folder, "device": "cpu", "log_every_steps": 1, "threads": _threads()}
    config = {"data": data, "training": training, "run": run}
    train(config, model=job.model, data=job.data, task=loss, callbacks=[Clock()])
    lines = map(json.loads, (job.folder / "metrics.jsonl").read_bytes().splitlines())
    return [line["train/loss"] for line in lines if "train/loss" in line]


def theirs(job: Job) -> list[float]:
    from torch.utils.data import SequentialSampler
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            job.tick()

    class InOrder(Trainer):
        def _get_train_sampler(self, *_: Any) -> Any:
            return SequentialSampler(self.train_dataset)

    settings = TrainingArguments(
        str(job.folder),
        num_train_epochs=1,
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        optim="adamw_torch_fused",
        learning_rate=LR,
        weight_decay=WEIGHT_DECAY,
        lr_scheduler_type="linear",
        max_grad_norm=MAX_NORM,
        use_cpu=True,
        logging_steps=1,
        eval_strategy="epoch",
        save_strategy="epoch",
        report_to="none",
    )
    trainer = InOrder(job.model, settings, job.collate, *job.data.values(), callbacks=[Clock()])
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


SIDES = {OURS: ours, PEER: theirs}


def _threads() -> int:
    import torch

    return torch.get_num_threads()


def _peak_megabytes() -> float:
    """The most memory that this process has held so far."""
    if sys.platform == "win32":
        return float(psutil.Process().memory_info().peak_wset / 1e6)
    if sys.platform == "linux":
        # Unlike getrusage's, this does not start from the parent's.
        return int(Path("/proc/self/status").read_text("utf-8").partition("VmHWM:")[2].split()[0]) * 1024e-6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def take_turn(side: str, pretrained: str, steps: int, folder: Path) -> dict[str, Any]:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

    from examples.text.sentiment import reviews

    torch.manual_seed(0)
    no_dropout = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], 0.0)
    model = AutoModelForSequenceClassification.from_pretrained(pretrained, **no_dropout)
    tokenizer, made_up = AutoTokenizer.from_pretrained(pretrained), reviews(steps * BATCH_SIZE)
    data = {
        split: [{**tokenizer(one["text"]), "label": one["label"]} for one in made_up[split]]
        for split in ("train", "val")
    }
    ticks: list[tuple[float, float]] = []

    def tick() -> None:
        ticks.append((time.perf_counter(), _peak_megabytes()))

    started = time.perf_counter()
    losses = SIDES[side](Job(model, data, DataCollatorWithPadding(tokenizer), folder, tick))
    return {
        "losses": losses,
        "speed": (steps - FIRST_STEPS) * BATCH_SIZE / (ticks[-1][0] - ticks[FIRST_STEPS - 1][0]),
        "seconds": time.perf_counter() - started,
        "peak": _peak_megabytes(),
        "peak_in_steps": ticks[-1][1],
    }


def race(pretrained: str, steps: int, rounds: int) -> dict[str, list[dict[str, Any]]]:
    turns: dict[str, list[dict[str, Any]]] = {side: [] for side in SIDES}
    for side in rotations(SIDES, rounds):
        say(f"{side} ...")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            options = f"--model={pretrained}", f"--steps={steps}", f"--side={side}", f"--folder={folder}"
            python("-m", "benchmarks.hf_trainer", *options)
            turns[side].append(json.loads(Path(folder, "turn.json").read_bytes()))
    return turns


def report(turns: dict[str, list[dict[str, Any]]]) -> str:
    def of(name: str) -> list[list[Any]]:
        return [[turn[name] for turn in turns[side]] for side in SIDES]

    rows = [
        Row("Training steps", PEER, "samples/s", *of("speed"), ("at least", 1)),
        Row("The whole call, with validation and the checkpoint", PEER, "s", *of("seconds")),
        Row("Peak memory", PEER, "MB", *of("peak"), ("at most", 1)),
        Row("Peak memory up to the last step", PEER, "MB", *of("peak_in_steps")),
    ]
    curves = list(zip(*of("losses"), strict=True))
    gap = max(abs(a - b) for pair in curves for a, b in zip(*pair, strict=True))
    curve, verdict = curves[0][0], "met" if gap <= ROUNDING else "not met"
    return (
        f"{table(rows)}\n\nIn {len(curve)} steps, the loss goes from {curve[0]:.4f} to {curve[-1]:.4f}. "
        f"The curves differ by at most {gap:.1e}. The target of {ROUNDING:.0e} is {verdict}."
    )


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.hf_trainer", description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilbert-base-uncased", help="a DistilBERT's name or folder")
    add("--steps", metavar="N", type=int, default=24, help="default: %(default)s")
    add("--rounds", metavar="N", type=int, default=2, help="default: %(default)s")
    add("--out", metavar="FILE", type=Path, default="build/hf_trainer.json", help="default: %(default)s")
    add("--quick", action="store_true", help="four steps and one round, only to see that it runs")
    add("--side", choices=SIDES, help=argparse.SUPPRESS)
    add("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.steps <= FIRST_STEPS or options.rounds < 1:
        parser.error(f"--steps must be over {FIRST_STEPS}, and --rounds 1 or more.")
    if options.side:
        turn = take_turn(options.side, options.model, options.steps, options.folder / "run")
        (options.folder / "turn.json").write_text(json.dumps(turn), "utf-8")
        return 0
    for package in "transformers", "accelerate":
        if not is_installed(package):
            parser.error(f"{package} is missing: {INSTALL}.")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    # The turns run in the checkout's root.
    pretrained = str(Path(options.model).resolve()) if Path(options.model).is_dir() else options.model
    try:
        turns = race(pretrained, *((4, 1) if options.quick else (options.steps, options.rounds)))
    except RaceError as error:
        say(str(error))
        return 1
    versions = machine.versions() | {"transformers": metadata.version("transformers")}
    record = {"quick": options.quick, "hardware": machine.hardware(), "versions": versions, "turns": turns}
    options.out.write_text(json.dumps(record, indent=2), "utf-8")
    print(report(turns))
    print("Figures are medians over the rounds. A ratio is ours over theirs, taken within each round.")
    if options.quick:
        print("With --quick, there are too few steps for the speeds to mean anything.")
    print(f"{record['hardware']}.\n" + ", ".join(map(" ".join, versions.items())) + ".")
    say(f"Every figure is in {options.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
