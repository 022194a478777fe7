"""--debug, --overfit and --no-augment, as ordinary overrides that the user's own come after."""

from collections.abc import Mapping, Sequence
from typing import Any

from framework.config.changes import settings_of
from framework.config.data_schema import OVERFIT_REPEATS
from framework.config.load import load_config
from framework.config.schema import Callback, Config
from framework.config.section import lookup
from framework.config.values import shown
from framework.host.system import os_name

DEBUG_SAMPLES, OVERFIT_SAMPLES, OVERFIT_EPOCHS = 100, 32, 20
JUDGE = "framework.engine.overfit:Judge"
_NO_AUGMENT = {
    **dict.fromkeys(["resized_crop", "flip"], False),
    **dict.fromkeys(["shift", "color", "erasing", "cutout", "mixup", "cutmix"], 0),
    "transforms": [],
}
_OWN_SOURCE = (
    "--no-augment can't reach into {}, so its own transforms still run. "
    "Give it an argument that turns them off, and set that in data.args."
)


def with_presets(
    name: str, overrides: Sequence[str], *, debug: bool, overfit: bool, no_augment: bool
) -> tuple[Config, list[str]]:
    """The config, and the lines that say what the flags have changed in it."""
    plain = load_config(name, *overrides)
    given = [override.partition("=")[0].strip() for override in overrides]
    is_own = ":" in plain.data.source
    augment = {} if is_own else {f"data.augment.{key}": off for key, off in _NO_AUGMENT.items()}
    flags = {
        "--debug": debug and {**_alone(), "run.debug": True, "run.threads": 1, "data.limit": DEBUG_SAMPLES},
        "--overfit": overfit and {**_alone(), **augment, **_one_batch(plain, given)},
        "--no-augment": no_augment and augment,
    }
    preset = {key: value for settings in flags.values() for key, value in (settings or {}).items()}
    words = [f"{key}={shown(value)}" for key, value in preset.items()]
    config = load_config(name, *words, *overrides) if words else plain
    config._origins.varied.update(preset)
    if overfit and JUDGE not in [callback.name for callback in config.callbacks]:
        config.callbacks = [*config.callbacks, Callback(name=JUDGE)]
    names = " ".join(flag for flag, settings in flags.items() if settings)
    lines = [f"{names} sets: {_differences(preset, plain, config) or 'nothing new'}"] if names else []
    return config, lines + [_OWN_SOURCE.format(plain.data.source)] * (no_augment and is_own)


def _alone() -> dict[str, Any]:
    here = f"training.platform_settings.{os_name()}"
    process = {"run.processes": 1, "run.nodes": 1, "run.max_restarts": 0, "run.compile": False}
    # The config's folder is that of the real run.
    return {"run.dir": None, **process, f"{here}.num_workers": 0, f"{here}.preload": False}


def _one_batch(plain: Config, given: list[str]) -> dict[str, Any]:
    training = plain.training
    size = training.batch_size
    if "training.batch_size" not in given:
        size = ("data.limit" in given and plain.data.limit) or min(size, OVERFIT_SAMPLES)
    piece = -(-training.batch_size // training.accumulation_steps)
    settings = {
        "data.overfit": True,
        "data.limit": size,
        "data.sampler": "torch.utils.data:SequentialSampler",
        "training.batch_size": size,
        "training.accumulation_steps": -(-size // piece),
        "training.epochs": OVERFIT_EPOCHS,
        **dict.fromkeys(["training.max_steps", "training.early_stopping", "training.averaging"]),
        "run.log_every_steps": 1,
    }
    # A warm-up that suits the whole run could outlast this one.
    warms_up = training.schedule.warmup_steps or training.schedule.warmup_epochs
    if warms_up and not any(key.startswith("training.schedule") for key in given):
        settings["training.schedule.warmup_epochs"] = None
        settings["training.schedule.warmup_steps"] = OVERFIT_REPEATS
    return settings


def _differences(preset: Mapping[str, Any], plain: Config, config: Config) -> str:
    before, now = settings_of(plain), settings_of(config)
    values = {key: [lookup(one, tuple(key.split("."))) for one in (before, now)] for key in preset}
    return " ".join(f"{key}={shown(new)}" for key, (old, new) in values.items() if old != new)
