"""Turns `task.args.class_weights` into a weight for each class."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset

from framework.data.dataset import BuiltInDataset, Examples, labels_of
from framework.data.listing import join_names
from framework.host.errors import SettingError
from framework.tasks.class_names import label_of, padded_names

log = logging.getLogger("crosstrain")
KEY = "task.args.class_weights"
_MAX_READ_QUIETLY = 5000


def weights_for(given: Sequence[float] | Mapping[Any, float], names: Sequence[str], outputs: int) -> Tensor:
    """From a list, or a mapping by name in which a class that is left out has the weight 1."""
    names = padded_names(names, outputs)
    if isinstance(given, Mapping):
        by_label = {label_of(KEY, name, names): weight for name, weight in given.items()}
        given = [by_label.get(label, 1.0) for label in range(outputs)]
    if len(given) != outputs:
        hint = f"Give one for each, in this order: {join_names(names)}."
        raise SettingError(KEY, f"has {len(given)} weight(s), for {outputs} classes. {hint}")
    if not any(given):
        raise SettingError(KEY, "gives every class the weight 0, so nothing would be learnt. Raise one.")
    return torch.tensor(given, dtype=torch.float32)


def balanced_weights(train: Any, examples_of: Callable[[Any], Examples]) -> dict[int, float]:
    """By label, for the classes that occur: each then has the same total weight, as in scikit-learn."""
    if isinstance(train, IterableDataset):
        raise SettingError(KEY, "is balanced, but a stream's labels can't be counted. List the weights.")
    labels = _training_labels(train, examples_of)
    is_soft = labels.shape[1] > 1
    counts = labels.double().sum(0) if is_soft else labels[labels >= 0].long().bincount()
    present = {label: count for label, count in enumerate(counts.tolist()) if count}
    mean = sum(present.values()) / max(len(present), 1)
    return {label: mean / count for label, count in present.items()}


def _training_labels(train: Any, examples_of: Callable[[Any], Examples]) -> Tensor:
    """A row for each sample: its label, or its probabilities."""
    if isinstance(train, BuiltInDataset):
        return torch.from_numpy(train.labels[train.rows])[:, None]
    with suppress(SettingError, TypeError, ValueError):
        listed = torch.tensor(labels_of(train))[:, None]
        # A dataset may change a label as it gives it out, so a sample of each class is read.
        classes, firsts = np.unique(listed.numpy(), return_index=True)
        if not listed.is_floating_point() and all(
            examples_of(Subset(train, [first])).targets(1).tolist() == [[label]]
            for label, first in zip(classes.tolist(), firsts.tolist(), strict=True)
        ):
            return listed
    if len(train) > _MAX_READ_QUIETLY:
        log.warning("Reading every sample to balance the classes. To skip this, list the weights in %s.", KEY)
    return examples_of(train).targets(len(train))
