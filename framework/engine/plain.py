"""State as tensors and plain values alone, which `torch.load(weights_only=True)` opens anywhere."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from framework.engine.sharding import is_sharded, whole
from framework.host.errors import InputError


def as_plain(value: Any, where: str, copies: dict[Any, tuple[Tensor, Tensor]] | None = None) -> Any:
    """A copy of `value`, with whole tensors on the CPU and built-in containers. Ranks call it together."""
    copies = {} if copies is None else copies
    if isinstance(value, Tensor):
        return _copy(value, copies)
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype, torch.device):
        return value
    if isinstance(value, Mapping):
        plain = {as_plain(k, where): as_plain(item, f"{where}[{k!r}]", copies) for k, item in value.items()}
        # A module's state_dict carries its layers' versions here, and some refuse to load without them.
        if hasattr(value, "_metadata"):
            plain = OrderedDict(plain)
            vars(plain)["_metadata"] = as_plain(value._metadata, where)
        return plain
    if isinstance(value, list | tuple):
        items = [as_plain(item, f"{where}[{index}]", copies) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    cure = "Have state_dict() return tensors, numbers, text, lists and dicts."
    raise InputError(f"{where} is a {type(value).__name__}, which a checkpoint can't hold. {cure}")


def _copy(tensor: Tensor, copies: dict[Any, tuple[Tensor, Tensor]]) -> Tensor:
    if is_sharded(tensor) or tensor.layout is not torch.strided:
        return whole(tensor.detach()).to("cpu", copy=True)
    # Tied weights are stored once. The original is kept, so that no other tensor can take its address.
    place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    if place not in copies:
        copies[place] = tensor, tensor.detach().to("cpu", copy=True)
    return copies[place][1]


def leaves(plain: Any) -> Iterator[Any]:
    if isinstance(plain, dict | list | tuple):
        for part in plain.items() if isinstance(plain, dict) else plain:
            yield from leaves(part)
    else:
        yield plain


def digest(plain: Any) -> int:
    """To tell whether ranks hold the same, without sending it."""
    running = xxhash.xxh3_64()
    for leaf in leaves(plain):
        running.update(_bytes(leaf) if isinstance(leaf, Tensor) else f"{leaf!r},".encode())
    return running.intdigest()


def weights_sha256(weights: Mapping[str, Any]) -> str:
    """A digest of each tensor's name, type, shape and bytes, in the order of the names."""
    running = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        if isinstance(tensor, Tensor):
            running.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
            running.update(_bytes(whole(tensor)))
    return running.hexdigest()


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy().data
