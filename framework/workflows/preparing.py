"""Makes the model and task that a user built ready to train. A resumed run stays as it was trained."""

import logging
from typing import Any

from torch import nn

from framework.config.model_schema import Model
from framework.engine.precision import Precision, fit_weights, was_left_in_16_bits
from framework.engine.task_weights import freeze_task, own_parameters
from framework.models.backbone import freeze_backbone, freeze_batch_norm
from framework.models.modes import set_train_mode
from framework.workflows.resume import Saved

log = logging.getLogger("crosstrain")


def prepare_weights(model: nn.Module, precision: Precision, saved: Saved | None) -> None:
    then = saved and saved.state["settings"]["training"]["precision"]
    if saved and then == precision and was_left_in_16_bits(saved.state["model"], precision):
        log.warning("The model's weights stay in 16 bits, as they were trained.")
    elif fit_weights(model, precision):
        log.warning("The model's 16-bit weights are held in float32, as the run is in %s.", precision)


def prepare_modes(model: nn.Module, settings: Model, saved: Saved | None) -> None:
    # A checkpoint with no such entry is from a run that left parts in eval mode as they were.
    left_parts = saved is not None and "task_weights" not in saved.state
    if not left_parts:
        set_train_mode(model)
    elif not model.training:
        model.train()
    if settings.freeze_backbone:
        freeze_backbone(model, settings)
    if settings.freeze_batch_norm:
        freeze_batch_norm(model)
    if saved and left_parts:
        # As flips, which later checkpoints keep.
        modes, flips = {name: one.training for name, one in model.named_modules()}, saved.state["switches"]
        flips["training"] = modes | flips.get("training", {})


def prepare_task(task: Any, model: nn.Module, saved: Saved | None) -> None:
    if not saved or saved.allows_changes or saved.state.get("task_weights") or hasattr(task, "optimizers"):
        return
    names = list(own_parameters(task))
    freeze_task(task, model)
    for name in (name for name in names if name not in own_parameters(task)):
        log.warning("The task's %s stays fixed, as it has been so far. --allow-changes trains it.", name)
