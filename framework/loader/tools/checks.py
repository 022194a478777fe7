"""A check of one batch, for the faults that would otherwise train wrongly or fail far from their cause."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from framework.loader.tools.padding import Padded, inside, no_such_field, parts

Batch = TypeVar("Batch")
Shape = Sequence[int | None]
Range = tuple[float | None, float | None]
LABEL_NAMES = "labels", "label", "targets", "target", "y"
MOST_ROWS_NAMED = 8


def check_batch(
    batch: Batch,
    *,
    shape: Shape | Mapping[Any, Shape] | None = None,
    dtype: Any = None,
    value_range: Range | Mapping[Any, Range] | None = None,
    num_classes: int | Mapping[Any, int] | None = None,
    ignore_index: int | None = -100,
    finite: bool | Mapping[Any, bool] = True,
    same_size: bool = True,
) -> Batch:
    """Return the batch, or raise one ValueError that lists all its faults.

    `shape`, `dtype` and `value_range` describe the inputs, and `num_classes` the labels. Any of them, and
    `finite`, may be a dict by field instead. None in a shape or a range allows anything.
    """
    leaves = dict(_leaves(batch, ""))
    tensors = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Tensor)}
    if not tensors:
        raise ValueError(f"The batch, a {type(batch).__name__}, holds no tensors or arrays to check.")
    labels = _find_labels(batch, list(tensors))
    inputs = next((path for path in tensors if path != labels), labels)
    faults: list[str] = []

    def by_field(name: str, option: Any, usual: str | None) -> dict[str, Any]:
        if isinstance(option, Mapping):
            named = {str(field): value for field, value in option.items()}
            faults.extend(f"{name}: {no_such_field(path, tensors)}" for path in named if path not in tensors)
            return named
        if option is not None and usual is None:
            faults.append(f"{name}: which field holds the labels? Give a dict, as in {{'field': {option}}}.")
        return {} if usual is None else {usual: option}

    shapes, dtypes = by_field("shape", shape, inputs), by_field("dtype", dtype, inputs)
    ranges, classes = (
        by_field("value_range", value_range, inputs),
        by_field("num_classes", num_classes, labels),
    )
    finites = (
        by_field("finite", finite, None) if isinstance(finite, Mapping) else dict.fromkeys(tensors, finite)
    )
    for path, tensor in tensors.items():
        found = [*_form_faults(tensor, shapes.get(path), dtypes.get(path))]
        if tensor.layout == torch.strided:
            found += _value_faults(tensor, finites.get(path, True), ranges.get(path))
            if classes.get(path) is not None:
                found += _label_faults(tensor, classes[path], ignore_index)
        faults += (f"{f'field {path!r}' if path else 'the tensor'} {fault}" for fault in found)
    sizes = {path: len(leaf) for path, leaf in leaves.items() if getattr(leaf, "ndim", 1)}
    if same_size and len(set(sizes.values())) > 1:
        listed = ", ".join(f"{path!r} has {size}" for path, size in sizes.items())
        faults.append(f"the fields differ in rows: {listed}. Check collate_fn, or pass same_size=False.")
    if faults:
        heading = f"The batch has {len(faults)} fault{'s' if len(faults) > 1 else ''}:"
        raise ValueError("\n- ".join([heading, *faults]))
    return batch


def _leaves(item: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The tensors, and the lists of strings, which have rows too."""
    if isinstance(item, Tensor):
        yield path, item.detach()
    elif isinstance(item, np.ndarray):
        numbers = item.dtype.kind in "biufc"
        yield (
            path,
            torch.from_numpy(item.astype(item.dtype.newbyteorder("="), order="C")) if numbers else item,
        )
    elif isinstance(item, Padded):
        yield from ((path, item.values), (inside(path, "mask"), item.mask))
    elif isinstance(item, list | tuple) and item and all(isinstance(part, str | bytes) for part in item):
        yield path, item
    elif isinstance(item, list | tuple) and item and all(isinstance(part, int | float) for part in item):
        yield path, torch.tensor(item)
    else:
        named = {f.name: getattr(item, f.name) for f in fields(item)} if is_dataclass(item) else parts(item)
        for name, part in named.items():
            yield from _leaves(part, inside(path, name))


def _find_labels(batch: Any, paths: list[str]) -> str | None:
    named = (path for name in LABEL_NAMES for path in paths if path.rpartition(".")[2] == name)
    second = [str(name) for name in parts(batch)][1:2] if isinstance(batch, list | tuple) else []
    only = paths if len(paths) == 1 or isinstance(batch, Padded) else []
    return next((path for path in (*named, *only, *second) if path in paths), None)


def _form_faults(tensor: Tensor, shape: Shape | None, dtype: Any) -> Iterator[str]:
    def fits(sizes: Sequence[int], shape: Shape) -> bool:
        return len(sizes) == len(shape) and all(b in (None, a) for a, b in zip(sizes, shape, strict=True))

    if shape is not None and not fits(sizes := tuple(tensor.shape), shape):
        cure = "Resize or reshape the samples."
        if fits(sizes[1:], shape):
            cure = "The expected shape includes the batch: start it with None."
        elif len(sizes) > 2 and fits((sizes[0], sizes[-1], *sizes[1:-1]), shape):
            cure = "Its channels come last: use movedim(-1, 1)."
        yield f"has shape {sizes}, not {tuple(shape)}. {cure}"
    if dtype is not None:
        wanted = dtype if isinstance(dtype, torch.dtype) else torch.from_numpy(np.empty(0, dtype)).dtype
        if tensor.dtype != wanted:
            yield f"is {tensor.dtype}, not {wanted}. Convert it with .to({wanted})."


def _value_faults(tensor: Tensor, finite: bool, bounds: Range | None) -> Iterator[str]:
    if finite and (tensor.is_floating_point() or tensor.is_complex()):
        values = _comparable(tensor)
        for name, bad in ("NaN", values.isnan()), ("infinity", values.isinf()):
            if bad.any():
                yield f"has {name}{_rows(bad)}. Look for missing values, a division by zero or an overflow."
    if bounds is not None:
        values, (low, high) = _comparable(tensor), bounds
        low, high = -torch.inf if low is None else low, torch.inf if high is None else high
        if (bad := (values < low) | (values > high)).any():
            cure = "Check how it is scaled or normalised."
            yield f"has {_span(values[bad])}, outside [{low}, {high}]{_rows(bad)}. {cure}"


def _label_faults(tensor: Tensor, count: int, ignored: int | None) -> Iterator[str]:
    labels = _comparable(tensor)
    if labels.is_floating_point() and labels.ndim > 1 and labels.shape[1] == count:
        if (bad := (labels < 0) | (labels > 1)).any():
            yield f"has {_span(labels[bad])}{_rows(bad)}. Class probabilities must lie in [0, 1]."
        return
    used = ~labels.isnan() if ignored is None else ~labels.isnan() & (labels != ignored)
    if labels.is_floating_point() and (bad := used & (labels != labels.round())).any():
        yield f"has labels that are not whole numbers{_rows(bad)}. Give each class a number."
    if (bad := used & ((labels < 0) | (labels >= count))).any():
        cure = "Number the classes from 0, or correct num_classes or ignore_index."
        yield f"has {_span(labels[bad])}{_rows(bad)}, but {count} classes are 0 to {count - 1}. {cure}"


def _comparable(tensor: Tensor) -> Tensor:
    # torch can't compare uint16 or float8, and takes -100 for 156 beside uint8.
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.float() if tensor.element_size() == 1 else tensor
    return tensor.long()


def _span(values: Tensor) -> str:
    low, high = values.min().item(), values.max().item()
    return f"the value {low:.8g}" if low == high else f"values from {low:.8g} to {high:.8g}"


def _rows(bad: Tensor) -> str:
    if bad.ndim == 0:
        return ""
    rows = bad.reshape(len(bad), -1).any(1).nonzero().flatten().tolist()
    more = f" and {len(rows) - MOST_ROWS_NAMED} more" if len(rows) > MOST_ROWS_NAMED else ""
    return f" in row{'s' if len(rows) > 1 else ''} {', '.join(map(str, rows[:MOST_ROWS_NAMED]))}{more}"
