"""The private names of torch's that the loader uses. After an upgrade of torch, these fail first."""

import inspect
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from framework.loader import (
    as_worker,
    cpu_backend_of,
    default_collate_is_customized,
    pin_batch,
    unwrap_storage,
    wrap_storage,
)
from loading import load


def test_get_worker_info_describes_the_worker():
    dataset = [0]
    with as_worker(1, 3, 7, dataset):
        info = get_worker_info()
    assert info.id == 1
    assert info.num_workers == 3
    assert info.seed == 7
    assert info.dataset is dataset
    assert get_worker_info() is None


def test_default_collate_stays_out_of_shared_memory_in_a_worker():
    with as_worker(0, 1, 0, None):
        assert not default_collate([torch.ones(2)]).is_shared()
    assert not default_collate_is_customized()


@pytest.mark.parametrize("kind", [tuple, torch.Tensor])
def test_a_customized_default_collate_is_noticed(kind, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda *_, **__: "custom")
    assert default_collate_is_customized()
    assert "custom" in str(list(load([(torch.ones(1),)], workers=0, collate_fn=None)))


class Pinnable:
    def __init__(self, error=None):
        self.error = error

    def pin_memory(self):
        if self.error:
            raise RuntimeError(self.error)
        return "pinned"


def test_pinning_reaches_nested_values_and_skips_what_cannot_be_pinned():
    assert pin_batch({"x": [Pinnable()]}) == {"x": ["pinned"]}
    on_gpu = Pinnable("cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors can be pinned")
    assert pin_batch(on_gpu) is on_gpu
    with pytest.raises(RuntimeError, match="out of memory"):
        pin_batch(Pinnable("out of memory"))


def test_typed_storages_are_made_and_opened_with_no_warning():
    storage = torch.ones(2).untyped_storage()
    with warnings.catch_warnings(action="error"):
        assert unwrap_storage(wrap_storage(storage, torch.float32)) is storage


def test_a_group_can_be_asked_for_its_cpu_backend():
    group = dist.ProcessGroup(dist.FileStore("store", 1), 0, 1)
    # This one has none. An AttributeError would mean that the method has gone.
    with pytest.raises(RuntimeError, match=r"(?i)backend"):
        cpu_backend_of(group)


def test_torch_still_makes_its_iterator_in_the_method_that_the_loader_overrides():
    assert "self._get_iterator()" in inspect.getsource(DataLoader.__iter__)
