"""Lets Python objects stand where a config names a callable: a model, datasets, a task, callbacks.

The config then holds only a name such as <object>:Classifier, and the objects travel beside it.
"""

import copy
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from framework.config.fields import KeyPath, dotted, lookup
from framework.config.layers import Layers
from framework.config.load import callable_paths, config_from
from framework.config.schema import OBJECT, Config
from framework.config.yaml_io import Origin
from framework.host.errors import InputError


class Objects(dict[str, Callable[..., Any]]):
    """For the key of each setting that names an object: a callable that stands in for it."""

    def is_instance(self, key: str) -> bool:
        """Whether the setting stands for the caller's own object, and not for a callable that builds one."""
        return getattr(self.get(key), "func", None) is _itself

    def __reduce__(self) -> tuple[Any, ...]:
        """For ranks, which don't run the user's script: its classes and functions are sent by value."""
        if not self:
            return Objects, ()
        import cloudpickle

        from framework.loader.pickling import collect_globals
        from framework.loader.unpicklable import explain_unpicklable

        try:
            return _unpickle, (cloudpickle.dumps((dict(self), collect_globals(list(self.items()))[0])),)
        except Exception as error:
            problems = explain_unpicklable(list(self.items())) or f"{type(error).__name__}: {error}"
            hint = "Or name a callable that builds it, as file.py:callable, or set run.processes=1."
            raise InputError(f"An object can't be sent to the other processes:\n{problems}\n{hint}") from None


def _unpickle(pickled: bytes) -> Objects:
    import pickle

    from framework.loader.pickling import apply_globals

    objects, script_globals = pickle.loads(pickled)
    apply_globals(script_globals)
    return Objects(objects)


@dataclass(frozen=True)
class _LossFunction:
    """The task for a plain function of the model and the batch."""

    loss: Callable[..., Any]


def _itself(value: Any) -> Any:
    return value


def name_of(value: Any) -> str:
    """What a config records in place of an object."""
    if isinstance(value, Mapping):
        value = value.get("train", value)
    named = value.func if isinstance(value, partial) else value
    is_code = inspect.isroutine(named) or inspect.isclass(named)
    return f"{OBJECT}:{(named if is_code else type(named)).__name__}"


def stand_ins(model: Any = None, data: Any = None, task: Any = None) -> tuple[dict[str, str], Objects]:
    """Return the name for each object that is given, and its stand-in, by the key of their setting."""
    names, objects = {}, Objects()
    for key, given in {"model.name": model, "data.source": data, "task.name": task}.items():
        if given is None:
            continue
        if isinstance(given, str) or inspect.isclass(given):
            argument = key.partition(".")[0]
            raise TypeError(
                f"{argument}= takes the object itself. To name {given!r}, set {key} in the config."
            )
        is_loss = key == "task.name" and (inspect.isroutine(given) or isinstance(given, partial))
        names[key], objects[key] = (
            name_of(given),
            partial(_itself, _LossFunction(given) if is_loss else given),
        )
    return names, objects


def config_with_objects(
    config: Config | Mapping[str, Any] | None, model: Any, data: Any, task: Any, callbacks: Sequence[Any]
) -> tuple[Config, Objects]:
    """Return a config that names these objects, and any callables that a dict holds in place of names."""
    if not isinstance(config, Config | Mapping | None):
        kind = type(config).__name__
        raise TypeError(
            f"train() takes a Config or a dict, not a {kind}. For a file, pass load_config(path)."
        )
    names, objects = stand_ins(model, data, task)
    if isinstance(config, Config) and not (objects or callbacks):
        return config, objects

    layers = Layers()
    if isinstance(config, Config):
        settings, layers.origins = config.model_dump(), copy.deepcopy(config._origins)
        # They were for the callable that the object replaces.
        for key in names:
            settings[key.partition(".")[0]]["args"] = {}
    else:
        settings = _as_yaml_would(config or {})
    for key, name in names.items():
        _put(settings, tuple(key.split(".")), name)
    for path in callable_paths(settings):
        if callable(given := lookup(settings, path)):
            objects[dotted(path)] = given
            _put(settings, path, name_of(given))
    # With the names in place, so that the args of a file that is extended are dropped with its names.
    layers.add_settings(settings)
    # They override a file as a command's arguments do.
    written = () if isinstance(config, Config) else _paths_in(settings)
    for path in *written, *(tuple(key.split(".")) for key in names):
        layers.origins.known[path] = Origin(argument="config")
    for callback in callbacks:
        if isinstance(callback, str) or inspect.isclass(callback):
            hint = f"To name {callback!r}, list it under callbacks in the config."
            raise TypeError(f"callbacks= takes the objects themselves. {hint}")
        listed = layers.data["callbacks"] = [*(layers.data.get("callbacks") or ())]
        objects[f"callbacks.{len(listed)}.name"] = partial(_itself, callback)
        changes_result = getattr(callback, "changes_result", True)
        listed.append({"name": name_of(callback), "changes_result": changes_result})
    return config_from(layers), objects


def _as_yaml_would(value: Any) -> Any:
    """A copy of nested settings, with lists for tuples and text for paths."""
    if isinstance(value, Mapping) and not callable(value):
        return {key: _as_yaml_would(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_yaml_would, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _paths_in(value: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key)
        yield from _paths_in(item, (*path, key))


def _put(settings: dict[Any, Any], path: KeyPath, value: str) -> None:
    if settings.get(path[0]) is None:
        settings[path[0]] = {}
    # Validation reports a section that is no dict.
    if isinstance(section := lookup(settings, path[:-1]), dict):
        section[path[-1]] = value
