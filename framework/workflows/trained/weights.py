"""Chooses and reads one of a run's checkpoints. Unlike a resume, it sets no damaged file aside."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from framework.engine.checkpoint_file import FORMAT, DamagedError, seal_of, verify
from framework.engine.checkpoints import LAST, Checkpoints
from framework.host import successors
from framework.host.errors import InputError, too_new
from framework.host.files import local_path, patiently, why_unreadable
from framework.report.json_files import SUMMARY
from framework.report.scores import SCORES
from framework.workflows.run_folder import RunFolder

# A run that is still training renames its checkpoints while they are being looked at.
ATTEMPTS = 3
log = logging.getLogger("crosstrain")


@dataclass(frozen=True)
class Weights:
    path: Path
    step: int
    tensors: dict[str, Any]
    is_average: bool
    # The task's state_dict(), and the settings that it was trained with.
    task: Any
    settings: dict[str, Any] | None
    task_weights: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.path}, from step {self.step:,}" + " (the averaged weights)" * self.is_average


def chosen_weights(folder: RunFolder, choice: str | Path | None) -> Weights:
    """By default, those that the run's test score came from; of an unfinished run, the latest."""
    if choice in ("best", "last"):
        return _first_whole(folder, str(choice))
    if choice is not None:
        return _named(folder, choice)
    summary = folder.summary()
    stopping = (folder.record() or {})["settings"]["training"]["early_stopping"]
    # Scores are written only as a run finishes, and removed if it goes on.
    has_ended = successors.current(folder.path / SCORES).exists() or _is_unreadable(folder.path / SUMMARY)
    if not summary and has_ended and stopping and stopping["restore_best"]:
        problem = "is missing or damaged, so which weights were scored is not known"
        hint = "Pass --checkpoint best, which a run with early stopping ends with, or --checkpoint last."
        raise InputError(f"{folder.path / SUMMARY}: {problem}. {hint}")
    if summary.get("status") != "finished":
        log.warning("%s has not finished, so these are its latest weights.", folder.path)
        return _first_whole(folder, "last")
    best = summary["final_checkpoint"] == "best"
    weights = _first_whole(folder, "best" if best else "last")
    if weights.step != (final := summary["monitor"]["step"] if best else summary["steps"]):
        problem = f"the run's final weights, from step {final:,}, are no longer whole in its folder"
        raise InputError(
            f"{folder.path}: {problem}. To use {weights}, pass --checkpoint {weights.path.name}."
        )
    return weights


def _is_unreadable(file: Path) -> bool:
    try:
        json.loads(successors.read(file))
    except FileNotFoundError:
        return False
    except (OSError, ValueError):
        return True
    return False


def with_final_task(folder: RunFolder, weights: Weights) -> Weights:
    """Early stopping brings back the best weights for the test, but leaves the task as it ended."""
    if folder.summary().get("final_checkpoint") == "best":
        with suppress(InputError):
            return _first_whole(folder, "last")
    return weights


def _named(folder: RunFolder, choice: str | Path) -> Weights:
    saved = Checkpoints(folder.path)
    given = choice if isinstance(choice, Path) else local_path(choice)
    path = next(filter(os.path.isfile, (given, saved.folder / given, folder.path / given)), None)
    if path is None:
        names = ", ".join(["best", "last", *(file.name for file in saved.files())])
        raise InputError(f"argument --checkpoint {choice}: there is no such file. Choose from: {names}.")
    try:
        return _read(path)
    except DamagedError as error:
        raise InputError(f"{path}: is not a whole checkpoint, as {error}. Name another.") from None
    except OSError as error:
        raise InputError(f"{path}: {why_unreadable(error)}") from None


def _first_whole(folder: RunFolder, kind: str) -> Weights:
    saved, damaged = Checkpoints(folder.path), dict[Path, str]()
    for _ in range(ATTEMPTS):
        damaged.clear()
        try:
            for path in _latest_first(saved, "best" if kind == "best" else ""):
                try:
                    weights = _read(path)
                except DamagedError as error:
                    damaged[path] = f"{path} is damaged: {error}."
                else:
                    for line in damaged.values():
                        log.warning("%s Using %s.", line, path.name)
                    return weights
        except FileNotFoundError:
            continue
        except OSError as error:
            raise InputError(f"{saved.folder}: a checkpoint {why_unreadable(error)}") from None
    if kind == "best" and saved.files():
        problem = "holds no whole best.pt. Restore it, or pass --checkpoint last."
    elif damaged or folder.is_finished:
        problem = "holds no whole checkpoint. Restore one, or train again."
    else:
        problem = "holds no checkpoint yet. The first is written when an epoch ends, or the run is stopped."
    raise InputError("\n".join([*damaged.values(), f"{saved.folder}: {problem}"]))


def _latest_first(saved: Checkpoints, start: str) -> Iterator[Path]:
    def order(path: Path) -> tuple[float, bool]:
        seal = patiently(lambda: seal_of(path))
        # A last.pt that was edited or cut short has no seal.
        return -(seal.step if seal else float("inf") if path.name == LAST else -1), path.name != LAST

    return iter(sorted((path for path in saved.files() if path.name.startswith(start)), key=order))


def _read(path: Path) -> Weights:
    patiently(lambda: verify(path))
    # Through one handle, and not mapped: the run may give this name to a newer file at any moment.
    with patiently(lambda: path.open("rb")) as file:
        try:
            state = torch.load(file, "cpu", weights_only=True)
        except (OSError, MemoryError):
            raise
        except Exception:
            raise DamagedError("it holds something other than tensors and plain values") from None
    # A best.pt that was lost comes back with its weights alone, which would not do for a resume.
    if not (isinstance(state, dict) and {"format", "step", "model"} <= state.keys()):
        raise DamagedError("no run wrote it")
    if state["format"] > FORMAT:
        raise InputError(f"{path}: {too_new(state['format'], FORMAT)}")
    is_average = bool(state.get("averaging", {}).get("updates"))
    of_task = state.get("task"), state.get("settings"), state.get("task_weights", {})
    return Weights(path, state["step"], state["model"], is_average, *of_task)
