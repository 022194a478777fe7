"""Each private name of torch's that the engine uses still does what the engine needs of it."""

import math
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from framework.engine import batch_norm, devices, distributed


@pytest.mark.parametrize(("value", "expected"), [(2.0, 0), (math.inf, 1), (math.nan, 1)])
def test_check_non_finite_and_unscale(value, expected):
    values, flag = torch.tensor([3.0, value]), torch.zeros(())
    devices.check_non_finite_and_unscale([values], flag, torch.ones(()))
    assert flag == expected
    assert values[0] == 3


def test_foreach_operators():
    tensors = [torch.zeros(2)]
    devices.foreach_copy(tensors, [torch.ones(2)])
    devices.foreach_mul(tensors, torch.tensor(3.0))
    assert tensors[0].tolist() == [3, 3]


@pytest.mark.parametrize(("found_inf", "expected"), [(0.0, 0.5), (1.0, 1.0)])
def test_fused_sgd(found_inf, expected):
    weight, flags = torch.ones(1), dict.fromkeys(["nesterov", "maximize", "is_first_step"], False)
    settings = {"lr": 0.5, "momentum": 0.0, "dampening": 0.0, "weight_decay": 0.0}
    devices.fused_sgd([weight], [torch.ones(1)], [], **settings, **flags, found_inf=torch.tensor(found_inf))
    assert weight == expected


def test_print_options():
    with devices.print_options(threshold=sys.maxsize):
        assert "..." not in str(torch.zeros(2000))
    assert "..." in str(torch.zeros(2000))


def test_sparse_values():
    table = nn.Embedding(3, 1, sparse=True)
    table(torch.tensor([0, 0])).sum().backward()
    assert devices.sparse_values(table.weight.grad).tolist() == [[1], [1]]


def test_tensor_version():
    before = devices.tensor_version(tensor := torch.zeros(1))
    assert devices.tensor_version(tensor.add_(1)) > before


def test_a_modules_own_dicts():
    layer = nn.Linear(1, 1)
    layer.register_buffer("cache", None, persistent=False)
    assert devices.parameters_dict(layer)["weight"] is layer.weight
    assert list(devices.non_persistent_buffers(layer)) == ["cache"]
    devices.buffers_dict(layer)["cache"] = torch.ones(1)
    assert devices.buffer_of(layer, "cache") is layer.cache
    assert devices.buffer_of(layer, "other") is None
    assert getattr(layer.state_dict(), devices.STATE_DICT_METADATA) == {"": {"version": 1}}


def test_step_hooks():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    own = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
    for register in *own, register_optimizer_step_pre_hook, register_optimizer_step_post_hook:
        assert not devices.has_step_hooks(optimizer)
        with register(lambda *_: None):
            assert devices.has_step_hooks(optimizer)


def test_cpu_has_bf16():
    assert devices.cpu_has_bf16() == torch.cpu._is_avx512_bf16_supported()


def test_wrap_call():
    devices.wrap_call(model := nn.ReLU(), lambda call: lambda inputs: call(inputs) + 1)
    assert model(torch.tensor(-5.0)) == 1


def test_batch_norms_share_a_base_class():
    assert batch_norm.is_batch_norm(nn.BatchNorm1d(2))
    assert batch_norm.is_batch_norm(nn.SyncBatchNorm(2))
    assert not batch_norm.is_batch_norm(nn.InstanceNorm1d(2))


@pytest.fixture
def _process_group():
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("_process_group")
def test_collectives_are_counted():
    before = distributed.collectives_so_far()
    dist.all_reduce(torch.zeros(1))
    assert distributed.collectives_so_far() > before


@pytest.mark.usefixtures("_process_group")
@pytest.mark.parametrize("has_unused", [False, True])
def test_ddps_reducer(has_unused):
    model = nn.Linear(1, 1)
    if has_unused:
        model.unused = nn.Parameter(torch.zeros(1))
    ddp = nn.parallel.DistributedDataParallel(model)
    distributed._rebuild_buckets(ddp)
    ddp(torch.ones(1)).backward()
    assert distributed._has_reduced(ddp) != has_unused
