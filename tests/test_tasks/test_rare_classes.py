"""Metrics against scikit-learn's, class weights against torch's, and confidence intervals."""

import copy
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as theirs
from sklearn.utils import compute_class_weight
from torch import nn
from torch.utils.data import TensorDataset

from framework import evaluate, train
from framework.config.schema import TaskConfig
from framework.data.batching import MicroBatch, MicroBatchInfo
from framework.data.dataset import BuiltInDataset
from framework.engine.distributed import Ranks
from framework.engine.evaluator import Evaluator
from framework.engine.precision import MixedPrecision
from framework.host.errors import InputError
from framework.report.console import score_table
from framework.tasks.base import build_task
from jobs_support import assert_close_runs, settings
from project.rare import answers
from support import HALT, PROJECT, assert_same_run, halted, logged, read_json, run, write
from using import command

CPU = torch.device("cpu")
RARE = (PROJECT / "rare.py").as_posix()
pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes")


def scored(
    task, outputs, labels, size=64, groups=None, monitor=None, lost=(), names=(), collates=False, **args
):
    """Score as a test set. The samples at the positions `lost` could not be read."""
    task, rows = build_task(TaskConfig(name=task, args=args), CPU, names), np.arange(len(labels))
    datasets = {"test": BuiltInDataset(None, labels, rows, (), "classification", None, groups=groups)}
    amp = MixedPrecision("fp32", CPU)
    evaluator = Evaluator(task, amp, Ranks(CPU), 0, None, False, monitor, datasets, collates)

    def batches():
        for start in rows[::size].tolist():
            kept = [row for row in rows[start : start + size] if row not in lost]
            skipped = tuple((str(row), "") for row in lost if start <= row < start + size)
            yield MicroBatch(
                (outputs[kept], labels[kept]), MicroBatchInfo(len(kept), size, True, start, skipped)
            )

    def namer(info):
        drawn = map(str, range(info.position, info.position + info.samples + len(info.skipped)))
        return [name for name in drawn if name not in dict(info.skipped)]

    metrics = evaluator.score(nn.Identity(), "test", batches(), names=namer)
    return {name.removeprefix("test/"): value for name, value in metrics.items()}, evaluator.details["test"]


def expected(task, outputs, labels):
    if task == "regression":
        pair = labels.double().numpy(), outputs.double().numpy()
        errors = {"mae": theirs.mean_absolute_error(*pair), "rmse": theirs.root_mean_squared_error(*pair)}
        return {**errors, "r2": theirs.r2_score(*pair)}
    if task == "multilabel":
        pair = labels.bool(), outputs >= 0
        precision, recall, f1, _ = theirs.precision_recall_fscore_support(*pair, average="macro")
        pooled = {
            "accuracy": theirs.accuracy_score(*pair),
            "micro_f1": theirs.f1_score(*pair, average="micro"),
        }
        return {**pooled, "precision": precision, "recall": recall, "f1": f1}
    outputs, labels = outputs[labels >= 0], labels[labels >= 0]
    is_binary, pair = outputs.shape[1] == 2, (labels, outputs.argmax(1))
    classes = [1] if is_binary else labels.unique().tolist()
    # Rounded, as the order of a sum would break ties.
    ranked = F.one_hot(labels)[:, classes], outputs.double().softmax(1)[:, classes].round(decimals=12)
    return {
        "accuracy": theirs.accuracy_score(*pair),
        "balanced_accuracy": theirs.balanced_accuracy_score(*pair),
        "f1": theirs.f1_score(*pair, average="binary" if is_binary else "macro"),
        "auc": theirs.roc_auc_score(*ranked),
        "average_precision": theirs.average_precision_score(*ranked),
    }


def handing_on(task, outputs=4):
    data = f"data.source={RARE}:data", f"data.args={{task: {task}, outputs: {outputs}}}"
    return *data, f"model.name={RARE}:HandsOn", f"task.name={task}", "training.epochs=1"


KINDS = [("classification", 2), ("classification", 4), ("multilabel", 4), ("regression", 2)]


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.full)])
@pytest.mark.parametrize(("task", "outputs"), KINDS)
def test_every_metric_is_scikit_learns_and_no_interval_depends_on_the_ranks(task, outputs, ranks):
    summary = run(*handing_on(task, outputs), f"run.processes={ranks}")
    for seed, split in enumerate(["test", "val"]):
        for name, value in expected(task, *answers(task, outputs=outputs, seed=seed)).items():
            assert summary["metrics"][f"{split}/{name}"] == pytest.approx(value, rel=1e-6), name
    metrics, details = scored(task, *answers(task, outputs=outputs), size=7)
    assert details["intervals"].keys() == metrics.keys() - {"loss", "count"}
    for name, (low, high) in details["intervals"].items():
        assert low < metrics[name] < high
        assert summary["intervals"][f"test/{name}"] == pytest.approx([low, high], rel=1e-9)


@pytest.mark.parametrize(
    ("names", "given", "labels_scored"),
    [
        (["cancer", "healthy"], None, [0, 1]),
        (["cancer", "healthy"], "cancer", [0]),
        (["1", "2"], None, [0, 1]),
        (["1", "2"], 1, [0]),
        (["0", "1"], None, [1]),
        (["Yes", "No"], None, [0]),
        (["false", "true"], False, [0]),
        ([], 0, [0]),
    ],
)
def test_f1_and_average_precision_are_the_positive_classs_or_else_the_mean(names, given, labels_scored):
    outputs, labels = answers("classification", outputs=2)
    metrics, details = scored("classification", outputs, labels, names=names, positive=given)
    outputs, labels = outputs[labels >= 0], labels[labels >= 0]
    f1 = theirs.f1_score(labels, outputs.argmax(1), labels=labels_scored, average="macro")
    areas = [
        theirs.average_precision_score(labels == n, outputs[:, n] - outputs[:, 1 - n]) for n in labels_scored
    ]
    assert [metrics["f1"], metrics["average_precision"]] == pytest.approx([f1, np.mean(areas)])
    assert metrics["auc"] == pytest.approx(expected("classification", outputs, labels)["auc"])
    assert ("set task.args.positive" in score_table(details)[-1]) == (len(labels_scored) == 2)


def test_a_positive_class_must_be_one_of_two():
    with pytest.raises(InputError, match=r"positive names cancr, which is no class. Did you mean .?cancer"):
        scored(
            "classification", *answers("classification", outputs=2), names=["cancer", "ok"], positive="cancr"
        )
    with pytest.raises(InputError, match="positive is for two classes, but there are 10"):
        run("task.args.positive=3")


def test_scores_that_round_to_certainty_are_still_ranked():
    outputs, labels = answers("classification", outputs=2)
    sure = outputs + torch.tensor([0, 800.0])
    assert sure.double().softmax(1)[:, 1].unique().tolist() == [1]
    metrics, wanted = scored("classification", sure, labels)[0], expected("classification", outputs, labels)
    assert [metrics["auc"], metrics["average_precision"]] == pytest.approx(
        [wanted["auc"], wanted["average_precision"]]
    )
    # The logarithms of probabilities of exactly 0 and 1.
    logs = torch.tensor([[1, 0], [0, 1], [0.5, 0.5], [0.5, 0.5]]).log()
    assert scored("classification", logs, torch.tensor([0, 1, 0, 1]))[0]["auc"] == 0.875


def test_scores_are_kept_past_the_limit_only_on_request(monkeypatch):
    outputs, labels = answers("classification")
    count = 4 * int((labels >= 0).sum())
    monkeypatch.setattr("framework.tasks.builtin.MAX_SCORES", count)
    auc = scored("classification", outputs, labels)[0]["auc"]
    assert "auc" not in scored("classification", outputs, labels, auc=False)[0]
    monkeypatch.setattr("framework.tasks.builtin.MAX_SCORES", count - 1)
    assert list(scored("classification", outputs, labels)[0]) == [
        "loss",
        "accuracy",
        "balanced_accuracy",
        "f1",
        "count",
    ]
    assert scored("classification", outputs, labels, auc=True)[0]["auc"] == auc
    summary = run(*handing_on("classification"), "training.monitor=val/average_precision")
    assert summary["metrics"]["test/auc"] == auc
    with pytest.raises(InputError, match="val/auc, which the task does not give"):
        run("task.args.auc=false", "training.monitor=val/auc")


@pytest.mark.full
def test_memory_stays_flat_with_20000_classes():
    def peak(samples):
        outputs = torch.randn(1, 20_000).expand(samples, -1)
        tracemalloc.start()
        try:
            scored("classification", outputs, torch.arange(samples))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3000) < peak(300) + 5e6


def test_an_undefined_auc_stops_nothing_and_picks_no_best(caplog):
    inputs, labels = answers("classification", outputs=2)
    data = {"train": TensorDataset(inputs, labels), "val": TensorDataset(inputs, torch.zeros_like(labels))}
    watched = "training.monitor=val/auc", "training.early_stopping={patience: 1}", "training.epochs=3"
    summary = run(*watched, data=data)
    assert (summary["epochs"], summary["stopped_early"], summary["best_epoch"]) == (3, None, None)
    assert logged(summary, "val/auc") == [None] * 3
    assert caplog.text.count("val/auc is undefined") == 1


def test_a_resumed_run_stops_early_on_the_same_auc():
    job = (
        "training.monitor=val/auc",
        "training.early_stopping={patience: 2, min_delta: 0.5}",
        "training.epochs=9",
    )
    whole = run(HALT, *job)
    assert (whole["epochs"], whole["final_checkpoint"]) == (3, "best")
    halted(f"step {whole['steps'] - 1} crash", *job)
    resumed = run(HALT, "run.dir=out", *job)
    assert_same_run(resumed, whole)
    assert (resumed["best_epoch"], resumed["intervals"]) == (whole["best_epoch"], whole["intervals"])


# Confidence intervals


@pytest.mark.parametrize(("task", "outputs"), KINDS)
def test_copies_within_a_group_do_not_narrow_an_interval(task, outputs):
    once = answers(task, 150, outputs)
    copied, groups = [torch.cat([one] * 9) for one in once], np.tile(np.arange(150)[::-1], 9)
    alone, (_, grouped) = scored(task, *once)[1]["intervals"], scored(task, *copied, groups=groups)
    assert grouped["groups"] == 150
    for name, (low, high) in scored(task, *copied)[1]["intervals"].items():
        # These are also limited by the number of samples of each class.
        tolerance = 0.03 if name in ("auc", "balanced_accuracy", "recall") else 1e-9
        assert grouped["intervals"][name] == pytest.approx(alone[name], abs=tolerance)
        assert high - low < (alone[name][1] - alone[name][0]) / 2


def test_a_skipped_sample_does_not_move_the_others_into_other_groups():
    outputs, labels = answers("classification")
    groups, lost = np.arange(len(labels)) // 3, [1, 2, 70]
    ignored = labels.index_fill(0, torch.tensor(lost), -100)
    skipping = scored("classification", outputs, labels, groups=groups, lost=lost)[1]
    assert skipping == scored("classification", outputs, ignored, groups=groups)[1]


def test_there_is_no_interval_where_a_collate_function_hides_whose_a_row_is(caplog):
    outputs, labels = answers("classification")
    assert "intervals" in scored("classification", outputs, labels, collates=True)[1]
    groups = np.arange(len(labels)) // 3
    assert "intervals" not in scored("classification", outputs, labels, groups=groups, collates=True)[1]
    assert "no confidence intervals: data.collate may reorder" in caplog.text

    write(
        "five.py",
        "import torch\ndef crops(samples):\n    return torch.utils.data.default_collate(samples * 5)",
    )
    summary = run(*handing_on("classification"), "data.collate=five.py:crops")
    assert summary["intervals"] == {}
    assert summary["metrics"]["test/auc"] == pytest.approx(expected("classification", outputs, labels)["auc"])


def test_a_run_with_groups_and_a_collate_function_has_no_intervals():
    rows = (f"{n},{n // 4 % 2},p{n // 4}" for n in range(120))
    write("all.csv", "\n".join(["x,label,patient", *rows]))
    write(
        "flip.py",
        "import torch\ndef flip(samples):\n    return torch.utils.data.default_collate(samples[::-1])",
    )
    data = {"source": "table", "root": "all.csv", "group": "patient", "collate": "flip.py:flip"}
    summary = train({"data": data, "model": {"name": "mlp"}, "training": {"epochs": 1}})
    assert "test/auc" in summary["metrics"]
    assert summary["intervals"] == evaluate(summary["run_dir"])["intervals"] == {}


def test_the_interval_is_the_jackknifes_and_a_perfect_score_has_one_too():
    outputs, labels = answers("classification", 40, 2)
    outputs, labels = outputs[labels >= 0], labels[labels >= 0]
    rows, (metrics, details) = torch.arange(len(labels)), scored("classification", outputs, labels)
    without = [expected("classification", outputs[rows != row], labels[rows != row]) for row in rows]
    t = pytest.importorskip("scipy.stats").t.ppf(0.975, len(rows) - 1)
    for name in "accuracy", "average_precision", "f1":
        value, variance = metrics[name], (len(rows) - 1) * np.var([one[name] for one in without])
        # Wilson's ends are where the score is t standard errors away.
        for end in details["intervals"][name]:
            assert abs(end - value) == pytest.approx(
                t * math.sqrt(variance * end * (1 - end) / (value * (1 - value))), rel=1e-4
            )
    labels = torch.arange(30) % 2
    perfect = scored("classification", F.one_hot(labels).float(), labels)[1]["intervals"]
    assert perfect["accuracy"] == pytest.approx([0.878, 1], abs=1e-3)
    assert perfect["auc"][0] < 0.9
    assert scored("classification", outputs[:2], labels[:2])[1]["intervals"]["accuracy"] is None


def test_a_few_lucky_samples_of_a_rare_class_leave_the_interval_wide():
    labels = (torch.arange(500) < 5).long()
    outputs = F.one_hot(labels).float() + torch.tensor([0, 3]) * (torch.arange(500) >= 490)[:, None]
    metrics, details = scored("classification", outputs, labels)
    for name in "auc", "balanced_accuracy":
        assert details["intervals"][name][0] < 0.85 < 0.97 < metrics[name]


# Class weights


class Listed(TensorDataset):
    classes = ("cat", "dog", "eel", "fox")


def weights_after_a_step(labels, given, *overrides, dataset=Listed):
    """Train on one batch. Returns the summary, the model, and that model as it began."""
    model = nn.Linear(4, 4)
    before, data = copy.deepcopy(model), {"train": dataset(answers("multilabel", len(labels))[0], labels)}
    task = f"task.args={{class_weights: {given}, label_smoothing: 0.1}}"
    step = (
        "training.optimizer={name: sgd, lr: 1, momentum: 0, weight_decay: 0}",
        "training.schedule={name: constant}",
    )
    summary = run(task, *step, "training.epochs=1", "data.val_fraction=0", *overrides, model=model, data=data)
    return summary, model, before


@pytest.mark.parametrize("steps", [1, 20])
@pytest.mark.parametrize("kind", ["list", "mapping", "balanced", "soft", "zero"])
def test_a_weighted_step_is_torchs_on_the_whole_batch_and_accuracy_is_not_weighted(kind, steps):
    labels, inputs = answers("classification", 40)[1], answers("multilabel", 40)[0]
    given, weights = "{eel: 7, cat: 0.5}" if kind == "mapping" else [0.5, 1, 7, 1], [0.5, 1, 7, 1]
    if kind == "balanced":
        given = kind
        weights = [*compute_class_weight(kind, classes=np.arange(3), y=labels[labels >= 0].numpy()), 1]
    elif kind == "soft":
        labels = answers("multilabel", 40, seed=1)[0].softmax(1)
    elif kind == "zero":
        given = weights = [0, 1, 7, 1]
    summary, model, before = weights_after_a_step(labels, given, f"training.accumulation_steps={steps}")
    targets = labels.where(labels != 0, -100) if kind == "zero" else labels
    loss = F.cross_entropy(before(inputs), targets, torch.tensor(weights).float(), label_smoothing=0.1)
    loss.backward()
    torch.testing.assert_close(model.weight.cpu(), before.weight - before.weight.grad)
    true = labels.argmax(1) if kind == "soft" else labels
    accuracy = (before(inputs).argmax(1) == true)[true >= 0].float().mean()
    assert [summary["metrics"][f"train/{name}"] for name in ("loss", "accuracy")] == pytest.approx(
        [loss.item(), accuracy.item()], rel=1e-5
    )


def test_balanced_counts_the_labels_that_a_dataset_gives_and_not_those_that_it_lists():
    class Renumbered(Listed):
        def __getitem__(self, index):
            inputs, label = super().__getitem__(index)
            return inputs, 3 - label

    labels, inputs = torch.tensor([0] * 9 + [1] * 3), answers("multilabel", 12)[0]
    summary, _, before = weights_after_a_step(labels, "balanced", dataset=Renumbered)
    loss = F.cross_entropy(before(inputs), 3 - labels, torch.tensor([1, 1, 2, 2 / 3]), label_smoothing=0.1)
    assert summary["metrics"]["train/loss"] == pytest.approx(loss.item())


@pytest.mark.full
def test_weights_give_the_same_run_on_three_ranks():
    job = *settings(ignored=0.3), "task.args={class_weights: balanced, label_smoothing: 0.1}"
    assert_close_runs(run(*job), run(*job, "run.processes=3", "training.accumulation_steps=2"))


def test_a_weighted_run_resumes_and_is_used_as_any_other():
    job = "task.args.class_weights={3: 9}", "data.augment.mixup=0.4"
    whole = run(HALT, *job)
    assert whole["weights_sha256"] != run(job[1])["weights_sha256"]
    halted("step 15 crash", *job)
    assert_same_run(run(HALT, "run.dir=out", *job), whole)
    balanced = run("task.args.class_weights=balanced", "training.epochs=1")
    folder = balanced["run_dir"]
    scores = evaluate(folder)
    assert scores["metrics"]["test/loss"] == pytest.approx(balanced["metrics"]["test/loss"])
    assert scores["details"] == read_json(Path(folder, "scores.json"))["test"]
    np.save("one.npy", np.zeros((1, 1, 8, 8), np.uint8))
    for name, *arguments in (
        ("predict", "one.npy"),
        ("export", "--format", "safetensors"),
        ("replay", "--step", 2),
    ):
        done = command(name, folder, *arguments)
        assert not done.status, done.err


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("[1, 2]", "has 2 weight.s., for 4 classes. Give one for each, in this order: cat, dog"),
        ("{dogs: 2}", "names dogs, which is no class. Did you mean .?dog"),
        ("balance", r"class_weights must be balanced, or weights of 0 or more"),
        ("[0, 0, 0, 0]", "nothing would be learnt"),
    ],
)
def test_weights_that_fit_no_class_are_refused(given, words):
    with pytest.raises(InputError, match=words):
        weights_after_a_step(torch.arange(8) % 4, given)


def test_a_stream_cannot_be_balanced():
    with pytest.raises(InputError, match="a stream's labels can't be counted"):
        run(*settings(kind="Stream"), "task.args.class_weights=balanced")


# What the run says


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ((), "the last weights, of epoch 2. For the best"),
        (("training.early_stopping={patience: 5}",), "the best weights\n"),
        (("training.averaging={name: ema}",), "the last averaged weights"),
    ],
)
def test_the_last_lines_and_the_report_name_the_best_epoch_and_the_positive_class(overrides, words, capsys):
    summary = run(
        *handing_on("classification", 2), "training.epochs=2", "training.monitor=val/f1", *overrides
    )
    said, page = capsys.readouterr().out, Path(summary["run_dir"], "report.html").read_text("utf-8")
    assert f"Best    epoch 1, step 3: val/f1 {summary['monitor']['best']:.4f}\nScored  {words}" in said
    (line,) = (line for line in said.splitlines() if line.startswith("epoch 2/2"))
    assert [word for word in line.split() if "val/" in word] == [
        "val/loss",
        "val/accuracy",
        "val/f1",
        "val/auc",
    ]
    low, high = summary["intervals"]["test/auc"]
    assert f"{low:.3f} to {high:.3f}" in said
    assert all("The positive class is 1." in text for text in (said, page))
    for text in f"{low:.4f} to {high:.4f}", "best val/f1: epoch 1, step 3", "ROC curves of the test set":
        assert text in page
    assert "damaged" not in page


def test_the_stored_curves_are_scikit_learns():
    outputs, labels = answers("classification", outputs=2)
    curve = scored("classification", outputs, labels)[1]["curves"]["1"]
    pair = labels[labels >= 0], outputs[labels >= 0].diff()[:, 0]
    assert theirs.auc([0, *curve["false_positive_rate"]], [0, *curve["recall"]]) == pytest.approx(
        theirs.roc_auc_score(*pair), abs=1e-3
    )
    area = np.diff([0, *curve["recall"]]) @ curve["precision"]
    assert area == pytest.approx(theirs.average_precision_score(*pair), abs=1e-3)
