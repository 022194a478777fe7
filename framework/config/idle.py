"""Refuses a setting that has no effect, unless a later layer of the config took that away."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

from framework.config.schema import Config
from framework.config.section import Section
from framework.host.errors import SettingError


def refuse_idle_settings(config: Config) -> None:
    """Those that the config alone shows."""
    training, model = config.training, config.model
    name, schedule = training.schedule.name, "training.schedule.name"
    if name != "step":
        _refuse(config, "training.schedule.gamma", f"on a {name} schedule", schedule)
    if name in ("constant", "step"):
        _refuse(config, "training.schedule.final_factor", f"on a {name} schedule", schedule)
    if training.averaging and training.averaging.name == "uniform":
        _refuse(config, "training.averaging.decay", "on a uniform average", "training.averaging.name")
    if not model.weights:
        _refuse(config, "model.partial_weights", "without model.weights", "model.weights")
    if not (model.freeze_backbone or model.backbone_lr_factor != 1 or model.weights):
        users = "model.freeze_backbone", "model.backbone_lr_factor", "model.weights"
        _refuse(config, "model.head", "where the backbone trains as the head does", *users)


def refuse_idle_augmentation(config: Config, in_effect: Mapping[str, Any]) -> None:
    """`in_effect` has the source's own defaults filled in."""
    for name, switch in ("crop_scale", "resized_crop"), ("crop_ratio", "resized_crop"), ("padding", "shift"):
        if not in_effect.get(switch):
            key = f"data.augment.{switch}"
            _refuse(config, f"data.augment.{name}", f"while {key} is off", key, "data.source", "data.root")


def refuse_idle_optimizer(config: Config, task_has_own: bool, has_norm_biases: bool) -> None:
    if not has_norm_biases:
        when = "on a model in which no normalisation layer has a bias"
        _refuse(config, "training.optimizer.bias_lr_factor", when, "model.name")
    for name in ("name", "lr", "momentum", "weight_decay", "args") if task_has_own else ():
        _refuse(config, f"training.optimizer.{name}", "beside the task's own optimizers()", "task.name")


def _refuse(config: Config, key: str, when: str, *deciders: str) -> None:
    """Unless it has its default. `deciders` are the settings that could give it an effect."""
    *around, name = key.split(".")
    section: Section = reduce(getattr, around, config)
    fields, origins = type(section).model_fields, config._origins
    if getattr(section, name) == fields[name].default:
        return
    # A config that a run has written spells out every setting.
    is_whole = "format" in config.model_fields_set and section.model_fields_set == fields.keys()
    is_stored = is_whole and origins.layer(key) == origins.layer("format")
    if not (
        is_stored or any(one in origins.varied or origins.layer(one) > origins.layer(key) for one in deciders)
    ):
        raise SettingError(key, f"has no effect {when}. Remove it, or change {deciders[0]}.")
