"""PadCollate, which pads samples of different lengths, and check_batch, which validates a batch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import reduce
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from framework.host.errors import suggestion
from framework.loader.tree import fields_of

Batch = TypeVar("Batch")
Shape = Sequence[int | None]
Range = tuple[float | None, float | None]
LABEL_NAMES = "labels", "label", "targets", "target", "y"
_MAX_ROWS_SHOWN = 8

# A dict's key, a namedtuple's name or a tuple's position; nested ones are joined by dots, as in "text.ids".
Field = str | int
Dims = int | Sequence[int]
_ARRAY, _STRINGS = "an array", "a list of strings"
_NUMBERS = int, float, complex, np.number, np.bool_


class Padded(NamedTuple):
    """Padded values, and a mask that is True where they are real."""

    values: Tensor
    mask: Tensor


class PadCollate:
    """A `collate_fn` that pads arrays and lists of numbers, and gives each a mask that is True where real.

    In a dict, the mask of "ids" is "ids_mask". Anywhere else, the field becomes the pair (values, mask).
    `fields` chooses what to pad. `value` and `dim` may be dicts by field.
    """

    def __init__(
        self,
        value: float | Mapping[Any, float] = 0,
        *,
        fields: Field | Iterable[Field] | None = None,
        dim: Dims | Mapping[Any, Dims] = 0,
        side: Literal["left", "right"] = "right",
        multiple: int = 1,
    ) -> None:
        if side not in ("left", "right"):
            raise ValueError(f"side must be 'left' or 'right', not {side!r}.")
        if not isinstance(multiple, int) or multiple < 1:
            raise ValueError(f"multiple must be a whole number, 1 or more, not {multiple!r}.")
        chosen = [""] if fields is None else [fields] if isinstance(fields, Field) else fields
        self._chosen = {str(name): True for name in chosen}
        self._values, self._dims = _by_field(value), _by_field(dim)
        self._side, self._multiple = side, multiple

    def __call__(self, samples: Sequence[Any]) -> Any:
        if not len(samples):
            raise ValueError("PadCollate got no samples.")
        seen: list[str] = []
        batch = self._collate(samples, "", seen)
        for name in *self._chosen, *self._values, *self._dims:
            if name not in seen:
                raise ValueError(f"PadCollate: {_no_such_field(name, seen)}")
        return batch

    def _collate(self, column: Sequence[Any], path: str, seen: list[str]) -> Any:
        """Collate one field of all samples. Adds each path that it visits to `seen`."""
        seen.append(path)
        # An empty list doesn't show what it would hold.
        at = next((n for n, item in enumerate(column) if not _is_empty_list(item)), 0)
        first, kind = column[at], _describe_kind(column[at])
        for n, item in enumerate(column):
            if _describe_kind(item) != kind and not (_is_empty_list(item) and kind in (_ARRAY, _STRINGS)):
                raise _pad_error(path, f"is {kind} in sample {at}, but {_describe_kind(item)} in sample {n}.")
        if kind == _STRINGS:
            return list(column)
        if kind == _ARRAY or any(isinstance(item, Tensor | np.ndarray) for item in column):
            return self._stack([_to_tensor(item, path, n) for n, item in enumerate(column)], path)
        if not (names := list(fields_of(first))):
            try:
                return first if isinstance(first, Mapping | tuple) else default_collate(column)  # type: ignore[arg-type]
            except (TypeError, ValueError, RuntimeError) as error:
                raise _pad_error(path, f"can't be collated: {error}") from None
        if not isinstance(first, Mapping):
            columns = zip(names, zip(*column, strict=True), strict=True)
            done = [self._collate(part, _join_path(path, name), seen) for name, part in columns]
            return type(first)(*done) if hasattr(first, "_fields") else done
        batch = {}
        for name in names:
            batch[name] = self._collate([item[name] for item in column], _join_path(path, name), seen)
            if isinstance(batch[name], Padded) and isinstance(name, str):
                if f"{name}_mask" in first:
                    hint = "Rename that, or leave this one out of fields=."
                    problem = f"has a mask that would replace '{name}_mask'. {hint}"
                    raise _pad_error(_join_path(path, name), problem)
                batch[name], batch[f"{name}_mask"] = batch[name]
        return batch

    def _stack(self, rows: list[Tensor], path: str) -> Tensor | Padded:
        """Stack one field's tensors, with padding if the field is to be padded."""
        # An empty list has neither the dtype nor the dimensions of its neighbours.
        real = [n for n, row in enumerate(rows) if row.shape != (0,)] or [0]
        first = rows[real[0]]
        dtype = reduce(torch.promote_types, {rows[n].dtype for n in real})
        dims = self._padded_dims(first.ndim, path)
        fixed = [d for d in range(first.ndim) if d not in dims]
        for n in real if dims else range(len(rows)):
            if rows[n].ndim != first.ndim or any(rows[n].shape[d] != first.shape[d] for d in fixed):
                shapes = f"{tuple(first.shape)} in sample {real[0]}, but {tuple(rows[n].shape)} in sample {n}"
                hint = "Name each dimension that varies in dim=." if dims else "Add it to fields= to pad it."
                raise _pad_error(path, f"has shape {shapes}. {hint}")
        if not dims:
            # Not default_collate, which allocates in /dev/shm when it runs in a worker.
            return torch.stack([row.to(dtype) for row in rows])
        shape = list(first.shape)
        for d in dims:
            shape[d] = -(-max(rows[n].shape[d] for n in real) // self._multiple) * self._multiple
        value = _option_for(self._values, path, 0)
        if not _can_hold(dtype, value):
            hint = "Convert it, or give it another value."
            raise _pad_error(path, f"is {dtype}, which can't hold {value}. {hint}")
        values = first.new_full((len(rows), *shape), value, dtype=dtype)
        mask = first.new_zeros((len(rows), *(shape[d] for d in dims)), dtype=torch.bool)
        for n in real:
            sizes = zip(rows[n].shape, shape, strict=True)
            place = [slice(full - own, full) if self._side == "left" else slice(own) for own, full in sizes]
            values[n, *place] = rows[n]
            mask[n, *(place[d] for d in dims)] = True
        return Padded(values, mask)

    def _padded_dims(self, ndim: int, path: str) -> list[int]:
        if ndim == 0 or not _option_for(self._chosen, path, False):
            return []
        dim = _option_for(self._dims, path, 0)
        dims = [dim] if isinstance(dim, int) else dim
        if not all(-ndim <= d < ndim for d in dims):
            hint = "Give dim as a dict by field."
            raise _pad_error(path, f"has {ndim} dimensions, too few for dim={dim}. {hint}")
        return sorted({d % ndim for d in dims})


def _describe_kind(item: Any) -> str:
    """Describe a value's structure, which must be the same in every sample."""
    if isinstance(item, Tensor | np.ndarray):
        return _ARRAY if item.ndim else "a number"
    if isinstance(item, list) and _has_only_numbers(item):
        return _ARRAY
    if isinstance(item, list) and all(isinstance(word, str | bytes) for word in item):
        return _STRINGS
    if isinstance(item, Mapping):
        return f"a dict of {sorted(map(str, item))}"
    if isinstance(item, list | tuple):
        return f"a sequence of {len(item)} fields"
    if isinstance(item, str | bytes):
        return "a string"
    return "a number" if isinstance(item, _NUMBERS) else f"a {type(item).__name__}"


def _has_only_numbers(items: Sequence[Any]) -> bool:
    if all(issubclass(kind, _NUMBERS) for kind in set(map(type, items))):
        return True
    return all(isinstance(item, list | tuple) and _has_only_numbers(item) for item in items)


def _is_empty_list(item: Any) -> bool:
    return isinstance(item, list) and not item


def _to_tensor(item: Any, path: str, n: int) -> Tensor:
    try:
        if isinstance(item, np.ndarray):
            # Copied, since torch takes neither read-only arrays nor negative strides.
            return torch.from_numpy(item.copy())
        return torch.as_tensor(item, dtype=torch.int64 if _is_empty_list(item) else None)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _pad_error(path, f"is not a rectangular array of numbers in sample {n}: {error}") from None


def _can_hold(dtype: torch.dtype, value: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not torch.finfo(dtype).max < abs(value) < float("inf")
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low <= value <= high and value == int(value)


def _by_field(option: Any) -> dict[str, Any]:
    return {str(name): each for name, each in option.items()} if isinstance(option, Mapping) else {"": option}


def _option_for(by_field: Mapping[str, Any], path: str, default: Any) -> Any:
    """The option given for this field, or else for the nearest field that contains it."""
    while path and path not in by_field:
        path = path.rpartition(".")[0]
    return by_field.get(path, default)


def _pad_error(path: str, problem: str) -> ValueError:
    return ValueError(f"PadCollate: {f'field {path!r}' if path else 'the data'} {problem}")


class BatchError(ValueError):
    """`check_batch` has found something wrong with a batch's tensors."""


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
    names: Sequence[str] = (),
) -> Batch:
    """Return the batch, or raise one BatchError that lists everything wrong with it.

    `shape`, `dtype` and `value_range` describe the inputs, and `num_classes` the labels. Any of them, and
    `finite`, may be a dict by field instead. None in a shape or a range allows anything. `names` are
    those of the samples, for the message.
    """
    leaves = dict(_leaves(batch, ""))
    tensors = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Tensor)}
    if not tensors:
        raise ValueError(f"The batch, a {type(batch).__name__}, holds no tensors or arrays to check.")
    labels = _find_labels(batch, list(tensors))
    inputs = next((path for path in tensors if path != labels), labels)
    problems: list[str] = []

    def by_field(name: str, option: Any, default_field: str | None) -> dict[str, Any]:
        if isinstance(option, Mapping):
            named = {str(field): value for field, value in option.items()}
            unknown = (path for path in named if path not in tensors)
            problems.extend(f"{name}: {_no_such_field(path, tensors)}" for path in unknown)
            return named
        if option is not None and default_field is None:
            hint = f"Give a dict, as in {{'field': {option}}}."
            problems.append(f"{name}: which field holds the labels? {hint}")
        return {} if default_field is None else {default_field: option}

    shapes, dtypes = by_field("shape", shape, inputs), by_field("dtype", dtype, inputs)
    ranges = by_field("value_range", value_range, inputs)
    classes = by_field("num_classes", num_classes, labels)
    finites = (
        by_field("finite", finite, None) if isinstance(finite, Mapping) else dict.fromkeys(tensors, finite)
    )
    for path, tensor in tensors.items():
        found = [*_shape_and_dtype_problems(tensor, shapes.get(path), dtypes.get(path))]
        if tensor.layout == torch.strided:
            found += _value_problems(tensor, finites.get(path, True), ranges.get(path), names)
            if classes.get(path) is not None:
                found += _label_problems(tensor, classes[path], ignore_index, names)
        problems += (f"{f'field {path!r}' if path else 'the tensor'} {problem}" for problem in found)
    sizes = {path: len(leaf) for path, leaf in leaves.items() if getattr(leaf, "ndim", 1)}
    if same_size and len(set(sizes.values())) > 1:
        listed = ", ".join(f"{path!r} has {size}" for path, size in sizes.items())
        problems.append(f"the fields differ in rows: {listed}. Check collate_fn, or pass same_size=False.")
    if problems:
        heading = f"The batch has {len(problems)} fault{'s' if len(problems) > 1 else ''}:"
        raise BatchError("\n- ".join([heading, *problems]))
    return batch


def _leaves(item: Any, path: str) -> Iterator[tuple[str, Any]]:
    """A batch's tensors by path, and its lists of strings, which have a batch size too."""
    if isinstance(item, Tensor):
        yield path, item.detach()
    elif isinstance(item, np.ndarray):
        if item.dtype.kind in "biufc":
            item = torch.from_numpy(item.astype(item.dtype.newbyteorder("="), order="C"))
        yield path, item
    elif isinstance(item, Padded):
        yield from ((path, item.values), (_join_path(path, "mask"), item.mask))
    elif isinstance(item, list | tuple) and item and all(isinstance(part, str | bytes) for part in item):
        yield path, item
    elif isinstance(item, list | tuple) and item and all(isinstance(part, int | float) for part in item):
        yield path, torch.tensor(item)
    else:
        named = (
            {f.name: getattr(item, f.name) for f in fields(item)} if is_dataclass(item) else fields_of(item)
        )
        for name, part in named.items():
            yield from _leaves(part, _join_path(path, name))


def _find_labels(batch: Any, paths: list[str]) -> str | None:
    """The field with a label's name, or else the only field, or else the second of a tuple."""
    named = (path for name in LABEL_NAMES for path in paths if path.rpartition(".")[2] == name)
    second = [str(name) for name in fields_of(batch)][1:2] if isinstance(batch, list | tuple) else []
    only = paths if len(paths) == 1 or isinstance(batch, Padded) else []
    return next((path for path in (*named, *only, *second) if path in paths), None)


def _shape_and_dtype_problems(tensor: Tensor, shape: Shape | None, dtype: Any) -> Iterator[str]:
    def fits(sizes: Sequence[int], shape: Shape) -> bool:
        return len(sizes) == len(shape) and all(b in (None, a) for a, b in zip(sizes, shape, strict=True))

    if shape is not None and not fits(sizes := tuple(tensor.shape), shape):
        hint = "Resize or reshape the samples."
        if fits(sizes[1:], shape):
            hint = "The expected shape includes the batch: start it with None."
        elif len(sizes) > 2 and fits((sizes[0], sizes[-1], *sizes[1:-1]), shape):
            hint = "Its channels come last: use movedim(-1, 1)."
        yield f"has shape {sizes}, not {tuple(shape)}. {hint}"
    if dtype is not None:
        wanted = dtype if isinstance(dtype, torch.dtype) else torch.from_numpy(np.empty(0, dtype)).dtype
        if tensor.dtype != wanted:
            yield f"is {tensor.dtype}, not {wanted}. Convert it with .to({wanted})."


def _value_problems(
    tensor: Tensor, finite: bool, bounds: Range | None, names: Sequence[str]
) -> Iterator[str]:
    if finite and (tensor.is_floating_point() or tensor.is_complex()):
        values = _comparable(tensor)
        for name, bad in ("NaN", values.isnan()), ("infinity", values.isinf()):
            if bad.any():
                hint = "Look for missing values, a division by zero or an overflow."
                yield f"has {name}{_in_rows(bad, names)}. {hint}"
    if bounds is not None:
        values, (low, high) = _comparable(tensor), bounds
        low, high = -torch.inf if low is None else low, torch.inf if high is None else high
        if (bad := (values < low) | (values > high)).any():
            hint = "Check how it is scaled or normalised."
            yield f"has {_span(values[bad])}, outside [{low}, {high}]{_in_rows(bad, names)}. {hint}"


def _label_problems(tensor: Tensor, count: int, ignored: int | None, names: Sequence[str]) -> Iterator[str]:
    labels = _comparable(tensor)
    if labels.is_floating_point() and labels.ndim > 1 and labels.shape[1] == count:
        if (bad := (labels < 0) | (labels > 1)).any():
            yield f"has {_span(labels[bad])}{_in_rows(bad, names)}. Class probabilities must lie in [0, 1]."
        return
    used = ~labels.isnan() if ignored is None else ~labels.isnan() & (labels != ignored)
    if labels.is_floating_point() and (bad := used & (labels != labels.round())).any():
        yield f"has labels that are not whole numbers{_in_rows(bad, names)}. Give each class a number."
    if (bad := used & ((labels < 0) | (labels >= count))).any():
        hint = "Number the classes from 0, or correct num_classes or ignore_index."
        found = _span(labels[bad]) + _in_rows(bad, names)
        yield f"has {found}, but {count} classes are 0 to {count - 1}. {hint}"


def _comparable(tensor: Tensor) -> Tensor:
    # torch can't compare uint16 or float8, and would wrap -100 to 156 in a comparison with uint8.
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.float() if tensor.element_size() == 1 else tensor
    return tensor.long()


def _span(values: Tensor) -> str:
    low, high = values.min().item(), values.max().item()
    return f"the value {low:.8g}" if low == high else f"values from {low:.8g} to {high:.8g}"


def _in_rows(bad: Tensor, names: Sequence[str]) -> str:
    """Name the first few rows that hold a bad value."""
    if bad.ndim == 0:
        return ""
    rows = bad.reshape(len(bad), -1).any(1).nonzero().flatten().tolist()
    # A collate function may make other rows than there are samples.
    noun, labels = ("sample", [names[row] for row in rows]) if rows[-1] < len(names) else ("row", rows)
    more = f" and {len(rows) - _MAX_ROWS_SHOWN} more" if len(rows) > _MAX_ROWS_SHOWN else ""
    return f" in {noun}{'s' if len(rows) > 1 else ''} {', '.join(map(str, labels[:_MAX_ROWS_SHOWN]))}{more}"


def _join_path(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def _no_such_field(name: str, paths: Iterable[str]) -> str:
    known = [path for path in paths if path]
    listed = f"The fields are {', '.join(known)}." if known else "It is a single value."
    return f"the batch has no field '{name}'. {suggestion(name, known) or listed}"
