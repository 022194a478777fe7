"""How the built-in models and task find the inputs, labels and classes in a user's data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from framework.host.errors import SettingError
from framework.loader.tools.checks import LABEL_NAMES

INPUT_KEYS = ("inputs", "input", "images", "image", "img", "pixel_values", "features", "x")


def inputs_and_labels(batch: Any) -> tuple[Any, Tensor]:
    """Of a tuple, the first two entries. Of a dict, those that their names or shapes mark."""
    parts = [batch[name] for name in _chosen_keys(batch)] if isinstance(batch, Mapping) else batch
    if not isinstance(parts, list | tuple) or len(parts) < 2 or not isinstance(parts[1], Tensor):
        raise unreadable("samples that the built-in models and task can't read")
    return parts[0], parts[1]


def unreadable(what: str) -> SettingError:
    cure = "Give (inputs, class number) as tensors or numbers, or name a model and a task of your own."
    return SettingError("data.source", f"gives {what}. {cure}")


def whole_of(dataset: Any) -> Any:
    return whole_of(dataset.dataset) if isinstance(dataset, Subset) else dataset


def class_names(dataset: Any) -> list[Any]:
    """As torchvision's datasets list them, or none."""
    names: Any = getattr(whole_of(dataset), "classes", ())
    return list(names) if isinstance(names, list | tuple | np.ndarray) else []


def labels_of(dataset: Any) -> list[Any]:
    """Each sample's class, without loading the samples."""
    if isinstance(dataset, Subset):
        labels = labels_of(dataset.dataset)
        return [labels[int(row)] for row in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        return [label for part in dataset.datasets for label in labels_of(part)]
    found: list[Any] = [getattr(dataset, name, None) for name in ("targets", "labels")]
    if isinstance(dataset, TensorDataset):
        found += dataset.tensors[1:2]
    for given in found:
        listed = given.tolist() if hasattr(given, "tolist") else given
        if isinstance(listed, list | tuple) and len(listed) == len(dataset) and np.ndim(listed[0]) == 0:
            return list(listed)
    cure = "Give the dataset a `targets` list, with one class for each sample."
    raise SettingError("data.sampler", f"is balanced, but {type(dataset).__name__} lists no classes. {cure}")


def check_numbering(splits: Mapping[str, Any]) -> None:
    """ImageFolder numbers the folders that it finds, so a missing one shifts the labels after it."""
    trained = _numbering(splits["train"])
    for split, dataset in splits.items():
        for name, label in _numbering(dataset).items() if trained else ():
            if label != trained.get(name):
                there = f"the label {trained[name]}" if name in trained else "no such class"
                problem = f"gives the class {name} the label {label} in {split}, but train has {there}"
                cure = "Give every split the same classes, or renumber them with a target_transform."
                raise SettingError("data.source", f"{problem}. {cure}")


def _numbering(dataset: Any) -> Mapping[Any, int]:
    whole = whole_of(dataset)
    return {} if getattr(whole, "target_transform", None) else getattr(whole, "class_to_idx", {})


def _chosen_keys(batch: Mapping[Any, Any]) -> list[Any]:
    inputs, labels = ([key for key in batch if key in known] for known in (INPUT_KEYS, LABEL_NAMES))
    unnamed = [
        key for key, value in batch.items() if isinstance(value, Tensor) and key not in inputs + labels
    ]
    inputs = inputs or [key for key in unnamed if batch[key].ndim > 1]
    labels = labels or [key for key in unnamed if key not in inputs]
    if len(inputs) == len(labels) == 1:
        return [*inputs, *labels]
    if len(batch) == 2:
        return sorted(batch, key=lambda key: key in LABEL_NAMES)
    problem = f"gives dicts with the keys {', '.join(map(str, batch))}, of which two must be chosen"
    cure = 'Name one "inputs" and one "label", or name a task of your own.'
    raise SettingError("data.source", f"{problem}. {cure}")
