"""The built-in tasks: what they learn, and that their figures are right."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from framework import make_loader
from framework.config.schema import ModelConfig, TaskConfig
from framework.data.batching import MicroBatch, MicroBatchInfo
from framework.data.dataset import Examples
from framework.engine.distributed import Ranks
from framework.engine.evaluator import Evaluator
from framework.engine.precision import MixedPrecision
from framework.host.errors import InputError
from framework.models.build import build_model
from framework.report.console import score_table
from framework.tasks.base import build_task
from jobs_support import of
from support import (
    HALT,
    assert_same_run,
    checkpoint,
    config_of,
    halt,
    halted,
    read_json,
    read_lines,
    run,
)

CPU = torch.device("cpu")
ADAM = "training.optimizer={name: adam, lr: 0.02}"


def scored(task, outputs, labels, classes=(), size=7, **args):
    """The model is the identity, so that the inputs are its answers."""
    task = build_task(TaskConfig(name=task, args=args), CPU, classes)
    evaluator = Evaluator(task, MixedPrecision("fp32", CPU), Ranks(CPU), seed=0, fsdp=None)
    batches = zip(outputs.split(size), labels.split(size), strict=True)
    parts = [MicroBatch(batch, MicroBatchInfo(len(batch[1]), len(batch[1]), True)) for batch in batches]
    metrics, details = evaluator.score(nn.Identity(), "val", parts), evaluator.details["val"]
    assert json.loads(json.dumps(details, allow_nan=False)) == details
    return metrics, details


def plain(figures):
    return {name: float(value) for name, value in figures.items()}


def answering(numbers, classes):
    return nn.functional.one_hot(torch.tensor(numbers), classes).float()


def test_classification_has_figures_by_name_and_says_how_many_classes_are_averaged():
    labels, names = torch.tensor([0, 0, 0, 1, 1, 2, -100]), ["cat", "dog", "eel", "fox"]
    metrics, details = scored("classification", answering([0, 0, 1, 1, 0, 1, 3], 4), labels, names, size=4)
    assert metrics["val/count"] == 6
    assert ["auc", "0.556"] in [line.split() for line in score_table(details)]
    assert score_table(details)[-1].endswith("means over the classes, of which 3 of 4 occur.")
    assert details["confusion"] == {
        "cat": {"cat": 2, "dog": 1},
        "dog": {"cat": 1, "dog": 1},
        "eel": {"dog": 1},
    }
    assert details["classes"] == {
        "cat": {"precision": 2 / 3, "recall": 2 / 3, "f1": 2 / 3, "count": 3},
        "dog": {"precision": 1 / 3, "recall": 1 / 2, "f1": 0.4, "count": 2},
        "eel": {"precision": None, "recall": 0, "f1": 0, "count": 1},
        "fox": {"precision": None, "recall": None, "f1": None, "count": 0},
    }
    assert details["mean"] == pytest.approx({"precision": 1 / 3, "recall": 7 / 18, "f1": 16 / 45})
    assert score_table(details)[:3] == [
        "class  precision  recall     f1  count    taken for:  cat  dog  eel  fox",
        "cat        0.667   0.667  0.667      3                  2    1    .    .",
        "dog        0.333   0.500  0.400      2                  1    1    .    .",
    ]


def test_many_classes_stay_small_and_odd_names_stay_apart_and_on_their_line():
    names = ["crane", "crane", "a\n\x1b[2Jb", *map("c{}".format, range(3, 2000))]
    _, details = scored(
        "classification", answering([1, 1, 3, *range(3, 2000)], 2000), torch.arange(2000), names, 500
    )
    assert details["confusion"]["crane (0)"] == {"crane (1)": 1}
    assert len(json.dumps(details)) < 200_000
    lines = score_table(details)
    assert lines.index("") == 8
    assert all(map(str.isprintable, lines))
    assert lines[7] == r"Commonest mistakes: crane (0) taken for crane (1) (1); a\n\x1b[2Jb taken for c3 (1)."


def test_multilabel_and_regression_agree_with_torchmetrics():
    theirs = pytest.importorskip("torchmetrics.functional")
    outputs, noise = torch.randn(2, 50, 3, generator=torch.Generator().manual_seed(0))
    labels = outputs + noise > 0.5
    metrics, _ = scored("multilabel", outputs, labels, threshold=0.6)
    given = {"preds": outputs, "target": labels, "task": "multilabel", "num_labels": 3, "threshold": 0.6}
    expected = {
        "f1": theirs.f1_score(**given, average="macro"),
        "micro_f1": theirs.f1_score(**given, average="micro"),
        "precision": theirs.precision(**given, average="macro"),
        "recall": theirs.recall(**given, average="macro"),
        "accuracy": theirs.exact_match(**given),
    }
    assert {name: metrics[f"val/{name}"] for name in expected} == pytest.approx(plain(expected))
    # Large, and varying little.
    outputs, targets = 1e7 + 100 * outputs, 1e7 + 100 * (outputs + noise)
    metrics, _ = scored("regression", outputs, targets)
    small = outputs - 1e7, targets - 1e7
    expected = {
        "mae": theirs.mean_absolute_error(*small),
        "rmse": theirs.mean_squared_error(*small, squared=False, num_outputs=3).mean(),
        "r2": theirs.r2_score(*small),
    }
    assert {name: metrics[f"val/{name}"] for name in expected} == pytest.approx(plain(expected), rel=1e-5)


def test_a_column_of_outputs_meets_a_row_of_targets_and_a_constant_target_has_no_r2():
    metrics, details = scored("regression", torch.tensor([[1.0], [5.0]]), torch.tensor([2, 2]), loss="mae")
    assert metrics["val/loss"] == 2
    assert details["classes"]["0"] == {"mae": 2, "rmse": 5**0.5, "r2": None, "count": 2}


@pytest.mark.parametrize(
    ("task", "outputs", "labels", "words"),
    [
        ("multilabel", (4, 3), torch.tensor([0, 1, 2, 0]), "a row with 0 or 1 for every label"),
        ("multilabel", (4, 1), torch.tensor([0, 1, 2, 0]), "the labels run from 0 to 2"),
        (
            "regression",
            (4, 3),
            torch.zeros(4, 2),
            r"gave \[4, 3\] for torch.float32 labels of shape \[4, 2\]",
        ),
        ("classification", (4, 2), torch.ones(4, 2), "or take multilabel, regression"),
    ],
)
def test_labels_of_another_task_are_refused(task, outputs, labels, words):
    with pytest.raises(InputError, match=words):
        scored(task, torch.zeros(outputs), labels)


def test_house_prices_are_learnt_with_the_default_optimiser_and_come_out_in_real_units():
    summary = run(*of("regression", "houses"), "training.epochs=8")
    assert summary["metrics"]["test/r2"] > 0.98
    assert 100 < summary["metrics"]["test/mae"] < 9000
    assert summary["metrics"]["test/loss"] < 0.02
    assert summary["monitor"]["name"] == "val/loss"
    shapes = Examples({"train": [(torch.zeros(4), 0.0)]}, None, 0)
    model = build_model(ModelConfig(name="mlp", args={"hidden": [32]}), shapes, "regression", fresh=False)
    model.load_state_dict(checkpoint(summary)["model"])
    inputs, prices = next(iter(make_loader(config_of(*of("regression", "houses")), "test")))
    with torch.autocast("cpu", torch.float16):
        answers = model(inputs)
    assert answers.dtype == torch.float32
    assert (answers[:, 0] - prices).abs().mean() < 9000


def test_targets_of_other_units_are_learnt_alike_under_averaging_and_a_resume(caplog):
    settings = *of("regression", "prices_and_rates"), ADAM, "training.epochs=6", "training.averaging={}"
    halt()
    whole = run(HALT, *settings)
    targets = read_json(Path(whole["run_dir"], "scores.json"))["test"]["classes"]
    assert {name: one["r2"] > 0.95 for name, one in targets.items()} == {"price": True, "rate": True}
    halted("step 8 crash", *settings)
    assert_same_run(run(HALT, "run.dir=out", *settings), whole)
    run(*settings, "training.max_steps=1", "model.weights=out/checkpoints/last.pt")
    assert "left out" not in caplog.text


def test_a_users_own_model_is_not_scaled_and_is_told_so(caplog):
    model = "model={name: 'torch.nn:Linear', args: {in_features: 4, out_features: 1}}"
    summary = run(*of("regression", "houses"), model, ADAM, "training.max_steps=1")
    assert list(checkpoint(summary)["model"]) == ["weight", "bias"]
    assert "your model is not scaled to them" in caplog.text


def test_multilabel_learns_and_ends_with_its_figures_and_the_next_step(capsys):
    summary = run(*of("multilabel", "tags"), ADAM, "training.epochs=8", "run.dir=my run")
    assert summary["monitor"]["name"] == "val/f1"
    assert summary["metrics"]["test/f1"] > 0.9
    lines = capsys.readouterr().out.splitlines()
    # Beside other tests, advice on contention may take the verdict's place.
    starts = " ".join(line.split()[0] for line in lines[-19:-1] if line).replace("Advice", "Verdict")
    overall = "metric accuracy f1 micro_f1 precision recall"
    assert starts == f"label red round ripe mean {overall} Test Best Scored Finished Verdict Report"
    assert lines[-1] == 'Next: `crosstrain predict "my run" FILES`, or `crosstrain export "my run"`.'
    with pytest.raises(InputError, match="Did you mean val/micro_f1"):
        run(*of("multilabel", "tags"), "training.monitor=val/microf1")


@pytest.mark.windows
def test_a_run_that_is_resumed_at_its_very_end_has_the_same_figures():
    halt()
    whole = run(HALT)
    halted("epoch_end 26 SIGINT")
    assert not Path("out/scores.json").exists()
    assert_same_run(run(HALT, "run.dir=out"), whole)
    scores = read_json("out/scores.json")
    assert scores == read_json(Path(whole["run_dir"], "scores.json"))
    assert list(scores) == ["format", "test", "val"]
    assert not any("recall" in name for line in read_lines("out/metrics.jsonl") for name in line)
    # They are not those of the weights that come next.
    halted("step 28 SIGINT", "training.epochs=3")
    assert not Path("out/scores.json").exists()


def test_the_figures_are_those_of_the_best_weights_where_these_are_restored():
    summary = run("training.early_stopping={}", "training.monitor_mode=min", "run.dir=out")
    assert summary["monitor"]["step"] < summary["steps"]
    for split, details in list(read_json("out/scores.json").items())[1:]:
        right = sum(row.get(name, 0) for name, row in details["confusion"].items())
        metrics = summary["metrics"]
        assert right / metrics[f"{split}/count"] == pytest.approx(metrics[f"{split}/accuracy"])


def test_mixup_trains_both_kinds_of_classifier():
    inputs = torch.rand(200, 8, 8, generator=torch.Generator().manual_seed(0)).mul(255).byte()
    np.savez("tags.npz", x=inputs.numpy(), y=(inputs[:, 0, :2] > 127).float().numpy())
    for chosen in (
        ["task.name=classification"],
        ["task.name=multilabel", "data.source=arrays", "data.root=tags.npz"],
    ):
        plain, mixed = (run(*chosen, "training.max_steps=2", f"data.augment.mixup={n}") for n in (0, 1))
        assert mixed["skipped_steps"] == 0
        assert list(mixed["metrics"]) == list(plain["metrics"])
        assert mixed["metrics"]["train/loss"] != plain["metrics"]["train/loss"]
