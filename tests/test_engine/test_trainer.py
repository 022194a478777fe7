"""The loop against the same loop in plain torch, and each of its options."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

from framework import make_loader
from framework.config.schema import ScheduleConfig
from framework.engine import devices
from framework.engine.model_state import weights_sha256
from framework.engine.optim import Muon, orthogonalize
from framework.engine.schedules import RunLength, build_schedule
from framework.host.errors import RunError
from framework.host.system import has_compiler, os_name
from support import (
    callback,
    checkpoint,
    config_of,
    logged,
    own,
    run,
)

STEPS = 26
OPTIMIZERS = [
    name for name, kind in vars(torch.optim).items() if isinstance(kind, type) and name != "Optimizer"
]


@pytest.fixture
def one_thread():
    with devices.torch_settings(1, deterministic=False, fixed_shapes=False):
        yield


def plain_torch(make_optimizer, make_schedule=None, smoothing=0.0, clip=None, dtype=None):
    """The model after each step, each step's loss, and the test loss."""
    train, test = (make_loader(config_of(), split) for split in ("train", "test"))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = make_optimizer(model.parameters())
    schedule = make_schedule and make_schedule(optimizer)
    models, losses = [], []
    for _ in range(2):
        for inputs, labels in train:
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = F.cross_entropy(model(inputs).float(), labels, label_smoothing=smoothing)
            optimizer.zero_grad()
            loss.backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            if schedule:
                schedule.step()
            models.append(copy.deepcopy(model.state_dict()))
            losses.append(loss.item())
    inputs, labels = (torch.cat(part) for part in zip(*test, strict=True))
    return models, losses, F.cross_entropy(model(inputs), labels).item()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(("precision", "dtype"), [("fp32", None), ("bf16", torch.bfloat16)])
def test_the_loop_equals_plain_torch_bit_for_bit(precision, dtype):
    models, losses, _ = plain_torch(sgd, dtype=dtype)
    summary = run("run.log_every_steps=1", f"training.precision={precision}")
    assert logged(summary, "train/loss") == pytest.approx(losses, abs=1e-12)
    assert summary["steps"] == STEPS
    assert summary["weights_sha256"] == weights_sha256(models[-1])


@pytest.mark.parametrize("accumulation", [1, 3])
def test_with_every_option_it_equals_plain_torch_step_for_step(accumulation):
    _, losses, test_loss = plain_torch(
        lambda parameters: torch.optim.SGD(parameters, 0.2, momentum=0.9, weight_decay=1e-3, nesterov=True),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, STEPS),
        smoothing=0.1,
        clip=0.5,
    )
    summary = run(
        "training.optimizer={name: SGD, lr: 0.2, momentum: 0.9, weight_decay: 1e-3, args: {nesterov: true}}",
        "training.schedule.name=cosine",
        "task.args.label_smoothing=0.1",
        "training.clip_grad_norm=0.5",
        f"training.accumulation_steps={accumulation}",
        "run.log_every_steps=1",
    )
    assert logged(summary, "train/loss") == pytest.approx(losses, abs=1e-5)
    assert summary["metrics"]["test/loss"] == pytest.approx(test_loss, abs=1e-5)


def test_fp16_clips_the_unscaled_gradient():
    full, half = (run("training.clip_grad_norm=0.3", f"training.precision={p}") for p in ("fp32", "fp16"))
    assert checkpoint(half)["scaler"]["scale"] >= 1024
    assert half["weights_sha256"] != full["weights_sha256"]
    assert half["metrics"]["test/loss"] == pytest.approx(full["metrics"]["test/loss"], abs=5e-3)


@pytest.mark.parametrize(("native", "choice"), [(True, "bf16"), (False, "fp32")])
def test_auto_takes_bf16_only_where_it_is_native_and_records_it(monkeypatch, native, choice):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    summary = run("training.precision=auto", "training.max_steps=1")
    assert f"precision: {choice}\n" in Path(summary["run_dir"], "config.yaml").read_text()


@pytest.mark.parametrize("name", sorted({*OPTIMIZERS, "Muon"} - {"SparseAdam"}))
def test_every_optimiser_lowers_the_loss(name):
    extra = ", args: {max_iter: 3}, lr: 0.2" if name == "LBFGS" else ""
    losses = logged(run(f"training.optimizer={{name: {name.lower()}{extra}}}"), "val/loss")
    assert losses[1] < losses[0]


def test_orthogonalising_keeps_the_directions_and_evens_their_sizes():
    matrix = torch.randn(40, 16, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, 1, 16)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalize(matrix, steps=5) @ right.T
    assert torch.allclose(core, core.diag().diag(), atol=1e-4)
    assert 0.6 < core.diag().min() <= core.diag().max() < 1.25


@pytest.mark.parametrize("shape", [(24, 216), (216, 24), (24, 30), (1, 9)])
@pytest.mark.parametrize("steps", [1, 2, 3, 4, 5, 10])
def test_orthogonalising_applies_the_quintic_to_each_singular_value(shape, steps):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    left, _, right = torch.linalg.svd(noise, full_matrices=False)
    sizes = torch.logspace(0, -3, min(shape), dtype=torch.float64)
    found = orthogonalize((left * sizes @ right).float(), steps)
    sizes /= sizes.norm()
    for _ in range(steps):
        sizes = 3.4445 * sizes - 4.7750 * sizes**3 + 2.0315 * sizes**5
    expected = left * sizes @ right
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_orthogonalising_ignores_autocast():
    matrix = torch.randn(24, 216, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.bfloat16):
        found = orthogonalize(matrix, steps=10)
    assert torch.equal(found, orthogonalize(matrix, steps=10))


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has had a Muon since 2.9")
def test_muon_moves_a_filter_as_torchs_moves_its_matrix():
    torch.manual_seed(0)
    filters, matrix = torch.zeros(8, 4, 3, 3, requires_grad=True), torch.zeros(8, 36, requires_grad=True)
    ours, theirs = Muon([filters], lr=0.1), torch.optim.Muon([matrix], lr=0.1, weight_decay=0)
    for _ in range(4):
        filters.grad = torch.randn_like(filters)
        matrix.grad = filters.grad.flatten(1).clone()
        ours.step()
        theirs.step()
    # torch's works in bf16.
    assert (filters.flatten(1) - matrix).norm() < 0.05 * matrix.norm()


@pytest.mark.parametrize(
    ("settings", "theirs"),
    [
        ({"name": "cosine", "final_factor": 0.1}, lambda o: lr_scheduler.CosineAnnealingLR(o, 40, 0.1)),
        ({"name": "linear"}, lambda o: lr_scheduler.LinearLR(o, 1, 0, 40)),
        ({"name": "step"}, lambda o: lr_scheduler.MultiStepLR(o, [20, 30])),
        (
            {"name": "step", "milestones": [1, 2.5], "gamma": 0.5},
            lambda o: lr_scheduler.MultiStepLR(o, [10, 25], 0.5),
        ),
        ({"name": "one_cycle"}, lambda o: lr_scheduler.OneCycleLR(o, 1, 40, cycle_momentum=False)),
        ({"warmup_epochs": 0.5}, lambda o: lr_scheduler.LinearLR(o, 1 / 5, 1, 4)),
    ],
)
def test_schedules_equal_torchs(settings, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    ours, schedule = build_schedule(ScheduleConfig(**settings), RunLength(40, 10)), theirs(optimizer)
    for step in range(39):
        assert ours(step) == pytest.approx(schedule.get_last_lr()[0], abs=1e-5)
        optimizer.step()
        schedule.step()


def test_max_steps_ends_the_run_and_spans_the_schedule():
    schedule = "training.schedule={name: linear, warmup_steps: 2}"
    summary = run("training.max_steps=6", schedule, "run.log_every_steps=1")
    assert logged(summary, "train/lr") == pytest.approx([0.05, 0.1, 0.1, 0.075, 0.05, 0.025])
    assert run("training.max_steps=30", "training.epochs=null")["epochs"] == 3


@pytest.mark.parametrize("name", ["uniform", "ema"])
def test_the_average_is_what_is_kept(name):
    models, _, _ = plain_torch(sgd)
    weights = [model["1.weight"] for model in models[STEPS // 2 :]]
    expected = torch.stack(weights).mean(0) if name == "uniform" else weights[0]
    for later in weights[1:] if name == "ema" else []:
        expected = 0.1 * expected + 0.9 * later
    summary = run(
        f"training.averaging={{name: {name}, start: 0.5}}",
        *["training.averaging.decay=0.1"] * (name == "ema"),
    )
    saved = checkpoint(summary)
    assert torch.allclose(saved["model"]["1.weight"], expected, atol=1e-6)
    assert torch.allclose(saved["averaging"]["live_model"]["1.weight"], weights[-1], atol=1e-6)
    assert weights_sha256(saved["model"]) == summary["weights_sha256"]


def spoil(step, value):
    return callback("Spoil", step=step, value=value)


def test_early_stopping_ends_with_the_best_weights():
    summary = run("training.epochs=20", "training.early_stopping.patience=2", spoil(STEPS + 1, 0))
    assert summary["epochs"] == 4
    assert summary["monitor"]["step"] == STEPS
    assert summary["final_checkpoint"] == "best"
    assert summary["weights_sha256"] == weights_sha256(checkpoint(summary, "best")["model"])
    assert summary["metrics"] == run()["metrics"]
    assert checkpoint(summary)["step"] == 2 * STEPS


def test_weights_that_are_not_finite_never_replace_a_checkpoint():
    with pytest.raises(RunError, match="not finite after step 20"):
        run(spoil(20, "nan"), "run.dir=out")
    saved = checkpoint({"run_dir": "out"})
    assert saved["step"] == 13
    assert math.isfinite(saved["model"]["1.weight"].sum())


def test_workers_change_no_weight():
    here = f"training.platform_settings.{os_name()}"
    chosen = (
        f"data.source={own('noisy')}",
        f"model={{name: '{own('Net')}', args: {{dropout: 0.5, norm: true}}}}",
    )
    alone, helped = (run(*chosen, "training.batch_size=8", f"{here}.num_workers={n}") for n in (0, 2))
    assert alone["weights_sha256"] == helped["weights_sha256"]
    assert alone["metrics"] == helped["metrics"]


@pytest.mark.skipif(not has_compiler(), reason="torch.compile needs a C++ compiler")
@pytest.mark.full_after_first
@pytest.mark.parametrize("backend", ["aot_eager", None])
def test_a_compiled_model_trains_alike_and_keeps_its_names(backend):
    """The first case traces, but generates no code, which takes half a minute."""
    torch.compiler.reset()
    short = "training.max_steps=3", "data.val_fraction=0", "training.batch_size=360"
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with torch.compiler.set_stance(force_backend=backend):
        eager, compiled = run(*short), run(*short, "run.compile=true")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert compiled["metrics"]["test/loss"] == pytest.approx(eager["metrics"]["test/loss"], abs=1e-5)
    assert checkpoint(compiled)["model"].keys() == checkpoint(eager)["model"].keys()


def test_with_no_compiler_it_says_so_and_trains(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert run("run.compile=true")["status"] == "finished"
    assert "needs a C++ compiler" in caplog.text
