"""torch's default collation, with a short cut for the commonest samples."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate
from torch.utils.data._utils import collate as torch_collate


def quickest(collate: Any) -> Any:
    """`collate`, or a function that gives the same sooner. On cheap batches, that pays for the seeding."""
    registered = torch_collate.default_collate_fn_map
    untouched = registered[Tensor] is torch_collate.collate_tensor_fn and tuple not in registered
    return _collate_tuples if collate is default_collate and untouched else collate


def _collate_tuples(samples: Any) -> Any:
    if type(samples[0]) is tuple:
        try:
            return [_column(column) for column in zip(*samples, strict=True)]
        except Exception:
            pass  # torch words the error
    return default_collate(samples)


def _column(values: tuple[Any, ...]) -> Any:
    first = values[0]
    if type(first) is Tensor and first.layout is torch.strided and not first.is_nested:
        return torch.stack(values)
    return default_collate(values)  # type: ignore[arg-type]
