"""Pickles the memory of tensors as buffers, where torch would write a copy of it into the pickle."""

import ctypes
import warnings
from pickle import PickleBuffer
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.storage import TypedStorage

Reduced = tuple[Any, ...]


def is_plain(value: Any) -> bool:
    """Whether a tensor is all told by its storage, dtype and strides."""
    if type(value) is not Tensor or not value.is_cpu or value.layout is not torch.strided:
        return False
    special = value.requires_grad or value.is_quantized or value.is_nested or value.is_conj()
    return not (special or value.is_neg() or vars(value))


def reduce_plain(tensor: Tensor) -> Reduced:
    place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return _tensor, (tensor.untyped_storage(), tensor.dtype, *place)


def reduce_typed(storage: TypedStorage) -> Reduced:
    return _typed, (storage._untyped_storage, storage.dtype)


def reduce_storage(storage: UntypedStorage, copied_below: int) -> Reduced:
    if storage.nbytes() < copied_below:
        return _copied, (bytearray(ctypes.string_at(storage.data_ptr(), storage.nbytes())),)
    return _viewed, (PickleBuffer(as_bytes(storage)),)


def as_bytes(storage: UntypedStorage) -> Any:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def _tensor(storage: UntypedStorage, dtype: torch.dtype, *place: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *place)


def _typed(storage: UntypedStorage, dtype: torch.dtype) -> TypedStorage:
    return TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _copied(content: bytearray) -> UntypedStorage:
    if not content:
        return UntypedStorage()
    return torch.frombuffer(content, dtype=torch.uint8).clone().untyped_storage()


def _viewed(buffer: Any) -> UntypedStorage:
    if not memoryview(buffer).readonly:
        return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    # The user has had torch's warning already, on making a tensor from a read-only map.
    with warnings.catch_warnings(action="ignore"):
        return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
