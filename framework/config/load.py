"""Loads and validates a config. Every mistake is reported at once, with its file, its line and a hint."""

import copy
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from framework.config.edit import settings_of
from framework.config.fields import (
    KeyPath,
    Section,
    choice_hint,
    dotted,
    format_value,
    look_alike_hint,
    lookup,
)
from framework.config.imports import locate_callable
from framework.config.layers import Layers, fill_in_variables, find_config
from framework.config.schema import OVERFIT_REPEATS, CallbackConfig, Component, Config, names_a_callable
from framework.config.secrets import hide_secrets, reject_login
from framework.config.yaml_io import ConfigProblem
from framework.host.errors import InputError, SettingError, suggestion
from framework.host.files import is_foreign
from framework.host.system import os_name

DEFAULT_CONFIG = "configs/config.yaml"

# Where to find settings that other frameworks name differently, or whose place is hard to guess.
_OTHER_NAMES = {
    "accumulate_grad_batches": "training.accumulation_steps",
    "augmentation": "data.augment",
    "amp": "training.precision",
    "dataset": "data.source",
    "ema": "training.averaging",
    "eval_steps": "training.validate_every_steps",
    "gradient_accumulation_steps": "training.accumulation_steps",
    "gradient_clip_val": "training.clip_grad_norm",
    "label_smoothing": "task.args.label_smoothing",
    "learning_rate": "training.optimizer.lr",
    "max_grad_norm": "training.clip_grad_norm",
}
# For sections that users try to set to true or false.
_ON_OFF_HINTS = {
    "augment": "To turn it off, write {resized_crop: false, shift: 0, flip: false}.",
    **dict.fromkeys(["averaging", "early_stopping"], "Write {} to turn it on, or null to turn it off."),
}

# The presets of --debug, --overfit and --no-augment.
_DEBUG_SAMPLES, _OVERFIT_SAMPLES, _OVERFIT_EPOCHS = 100, 32, 20
# The callback that says whether the model has learnt the batch.
JUDGE = "framework.engine.overfit:Judge"
_NO_AUGMENT = {
    **dict.fromkeys(["resized_crop", "flip"], False),
    **dict.fromkeys(["shift", "color", "erasing", "cutout", "mixup", "cutmix"], 0),
    "transforms": [],
}


def load_config(path: str | os.PathLike[str] = DEFAULT_CONFIG, *overrides: str) -> Config:
    """Read a YAML file, or a shipped config by its name, and apply `key.path=value` overrides.

    Raises a ValueError that lists every mistake, each with its place and a hint.
    """
    return _finish(read_layers(path), overrides)[0]


def load_for_any_system(
    path: str, *overrides: str, of_a_run: bool = False
) -> tuple[Config, dict[KeyPath, ConfigProblem]]:
    """Load a config whose paths may be another system's. Also return the callables that were not found."""
    return _finish(read_layers(path), overrides, for_any_system=True, of_a_run=of_a_run)


def config_loader(path: str) -> Callable[[Sequence[str]], Config]:
    """A `load_config` for many lists of overrides. The file is read now, so later edits have no effect."""
    layers = read_layers(path)
    return lambda overrides: _finish(copy.deepcopy(layers), overrides)[0]


def read_layers(path: str | os.PathLike[str]) -> Layers:
    """Read a file and those that it extends, without validating them."""
    layers = Layers()
    try:
        layers.add_file(find_config(os.fspath(path)))
    except ConfigProblem as problem:
        raise _error_listing([*layers.problems, problem]) from None
    return layers


@contextmanager
def locate_setting_errors(config: Config) -> Iterator[None]:
    """Add the file and line to a SettingError that is raised in the block, as a run starts."""
    hide_secrets(config.model_dump())
    try:
        yield
    except SettingError as error:
        path = tuple(int(key) if key.isdecimal() else key for key in error.key.split("."))
        raise InputError(str(ConfigProblem(config._origins.of(path), str(error)))) from None


def callable_paths(data: dict[Any, Any]) -> list[KeyPath]:
    """The key paths of the settings that may name a callable."""
    paths: list[KeyPath] = [("data", key) for key in ("source", "sampler", "batch_sampler", "collate")]
    paths += [("data", "decode"), ("data", "device_transform"), ("model", "name"), ("task", "name")]
    paths += [("training", "optimizer", "name"), ("training", "schedule", "name")]
    for path in ("callbacks",), ("data", "augment", "transforms"):
        listed = lookup(data, path)
        paths += [(*path, i, "name") for i in range(len(listed) if isinstance(listed, list) else 0)]
    return paths


def callables_in(data: dict[Any, Any]) -> dict[KeyPath, str]:
    """The settings that name a callable, by their key paths."""
    return {path: name for path in callable_paths(data) if names_a_callable(name := lookup(data, path))}


def config_from(layers: Layers) -> Config:
    """Validate settings that were given in Python."""
    return _finish(layers, ())[0]


# --- Validating ---
def _finish(
    layers: Layers, overrides: Sequence[str], for_any_system: bool = False, of_a_run: bool = False
) -> tuple[Config, dict[KeyPath, ConfigProblem]]:
    """Apply the overrides and variables, and validate. Also return the callables that were not found."""
    layers.add_overrides(overrides)
    fill_in_variables(layers, of_a_run)
    hide_secrets(layers.data)
    missing = _locate_callables(layers)
    if not for_any_system:
        _reject_windows_paths(layers)
    config = _validate(layers, for_any_system)
    if config is None or layers.problems or (missing and not for_any_system):
        raise _error_listing([*missing.values(), *layers.problems])
    config._origins = layers.origins
    return config, missing


def _locate_callables(layers: Layers) -> dict[KeyPath, ConfigProblem]:
    """Make each callable's path relative to the working folder. Return the problems of those not found."""
    missing = {}
    for path, reference in callables_in(layers.data).items():
        origin = layers.origins.of(path)
        config_file = origin.file or layers.origins.of(()).file
        folder = config_file.parent if config_file else None
        try:
            _put(layers.data, path, locate_callable(dotted(path), reference, folder))
        except SettingError as error:
            missing[path] = ConfigProblem(origin, str(error))
    return missing


def _reject_windows_paths(layers: Layers) -> None:
    own_root = ("training", "platform_settings", os_name(), "data_root")
    root = own_root if lookup(layers.data, own_root) else ("data", "root")
    for path in root, ("data", "cache_dir"), ("run", "dir"):
        folder = lookup(layers.data, path)
        if isinstance(folder, str) and is_foreign(folder):
            hint = "Give a relative path, or one of this system."
            if path == root:
                hint = "Put it in training.platform_settings.windows.data_root."
            layers.report(path, f"is the Windows path {folder}, but this is {os_name()}. {hint}")


def _validate(layers: Layers, for_any_system: bool) -> Config | None:
    try:
        return Config.model_validate(layers.data, context={"for_any_system": for_any_system})
    except ValidationError as failure:
        errors = failure.errors()
    # Where a string belongs, take a number as it was typed: a folder may be named 2024.
    numbers = [e["loc"] for e in errors if e["type"] == "string_type" and type(e["input"]) in (int, float)]
    for path in numbers:
        _put(layers.data, path, layers.origins.of(path).text or str(lookup(layers.data, path)))
    if numbers:
        return _validate(layers, for_any_system)
    for error in errors:
        layers.report(error["loc"], _explain(error, layers.data))
    return None


def _put(data: dict[Any, Any], path: KeyPath, value: Any) -> None:
    lookup(data, path[:-1])[path[-1]] = value


def _error_listing(problems: list[ConfigProblem]) -> InputError:
    in_order = sorted(problems, key=lambda f: (not f.origin.file, str(f.origin.file), f.origin.line))
    return InputError("\n".join(dict.fromkeys(map(str, in_order))))


# --- Explaining errors ---
def _explain(error: ErrorDetails, data: dict[Any, Any]) -> str:
    """Turn one of pydantic's errors into the message, with a hint, that follows the setting's key."""
    path, value = error["loc"], error["input"]
    match error["type"]:
        case "extra_forbidden" | "invalid_key":
            return f"is not a setting. {_key_hint(path, data)}"
        case "value_error":
            return str(error["ctx"]["error"])
        case "literal_error":
            choices = re.findall(r"'([^']*)'", error["ctx"]["expected"])
            return f"can't be {format_value(value)}. {choice_hint(value, choices)}"
        case "model_type" | "dict_type":
            return f"must hold settings, not {format_value(value)}. {_section_hint(path, value, data)}"
        case "list_type":
            return f"must be a list, not {format_value(value)}. Write [a, b], or start each item with a dash."
        case "too_short":
            return "is empty. Give at least one value."
        case "string_type":
            return f"must be text, not {format_value(value)}. Give it a value, or remove it for the default."
        case "missing":
            return "is missing. Add it."
    return f"is wrong: {error['msg']}."


def _key_hint(path: KeyPath, data: dict[Any, Any]) -> str:
    parent, key = path[:-1], str(path[-1])
    section = _section_at(parent, data)
    siblings = [*(section.model_fields if section else ()), *(() if parent else ["extends"])]
    prefix = f"{dotted(parent)}." if parent else ""
    if hint := look_alike_hint(key):
        return hint
    if re.search("[:=]", key):
        return "Write a colon and a space between a key and its value."
    if "." in key:
        return "In a file, put each part of a dotted key on a line of its own, indented."
    if key in _OTHER_NAMES:
        return f"Did you mean {_OTHER_NAMES[key]}?"
    namesakes = [dotted(other) for other in Config.key_paths() if other[-1] == key and "groups" not in other]
    if len({name.split(".")[0] for name in namesakes}) == 1:
        return f"Did you mean {' or '.join(namesakes)}?"
    if close := suggestion(key, siblings, prefix):
        return close
    if not siblings:
        return "Remove it: there are none here."
    known = f"The settings here are: {', '.join(siblings)}."
    return f"{known} Arguments go under {prefix}args." if "args" in siblings else known


def _section_hint(path: KeyPath, value: Any, data: dict[Any, Any]) -> str:
    section = _section_at(path, data)
    if isinstance(value, str) and (hint := look_alike_hint(value)):
        return hint
    if isinstance(value, str) and re.fullmatch(r"\w+[:=]\S.*", value) and path[0] != "callbacks":
        return "Write a colon and a space between a key and its value."
    if section is None or not section.model_fields:
        return "Write lines of `key: value` under it."
    if isinstance(value, bool) and (switch := _ON_OFF_HINTS.get(path[-1])):
        return switch
    first = next(iter(section.model_fields))
    if first in ("name", "source") and isinstance(value, str):
        return f"Set {dotted((*path, first))} to {value}."
    return f"Write lines of `key: value` under it. Its settings are: {', '.join(section.model_fields)}."


def _section_at(path: KeyPath, data: dict[Any, Any]) -> type[Section] | None:
    section: type[Section] | None = Config
    for depth, key in enumerate(path):
        if section is None or isinstance(key, int):
            continue
        if key == "args" and issubclass(section, Component):
            name = lookup(data, (*path[:depth], section.name_key))
            section = section.built_in_args.get(name or section.model_fields[section.name_key].default)
        else:
            section = section.subsection(key)
    return section


# --- Settings that have no effect ---
def reject_unused_settings(config: Config) -> None:
    """Raise a SettingError for a setting that has no effect, as far as the config alone shows."""
    training, model = config.training, config.model
    name, schedule = training.schedule.name, "training.schedule.name"
    if name != "step":
        _reject_if_set(config, "training.schedule.gamma", f"on a {name} schedule", schedule)
    if name in ("constant", "step") or training.schedule.is_callable:
        _reject_if_set(config, "training.schedule.final_factor", f"on a {name} schedule", schedule)
    if training.averaging and training.averaging.name == "uniform":
        _reject_if_set(config, "training.averaging.decay", "on a uniform average", "training.averaging.name")
    for key in "collate", "batch_sampler":
        if not getattr(config.data, key):
            _reject_if_set(config, f"data.{key}_args", f"without data.{key}", f"data.{key}")
    if config.data.folds:
        _reject_if_set(config, "data.val_fraction", "where a fold is the validation set", "data.folds")
    else:
        _reject_if_set(config, "data.fold", "without data.folds", "data.folds")
    if config.data.source == "shards":
        reject_login("data.root", config.data.root)
        for system, own in training.platform_settings:
            reject_login(f"training.platform_settings.{system}.data_root", own.data_root or "")
    if not model.weights:
        _reject_if_set(config, "model.partial_weights", "without model.weights", "model.weights")
    if not (model.freeze_backbone or model.backbone_lr_factor != 1 or model.weights):
        users = "model.freeze_backbone", "model.backbone_lr_factor", "model.weights"
        _reject_if_set(config, "model.head", "where the backbone trains as the head does", *users)


def reject_unused_augmentation(config: Config, in_effect: Mapping[str, Any]) -> None:
    """The same for augmentation. `in_effect` is data.augment with the source's defaults filled in."""
    for name, switch in ("crop_scale", "resized_crop"), ("crop_ratio", "resized_crop"), ("padding", "shift"):
        if not in_effect.get(switch):
            deciders = f"data.augment.{switch}", "data.source", "data.root", "data.resize"
            _reject_if_set(config, f"data.augment.{name}", f"while {deciders[0]} is off", *deciders)


def reject_unused_optimizer(config: Config, task_has_own: bool, has_norm_biases: bool) -> None:
    """The same for the optimizer, once the model and the task are built."""
    if not has_norm_biases:
        when = "on a model in which no normalisation layer has a bias"
        _reject_if_set(config, "training.optimizer.bias_lr_factor", when, "model.name")
    if task_has_own:
        when = "beside the task's own optimizers()"
        for name in "name", "lr", "momentum", "weight_decay", "args":
            _reject_if_set(config, f"training.optimizer.{name}", when, "task.name")


def _reject_if_set(config: Config, key: str, when: str, *deciders: str) -> None:
    """Raise unless `key` has its default. `deciders` are the settings that could give it an effect."""
    *around, name = key.split(".")
    section: Section = reduce(getattr, around, config)
    fields, origins, systems = type(section).model_fields, config._origins, config.training.platform_settings
    if getattr(section, name) == fields[name].default:
        return
    # A run's stored config spells out every setting of its release, used or not.
    is_whole = all(one.model_fields_set == type(one).model_fields.keys() for one in (config, systems))
    is_stored = is_whole and origins.layer(key) == origins.layer("format")
    # An inherited setting may well lose its effect through a later file, an override or a sweep.
    is_overruled = any(one in origins.varied or origins.layer(one) > origins.layer(key) for one in deciders)
    if not (is_stored or is_overruled):
        raise SettingError(key, f"has no effect {when}. Remove it, or change {deciders[0]}.")


# --- The presets of --debug, --overfit and --no-augment ---
def load_with_presets(
    name: str, overrides: Sequence[str], *, debug: bool, overfit: bool, no_augment: bool
) -> tuple[Config, list[str]]:
    """Load a config with the settings of these flags. Also return lines that say what they changed."""
    plain = load_config(name, *overrides)
    given = [override.partition("=")[0].strip() for override in overrides]
    augment = {f"data.augment.{key}": off for key, off in _NO_AUGMENT.items() if not plain.data.is_callable}
    debugging = {"run.debug": True, "run.threads": 1, "data.limit": _DEBUG_SAMPLES}
    flags = {
        "--debug": debug and {**_single_process(), **debugging},
        "--overfit": overfit and {**_single_process(), **augment, **_one_batch(plain, given)},
        "--no-augment": no_augment and augment,
    }
    preset = {key: value for settings in flags.values() for key, value in (settings or {}).items()}
    words = [f"{key}={format_value(value)}" for key, value in preset.items()]
    config = load_config(name, *words, *overrides) if words else plain
    config._origins.varied.update(preset)
    if overfit and JUDGE not in [callback.name for callback in config.callbacks]:
        config.callbacks = [*config.callbacks, CallbackConfig(name=JUDGE)]
    names = " ".join(flag for flag, settings in flags.items() if settings)
    lines = [f"{names} sets: {_describe_preset(preset, plain, config) or 'nothing new'}"] if names else []
    if no_augment and plain.data.is_callable:
        lines.append(
            f"--no-augment can't reach into {plain.data.source}, so its own transforms still run. "
            "Give it an argument that turns them off, and set that in data.args."
        )
    return config, lines


def _single_process() -> dict[str, Any]:
    here = f"training.platform_settings.{os_name()}"
    process = {"run.processes": 1, "run.nodes": 1, "run.max_restarts": 0, "run.compile": False}
    # The config's run.dir belongs to the real run.
    return {"run.dir": None, **process, f"{here}.num_workers": 0, f"{here}.preload": False}


def _one_batch(plain: Config, given: list[str]) -> dict[str, Any]:
    training = plain.training
    size = training.batch_size
    if "training.batch_size" not in given:
        size = ("data.limit" in given and plain.data.limit) or min(size, _OVERFIT_SAMPLES)
    micro_batch_size = -(-training.batch_size // training.accumulation_steps)
    settings = {
        "data.overfit": True,
        "data.limit": size,
        "data.sampler": "torch.utils.data:SequentialSampler",
        **dict.fromkeys(["data.batch_sampler", "data.stream_shards", "training.validate_every_steps"]),
        "training.batch_size": size,
        "training.accumulation_steps": -(-size // micro_batch_size),
        "training.epochs": _OVERFIT_EPOCHS,
        **dict.fromkeys(["training.max_steps", "training.early_stopping", "training.averaging"]),
        "run.log_every_steps": 1,
    }
    # A warm-up that suits the whole run could outlast this one.
    warms_up = training.schedule.warmup_steps or training.schedule.warmup_epochs
    if warms_up and not any(key.startswith("training.schedule") for key in given):
        settings["training.schedule.warmup_epochs"] = None
        settings["training.schedule.warmup_steps"] = OVERFIT_REPEATS
    return settings


def _describe_preset(preset: Mapping[str, Any], plain: Config, config: Config) -> str:
    before, now = settings_of(plain), settings_of(config)
    values = {key: [lookup(one, tuple(key.split("."))) for one in (before, now)] for key in preset}
    return " ".join(f"{key}={format_value(new)}" for key, (old, new) in values.items() if old != new)
