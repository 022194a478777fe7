"""`task.name: auto`: chooses classification or regression by the data's target."""

import copy
import logging

from framework.config.layers import Layers
from framework.config.load import config_from, locate_setting_errors
from framework.config.schema import Config, LabelKind
from framework.data.listing import MANY_CLASSES, QuantitiesError, is_numeral
from framework.data.source import list_source
from framework.host.errors import SettingError

log = logging.getLogger("crosstrain")


def with_task(config: Config, name: str | None = None) -> Config:
    """The config with a task in place of `auto`: `name`, or else the one that suits the data."""
    if config.task.name != "auto":
        return config
    layers = Layers()
    layers.data, layers.origins = config.model_dump(), copy.deepcopy(config._origins)
    with locate_setting_errors(config):
        layers.data["task"]["name"] = name or config.data.label_kind or _task_for_target(config)
    return config_from(layers)


def _task_for_target(config: Config) -> LabelKind:
    data, hint = config.data, "Set it to classification or regression."
    if data.is_callable:
        raise SettingError("task.name", f"is auto, which needs a built-in source. {hint}")
    root = config.training.platform_settings.here.data_root or data.root
    # The data is opened again for training, with the same warnings.
    log.addFilter(silence := lambda _: False)
    try:
        classes = list_source(data, root, "classification").classes
    except QuantitiesError:
        return "regression"
    finally:
        log.removeFilter(silence)
    # Ratings of 1, 1.5 and 2 look just like the class codes 1.1 and 1.2.
    if all(map(is_numeral, classes)) and (len(classes) > MANY_CLASSES or "." in "".join(classes)):
        problem = f"is auto, but the target's {len(classes):,} numbers could be classes or quantities"
        raise SettingError("task.name", f"{problem}. {hint}")
    return "classification"
