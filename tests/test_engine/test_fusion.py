"""Fused optimisers, and steps whose fate the host learns late. A GPU runs the same code."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from framework.data.batching import MicroBatchInfo
from framework.engine.distributed import Ranks
from framework.engine.evaluator import RunningMeans, values_to_log
from framework.engine.optim import Muon, ready_to_fuse, step_fused
from framework.engine.precision import choose_layout
from framework.engine.update import NonFiniteFlag
from support import HALT, assert_same_run, checkpoint, config_of, overflowing, own, run

DEVICES = ["cpu", *["cuda:0"] * torch.cuda.is_available()]
OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, weight_decay=0.01, nesterov=True),
    "bare sgd": lambda weights: torch.optim.SGD(weights, 0.1, maximize=True),
    "adam": lambda weights: torch.optim.Adam(weights, 0.1, amsgrad=True),
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.1),
    "muon": lambda weights: Muon(weights, 0.1, weight_decay=0.1, fixed_norm=True),
}
POISONED = *overflowing(7, 30), "model.args.norm=true"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fused_steps_are_torchs_own_with_the_bad_ones_left_out(name, device):
    torch.manual_seed(0)
    ranks = Ranks(torch.device(device))
    weights = [torch.randn(5, 3, 2, 2, device=device).contiguous(memory_format=torch.channels_last)] * 2
    ours, theirs = ([nn.Parameter(one.clone()) for one in weights] for _ in range(2))
    fused, plain = OPTIMIZERS[name](ours), OPTIMIZERS[name](theirs)
    flag = NonFiniteFlag(ranks)
    for step, is_bad in enumerate([True, False, False, True, False, True, False, False]):
        # The second weight is unfrozen in a step that goes wrong.
        for one, other in list(zip(ours, theirs, strict=True))[: 1 + (step >= 3)]:
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
            one.grad[4, 2, 1, 1] += torch.nan if is_bad else 0
        if step == 4:
            # As from a checkpoint of a run with another layout.
            for state in fused.state.values():
                state.update({key: value.contiguous() for key, value in state.items()})
        step_fused(fused, flag.check(ready_to_fuse([fused], ranks.device), []))
        assert flag.read() == is_bad
        if not is_bad:
            plain.step()
        torch.testing.assert_close(ours, theirs)
    assert fused.state_dict()["param_groups"] == plain.state_dict()["param_groups"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_gradient_gets_the_strides_of_its_weight_on_axes_of_one(device):
    weight = nn.Parameter(torch.zeros(2, 3, 1, 1, device=device))
    weight.grad = torch.arange(6.0, device=device).as_strided(weight.shape, (3, 1, 3, 3))
    optimizer = torch.optim.SGD([weight], 1.0, momentum=0.5)
    (gradient,) = ready_to_fuse([optimizer], weight.device)
    assert gradient.stride() == weight.grad.stride() == weight.stride()
    step_fused(optimizer, torch.zeros((), device=device))
    assert weight.flatten().tolist() == [0, -1, -2, -3, -4, -5]


def test_an_optimisers_hooks_see_only_the_good_steps():
    seen = []
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: seen.append(optimizer.param_groups[0]["params"][0].grad.isfinite().all())
    ):
        summary = run(*POISONED)
    assert summary["skipped_steps"] > 0
    assert seen == [True] * (summary["steps"] - summary["skipped_steps"])


@pytest.mark.parametrize("device", DEVICES)
def test_the_alarm_takes_a_loss_from_the_cpu(device):
    flag = NonFiniteFlag(Ranks(torch.device(device)))
    for loss in 1.0, torch.nan:
        flag.check([torch.ones(2, device=device)], [torch.tensor(loss)])
        assert flag.read() == (loss != 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_alarm_tells_large_numbers_from_infinite_ones(dtype, device):
    flag, was_set = NonFiniteFlag(Ranks(torch.device(device))), []
    for value in 3e38, -torch.inf, 0.0, torch.nan:
        values = torch.tensor([value, value], dtype=dtype, device=device)
        for others in [values], [values[:1].expand(3)], [torch.ones(2, device=device).long(), values[0]]:
            flag.check([], others)
            was_set.append(flag.read())
    assert was_set == ([False] * 3 + [True] * 3) * 2


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (nn.Embedding(3, 2, sparse=True), {}),
        (nn.Embedding(3, 2).double(), {}),
        (nn.Embedding(3, 2), {"foreach": False}),
        (nn.Embedding(3, 2), {"fused": False}),
        (nn.Embedding(3, 2), {"momentum": 0.5, "nesterov": 1}),
        (nn.Embedding(3, 2), {"momentum": 0.5, "dampening": 0.5}),
    ],
)
def test_what_the_kernels_cannot_take_or_the_user_rules_out_is_not_fused(layer, options):
    layer = copy.deepcopy(layer)
    layer(torch.tensor([1])).sum().backward()
    assert ready_to_fuse([torch.optim.SGD(layer.parameters(), **options)], torch.device("cpu")) is None


@pytest.mark.parametrize("optimizer", ["{name: adamw}", "{name: muon}"])
def test_it_changes_nothing_when_a_bad_step_is_found_out(optimizer, caplog):
    chosen = *POISONED, f"training.optimizer={optimizer}", "training.averaging={}", "run.log_every_steps=4"
    late = run(*chosen)
    warnings = list(caplog.messages)
    caplog.clear()
    # A callback that sees each step must find it settled.
    at_once = run(*chosen, HALT)
    assert_same_run(late, at_once)
    assert late["skipped_steps"] > 2
    assert "not finite for sample 7" in caplog.text
    assert warnings == caplog.messages


def test_a_fused_run_ends_as_an_unfused_one():
    chosen = *POISONED, "training.optimizer.momentum=0.9", "training.clip_grad_norm=1"
    fused, plain = run(*chosen), run(*chosen, "training.optimizer.args.fused=false")
    torch.testing.assert_close(checkpoint(fused)["model"], checkpoint(plain)["model"])


def test_channels_last_changes_only_rounding_and_no_stored_weight():
    chosen = "model={name: resnet18}", "training={max_steps: 1, batch_size: 8}", "data.limit=20"
    first, last = (run(*chosen, f"run.channels_last={one}") for one in ("false", "true"))
    assert last["metrics"]["train/loss"] == pytest.approx(first["metrics"]["train/loss"], abs=1e-4)
    assert all(one.is_contiguous() for one in checkpoint(last)["model"].values())


@pytest.mark.parametrize(
    ("settings", "capability", "is_chosen"),
    [
        (["model={name: resnet18}"], "AVX2", True),
        (["model={name: resnet18}"], "DEFAULT", False),
        (["model={name: resnet18}", "run.channels_last=false"], "AVX2", False),
        (["model={name: resnet18}", "task.name=torch.nn:Identity"], "AVX2", False),
        (["model={name: 'torchvision.models:resnet18'}"], "AVX2", False),
    ],
)
def test_a_cpu_takes_channels_last_for_a_built_in_model_and_task(
    monkeypatch, settings, capability, is_chosen
):
    from torchvision.models.resnet import BasicBlock

    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    choose_layout(model := BasicBlock(3, 3), config_of(*settings), torch.device("cpu"))
    assert model(torch.ones(2, 3, 4, 4)).is_contiguous(memory_format=torch.channels_last) == is_chosen


def test_channels_last_reaches_a_users_model_only_when_asked_for():
    layouts = []
    hook = nn.modules.module.register_module_forward_hook(
        lambda _, inputs, __: layouts.append(inputs[0].stride(1)) if inputs[0].ndim == 4 else None
    )
    chosen = f"data.source={own('pictures')}", f"model.name={own('small_cnn')}", "training.max_steps=1"
    with hook:
        for setting, stride in ("auto", 16), ("true", 1):
            run(*chosen, f"run.channels_last={setting}")
            assert set(layouts) == {stride}
            layouts.clear()


def test_a_tally_sums_alike_whenever_it_is_read():
    torch.manual_seed(0)
    results = [({"loss": torch.randn(()), "each": torch.randn(n, 300) * 1e6}, n) for n in (4, 4, 4, 3, 4)]
    at_the_end, after_each = RunningMeans(), RunningMeans()
    for result, samples in results:
        at_the_end.extend(values_to_log(result, MicroBatchInfo(samples, samples, True)))
        after_each.add(result, MicroBatchInfo(samples, samples, True))
    assert at_the_end.state_dict() == after_each.state_dict()
    expected = torch.cat([result["each"] for result, _ in results]).double().mean().item()
    assert at_the_end.means(Ranks(torch.device("cpu")), "a")["a/each"] == pytest.approx(expected)
