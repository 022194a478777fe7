"""torch's default collation, with a short cut for the commonest samples."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate
from torch.utils.data._utils import collate as torch_collate

MOST_TRIED_AS_USUAL = 3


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


def odd_samples(samples: Any, names: Sequence[Any], collate: Callable[[Any], Any]) -> str:
    """For a batch that can't be collated: a sentence on the few samples that don't go with the others."""

    def fit(one: Any, other: Any) -> bool:
        try:
            collate([one, other])
        except Exception:
            return False
        return True

    if not isinstance(samples, list) or len(samples) != len(names):
        return ""
    odd = [place for place, sample in enumerate(samples) if sample is None]
    for usual in () if odd else samples[:MOST_TRIED_AS_USUAL]:
        found = [place for place, sample in enumerate(samples) if not fit(usual, sample)]
        if 0 < 2 * len(found) < len(samples):
            odd = found
            break
    if not odd:
        return ""
    listed = ", ".join(str(names[place]) for place in odd[:8]) + ", ..." * (len(odd) > 8)
    fault = "None" if samples[odd[0]] is None else "unlike the others"
    return f" Samples {listed} are {fault}." if len(odd) > 1 else f" Sample {listed} is {fault}."
