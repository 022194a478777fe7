"""PlatformAgnosticDataLoader, with its datasets, samplers and collate functions. It can be used alone.

A batch goes through `dataloader`, `epochs` (which indices), `workers` (which process), `pool` and `fetch`.

The functions below are the package's only uses of torch's private names, so look here first when a new
version of torch breaks the loader. Each has a test in tests/test_loader/test_torch_internals.py.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.storage import TypedStorage
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map
from torch.utils.data._utils.pin_memory import pin_memory


@contextmanager
def as_worker(worker_id: int, num_workers: int, seed: int, dataset: Any) -> Iterator[None]:
    """Make get_worker_info() describe this worker. torch has no public way to set it."""
    collate_tensors = default_collate_fn_map[Tensor]

    # In a worker, torch stacks into /dev/shm. That may be small, and can change the dtype and strides.
    def collate_as_in_main_process(*samples: Any, **options: Any) -> Any:
        with _worker_info(None):
            return collate_tensors(*samples, **options)

    info = torch_worker.WorkerInfo(id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset)
    with _worker_info(info):
        # This table is torch's documented way to extend default_collate.
        default_collate_fn_map[Tensor] = collate_as_in_main_process
        try:
            yield
        finally:
            default_collate_fn_map[Tensor] = collate_tensors


@contextmanager
def _worker_info(info: Any) -> Iterator[None]:
    before, torch_worker._worker_info = torch_worker._worker_info, info
    try:
        yield
    finally:
        torch_worker._worker_info = before


def default_collate_is_customized() -> bool:
    """Whether someone has changed how default_collate treats tensors or tuples."""
    return default_collate_fn_map[Tensor] is not collate_tensor_fn or tuple in default_collate_fn_map


def pin_batch(batch: Any) -> Any:
    """Pin a batch as DataLoader does. One that can't be pinned, such as on the GPU, is returned as it is."""
    try:
        return pin_memory(batch)
    except RuntimeError as error:
        if "cannot pin" not in str(error):
            raise
        return batch


def unwrap_storage(storage: TypedStorage) -> UntypedStorage:
    """`storage.untyped()`, without its deprecation warning."""
    return storage._untyped_storage


def wrap_storage(storage: UntypedStorage, dtype: torch.dtype) -> TypedStorage:
    """Make a TypedStorage, without its deprecation warning."""
    return TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def cpu_backend_of(group: Any) -> Any:
    """The backend, usually gloo, that a process group uses for CPU tensors."""
    return group._get_backend(torch.device("cpu"))
