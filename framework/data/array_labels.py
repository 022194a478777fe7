"""An array of labels, in whichever form it was saved, as a task needs them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.config.data_schema import LabelKind
from framework.data.array_files import StoredArray
from framework.data.class_names import ClassNames
from framework.data.listing import Labels
from framework.host.errors import InputError

Labelled = tuple[list[str], dict[str, Labels]]


def labels_of(
    arrays: Mapping[str, StoredArray], kind: LabelKind, names: StoredArray | None, is_lenient: bool
) -> Labelled:
    """`names` has one for each class number or column, if the data comes with them."""
    values = {split: _columns(array, kind) for split, array in arrays.items()}
    train, width = arrays["train"], values["train"].shape[1]
    for split, array in arrays.items():
        if values[split].shape[1] != width:
            problem = f"has {values[split].shape[1]} value(s) for each sample, but {train.label} has {width}"
            raise InputError(f"{array.label}: {problem}. Save them alike.")
    known = _texts(names.mapped().ravel(), names) if names else []
    if kind == "classification" and width == 1:
        return _classes(arrays, {split: one[:, 0] for split, one in values.items()}, known, is_lenient)
    labels = {split: _numbers(arrays[split], one, kind) for split, one in values.items()}
    usual = ["target"] if width == 1 else [str(number) for number in range(width)]
    return known if len(set(known)) == len(known) == width else usual, labels


def _columns(array: StoredArray, kind: LabelKind) -> NDArray[Any]:
    if array.dtype.kind not in ("biufUS" if kind == "classification" else "biuf"):
        cure = "Save numbers" + (
            ", or text." if kind == "classification" else ", or set task.name=classification."
        )
        raise InputError(f"{array.label}: holds {array.dtype}, which can't be labels for {kind}. {cure}")
    if sum(side > 1 for side in array.shape[1:]) > 1 or 0 in array.shape:
        cure = (
            "Give one label or one row of numbers for each sample, or write a source and a task of your own."
        )
        raise InputError(f"{array.label}: has the shape {list(array.shape)}. {cure}")
    values = array.mapped().reshape(array.shape[0], -1)
    if array.dtype.kind in "US" and values.shape[1] > 1:
        raise InputError(f"{array.label}: has several texts for each sample. Save one.")
    if array.dtype.kind == "f":
        refuse(array, values, ~np.isfinite(values), "Fill it in, or remove the sample.")
    return values


def refuse(array: StoredArray, values: NDArray[Any], wrong: NDArray[np.bool_], cure: str) -> None:
    if wrong.any():
        place = np.unravel_index(wrong.argmax(), wrong.shape)
        raise InputError(f"{array.label}: row {place[0]} has {values[place]}. {cure}")


def _numbers(array: StoredArray, values: NDArray[Any], kind: LabelKind) -> Labels:
    if kind == "regression":
        too_large = np.abs(values.astype(np.float64)) > np.finfo(np.float32).max
        refuse(array, values, too_large, "That is too large for a target: scale it.")
        return values.astype(np.float32, order="C")
    cure = f"A row of labels for {kind} has only 0 and 1. To predict quantities, set task.name=regression."
    refuse(array, values, (values != 0) & (values != 1), cure)
    if kind == "multilabel":
        return values.astype(np.float32, order="C")
    marks = np.count_nonzero(values, axis=1)
    refuse(array, marks, marks != 1, "That many classes are marked, not one. Set task.name=multilabel.")
    return np.asarray(values.argmax(1), np.int64)


def _texts(values: NDArray[Any], array: StoredArray) -> list[str]:
    try:
        return [one.decode() if isinstance(one, bytes) else str(one) for one in values.tolist()]
    except (UnicodeError, SystemError):
        raise InputError(f"{array.label}: holds text that is not UTF-8. Decode it before saving.") from None


def _classes(
    arrays: Mapping[str, StoredArray], values: Mapping[str, NDArray[Any]], known: list[str], is_lenient: bool
) -> Labelled:
    texts = {split: _texts(one, arrays[split]) for split, one in values.items()}
    for split, array in arrays.items():
        if "" in texts[split]:
            raise InputError(f"{array.label}: row {texts[split].index('')} has no label. Fill it in.")
    classes = ClassNames(texts["train"], is_lenient)
    classes.check_for_classification(arrays["train"].label)
    labels = {
        split: classes.numbers(texts[split], f"{array.label.replace('%', '%%')}, row %d".__mod__)
        for split, array in arrays.items()
    }
    are_named = len(set(known)) == len(known) and classes.names == [str(n) for n in range(len(known))]
    return known if are_named else classes.names, labels
