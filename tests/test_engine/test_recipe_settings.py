"""Parameter groups, a schedule of the user's, and the gradient's norm, each against plain PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from framework import train
from support import logged, run, write


def inverse_sqrt(step, total_steps, scale=1.0):
    return scale * (step + 1) ** -0.5


def test_a_run_equals_the_plain_loop():
    torch.manual_seed(0)
    inputs, labels = torch.randn(16, 4), torch.randint(3, (16,))
    ours = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 3))
    body, norm, head = plain = copy.deepcopy(ours)
    groups = [{"params": 2, "lr": 0.3}, {"params": "*2.weight", "args": {"betas": [0.5, 0.9]}}]
    training = {
        "epochs": 5,
        "precision": "fp32",
        "clip_grad_norm": 0.1,
        "optimizer": {"name": "adamw", "lr": 0.1, "weight_decay": 0.5, "no_decay": True, "groups": groups},
        "schedule": {"name": inverse_sqrt, "args": {"scale": 0.5}},
    }
    config = {"training": training, "run": {"device": "cpu", "log_every_steps": 1}}
    summary = train(config, model=ours, data={"train": TensorDataset(inputs, labels)})

    groups = [
        {"params": [body.weight]},
        {"params": [body.bias, *norm.parameters()], "weight_decay": 0},
        {"params": [head.weight], "lr": 0.3, "betas": (0.5, 0.9)},
        {"params": [head.bias], "lr": 0.3, "weight_decay": 0},
    ]
    optimizer, norms = torch.optim.AdamW(groups, 0.1, weight_decay=0.5), []
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: inverse_sqrt(step, 5, 0.5))
    for _ in range(5):
        F.cross_entropy(plain(inputs), labels).backward()
        norms.append(nn.utils.clip_grad_norm_(plain.parameters(), 0.1).item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    assert logged(summary, "train/grad_norm") == pytest.approx(norms, rel=1e-4)


def test_the_norm_is_that_of_the_whole_batch_and_leaves_out_overflows():
    whole, split = (run("training.clip_grad_norm=1", f"training.accumulation_steps={n}") for n in (1, 3))
    assert logged(split, "train/grad_norm") == pytest.approx(logged(whole, "train/grad_norm"), rel=1e-4)
    scaled = run("training.clip_grad_norm=1", "training.precision=fp16")
    assert logged(scaled, "train/grad_norm") == pytest.approx(logged(whole, "train/grad_norm"), rel=0.2)


def test_a_schedule_in_a_file_follows_the_warm_up():
    write("mine.py", "def falling(step, total_steps):\n    return 1 - step / total_steps")
    schedule = "training.schedule={name: 'mine.py:falling', warmup_steps: 2}"
    summary = run(schedule, "training.max_steps=4", "run.log_every_steps=1")
    assert logged(summary, "train/lr") == pytest.approx([0.05, 0.1, 0.05, 0.025])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "training.optimizer.groups=[{params: head, lr: 1}]",
            "groups.0.params has head, which is not in the",
        ),
        ("training.optimizer.groups=[{params: '*', args: {momentun: 1}}]", "Did you mean momentum"),
        ("training.schedule.name=mine.py:nothing", "returned None for step 0"),
        ("training.schedule.name=mine.py:one", "does not fit one"),
        ("training.schedule={name: 'mine.py:nothing', final_factor: 0.1}", "final_factor has no effect"),
    ],
)
def test_a_wrong_setting_is_named(override, message):
    write("mine.py", "def nothing(step, total_steps): pass\ndef one(step): return 1")
    with pytest.raises(ValueError, match=message):
        run(override)
